"""A folder in a plugin's layout: runs at several precisions share it, and lose nothing."""

import json
import shutil
from pathlib import Path

import pytest

import onnxport
from onnxport import InputError, VerificationError
from onnxport_runner import BadModel, parts

PLUGIN = """
import torch
import onnxport

class Options(onnxport.Options):
    gain: float = 1.0
    side: str = "settings/about.txt"
    is_wrong: bool = False

@onnxport.hookimpl
def list_parts(options):
    return onnxport.Folder(
        {"net": f"onnx/{options.precision}.onnx"},
        identity=str(options.gain),
        side_files=lambda paths: {options.side: b"about", "list.txt": " ".join(paths).encode()},
        data_suffix="_data",
    )

@onnxport.hookimpl
def build_model(options):
    model = torch.nn.Linear(40, 40)
    model.weight.data *= options.gain
    return model

@onnxport.hookimpl
def make_dummy_inputs():
    return {"x": onnxport.Input((onnxport.Axis("batch"), 40))}

@onnxport.hookimpl
def patch_for_export(options, model):
    if options.is_wrong:
        model.register_forward_hook(lambda _, x, y: y + 1)
"""


@pytest.fixture
def run(write):
    write("laid_out.py", PLUGIN)
    return lambda **options: onnxport.run("laid_out.py", **{"output": "set"} | options)


def contents():
    files = (path for path in Path("set").rglob("*") if path.is_file())
    return {path.relative_to("set").as_posix(): path.read_bytes() for path in files}


def test_another_precision_is_added_and_all_else_stays(run, write, cli):
    write("set/README.md", "mine")
    Path("set/link").symlink_to("README.md")
    Path("set/empty").mkdir()
    assert run(precision="fp16").path == Path("set/onnx/fp16.onnx")
    write("set/onnx/notes.txt", "mine")
    write("set/settings/about.txt", "edited")
    before = contents()
    result = run(clobber=False)
    assert result.verified and "about.txt is kept, since it holds your edits" in result.notices[-1]
    after = contents()
    changed = {path for path in after if after[path] != before.get(path)}
    assert changed == {"onnx/fp32.onnx", "list.txt", "parts.json"} and before.keys() < after.keys()
    assert after["list.txt"] == b"onnx/fp16.onnx onnx/fp32.onnx"
    assert Path("set/link").is_symlink() and Path("set/empty").is_dir()

    code, out, _ = cli("inspect set")
    assert code == 0 and out.startswith(str(result.path)) and "also holds" in out
    code, out, _ = cli("verify set --plugin laid_out.py")
    assert code == 0 and "no check reads them: settings/about.txt" in " ".join(out.split())
    assert cli("verify set/onnx/fp32.onnx --plugin laid_out.py --gain 2")[0] == 1
    write("plain.py", PLUGIN.replace("    return onnxport.Folder(", "    onnxport.Folder("))
    assert "Give the options of its export" in cli("verify set --plugin plain.py")[2]

    half = Path("set/onnx/fp16.onnx")
    assert parts.files_in(half) == parts.files_in(Path("set"), "fp16") == {"net": half}
    result.path.unlink()
    assert parts.files_in(Path("set")) == {"net": half}


def test_what_is_refused_or_fails_leaves_the_folder_as_it_was(run, write, monkeypatch):
    run()
    before = contents()
    with pytest.raises(InputError, match=r"holds onnx/fp32\.onnx of another model"):
        run(gain=2, precision="fp16")
    with pytest.raises(InputError, match="--clobber"):
        run(clobber=False)
    with pytest.raises(InputError, match="cannot be written"):
        run(side="../outside.txt")
    with pytest.raises(VerificationError):
        run(gain=2, is_wrong=True)

    def no_room_for_the_model(source, target, rename=Path.rename):
        if "new" in source.parts and source.suffix == ".onnx":
            raise OSError(28, "No space left on device")
        return rename(source, target)

    for output in ("set", "fresh"):
        with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
            patch.setattr(Path, "rename", no_room_for_the_model)
            run(gain=2, side="other/about.txt", output=output)
    assert contents() == before and not Path("fresh").exists()
    assert sorted(p.name for p in Path("set").iterdir()) == [
        "list.txt",
        "onnx",
        "parts.json",
        "settings",
    ]

    for path, options in [("onnx/fp32.onnx", {}), ("list.txt", {"gain": 2})]:
        write(f"set/{path}", "mine")
        with pytest.raises(InputError, match=f"{Path(path).name} is not as an export left it"):
            run(**options)
        Path("set", path).write_bytes(before[path])
    write("other/list.txt", "mine")
    with pytest.raises(InputError, match="not as an export left it"):
        run(output="other")


def test_another_model_replaces_the_files_of_the_last(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("onnxport.graph.packing.SINGLE_FILE_LIMIT", 100)
        assert run().size_bytes == sum(path.stat().st_size for path in Path("set/onnx").iterdir())
    assert contents()["list.txt"] == b"onnx/fp32.onnx onnx/fp32.onnx_data"
    copy = shutil.copy("set/onnx/fp32.onnx", "set/onnx/copy.onnx")
    with pytest.raises(InputError, match=r"copy\.onnx needs"):
        run(gain=2)
    Path(copy).unlink()
    run(gain=2, side="other.txt")
    assert sorted(contents()) == ["list.txt", "onnx/fp32.onnx", "other.txt", "parts.json"]
    assert not Path("set/settings").exists()


@pytest.mark.parametrize("path", ["../x.onnx", "/x.onnx", "a/../../x.onnx", "C:\\x.onnx", 3])
def test_a_list_names_no_file_outside_its_folder(write, path):
    listed = {"format": 2, "parts": ["net"], "precisions": {"fp32": [path]}, "written": {}}
    write("set/parts.json", json.dumps(listed))
    with pytest.raises(BadModel, match="no files inside its folder"):
        parts.files_in(Path("set"))
