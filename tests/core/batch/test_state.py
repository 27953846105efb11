import sys
from types import SimpleNamespace

from onnxport.batch import state


def test_ignored_folders_are_compared_as_paths(monkeypatch, tmp_path):
    """The temporary folder may be named through a link, and with a separator at the end."""
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.setattr("tempfile.tempdir", f"{tmp_path}/link/")
    names = ("link/a.py", "real/deep/b.py", "real-work/c.py", "linked.py")
    for index, name in enumerate(names):
        module = SimpleNamespace(__file__=str(tmp_path / name))
        monkeypatch.setitem(sys.modules, f"stand_in_{index}", module)
    assert state.imported() & {tmp_path / name for name in names} == {
        tmp_path / "real-work/c.py",
        tmp_path / "linked.py",
    }
