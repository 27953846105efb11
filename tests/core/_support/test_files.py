import zipfile

import pytest

from helpers import NET_LINE
from onnxport import read_settings
from onnxport._support.files.names import rebased


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.JSON", '{\r\n\t"é": 1e-3}'), ("a.yml", "é: 1e-3\r\n")]
)
def test_settings_as_editors_save_them(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_settings(tmp_path / name) == {"é": 0.001}


def bomb(path, member):
    """It claims two gigabytes, which is all that is looked at."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, bytes(1000))
        archive.infolist()[0].file_size = 2**31 - 1


@pytest.mark.parametrize(("flag", "member"), [("--weights", "a/data.pkl"), ("--samples", "x.npy")])
def test_an_archive_that_expands_out_of_proportion(cli, net, flag, member):
    bomb("bomb.npz", member)
    code, _, err = cli(f"{NET_LINE} {flag} bomb.npz")
    assert code == 2 and "expands to 2.1 GB" in err


@pytest.mark.parametrize(
    ("text", "moved"),
    [
        ("./data", "../old/data"),
        ("root=data/", "root=../old/data"),
        ("data/net.py:Net", "../old/data/net.py:Net"),
        ("package:Net", "../old/package:Net"),
        ("data", "data"),
        ("timm/resnet18", "timm/resnet18"),
        ("..", ".."),
    ],
)
def test_text_moves_with_a_recipe_only_if_it_is_a_path(write, tmp_path, text, moved):
    write("old/data/net.py", "")
    write("old/package/__init__.py", "")
    assert rebased(text, tmp_path / "old", tmp_path / "new", is_path=False) == moved
