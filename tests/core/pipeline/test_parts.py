"""A model of several parts: each is verified, and the set is replaced whole or not at all."""

import json
from pathlib import Path

import pytest
import torch

import onnxport
from helpers import record, run_file
from onnxport import InputError, VerificationError

PLUGIN = """
import torch
import onnxport
from onnxport import Axis, Input, Model

class Options(onnxport.Options):
    gain: float = 1.0
    wrong_above: float = 1e30
    parts: list[str] = ["first", "second"]

class Scale(torch.nn.Module):
    def __init__(self, gain, offset=0.0):
        super().__init__()
        self.gain, self.offset = gain, offset
    def forward(self, x):
        return x * self.gain + self.offset

@onnxport.hookimpl
def list_parts(options):
    return options.parts

@onnxport.hookimpl
def build_model(options, part):
    if part == "first":
        return Model(Scale(1e4 * options.gain), outputs=["code"], context="x")
    return Model(Scale(options.gain), outputs=["y"], context="code")

@onnxport.hookimpl
def make_dummy_inputs(context):
    return {context: Input((Axis("batch"), 4), range=(-1, 1))}

@onnxport.hookimpl
def patch_for_export(options, model, context):
    if context == "code":
        model.register_forward_pre_hook(lambda _, x: x[0].clamp(max=options.wrong_above))
"""


@pytest.fixture
def run(write):
    write("two.py", PLUGIN)
    return lambda **options: onnxport.run("two.py", **{"output": "set"} | options)


def contents(folder="set"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_each_part_is_a_verified_file_of_its_own(run, cli):
    result = run(report="report.json")
    assert result.verified and sorted(contents()) == ["first.onnx", "parts.json", "second.onnx"]
    x = torch.rand(3, 4)
    (code,) = run_file(result.parts["first"].path, x)
    assert run_file("set/second.onnx", code)[0] == pytest.approx(1e4 * x.numpy())
    assert record("set/second.onnx")["status"] == "verified"
    assert list(json.loads(Path("report.json").read_text())["parts"]) == ["first", "second"]
    assert cli("verify set --plugin two.py")[0] == 0
    code, _, err = cli("verify set --plugin two.py --gain 1.01")
    assert code == 1 and "In the part first" in err
    assert cli("verify set --plugin two.py --dynamic bacth,1..4")[0] == 2


def test_a_part_is_tried_on_what_the_one_before_it_gives(run):
    """Its own inputs are declared far smaller than those."""
    run()
    before = contents()
    with pytest.raises(VerificationError, match=r"(?s)In the part second.*from upstream") as failed:
        run(gain=2, wrong_above=500, keep_failed="kept.onnx")
    assert record("kept.onnx")["status"] == "rejected"
    assert "The rejected file is kept as kept.onnx." in failed.value.result.notices
    assert contents() == before
    assert not list(Path().glob(".onnxport*"))


def test_a_part_that_no_output_feeds_says_so(run, write):
    write("two.py", PLUGIN.replace('outputs=["code"]', 'outputs=["other"]'))
    Path("set").mkdir()
    (caveat,) = run(clobber=False).parts["second"].verification.caveats
    assert "so none was fed by it" in caveat


def test_a_failure_to_list_the_parts_is_reported(run):
    with pytest.raises(InputError):
        run(parts=["same", "same"], report="report.json")
    assert "distinct names" in Path("report.json").read_text()


def test_an_axis_is_set_in_the_part_that_has_it(run):
    parts = run(dynamic=["code:1=width,2..9"]).parts
    assert [part.inputs[0].shape for part in parts.values()] == [["batch", 4], ["batch", "width"]]


def test_each_large_part_has_a_data_file_of_its_own(run, write, monkeypatch):
    write(
        "two.py",
        PLUGIN.replace("x * self.gain", "x @ (torch.ones(4, 400) * self.gain) @ torch.eye(400, 4)"),
    )
    monkeypatch.setattr("onnxport.graph.packing.SINGLE_FILE_LIMIT", 100)
    for gain in (1, 2):
        run(gain=gain)
    assert sorted(name.split(".")[0] for name in contents() if name.endswith(".data")) == [
        "first",
        "second",
    ]
    assert run_file("set/second.onnx", torch.ones(1, 4))[0].tolist() == [[8.0] * 4]


def test_a_write_that_fails_leaves_the_old_set(run, monkeypatch):
    run()
    before = contents()

    def no_room(names):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
        patch.setattr("onnxport._runner.parts.list_text", no_room)
        run(gain=2)
    assert contents() == before and not list(Path().glob(".onnxport*"))
    run(gain=2, parts=["first", "other"])
    assert sorted(contents()) == ["first.onnx", "other.onnx", "parts.json"]
    assert contents()["first.onnx"] != before["first.onnx"]


@pytest.mark.parametrize("name", ["notes.txt", "mine.onnx", "train.data"])
def test_a_folder_with_a_file_of_the_user_s_is_not_replaced(run, name):
    run()
    Path("set", name).write_text("mine")
    with pytest.raises(InputError, match=f"holds other files: {name}"):
        run()
    assert contents()[name] == b"mine"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"clobber": False}, "exists"),
        ({"report": "set/report.json"}, "replaced whole"),
        ({"output_names": ["y"]}, "is for one file"),
        ({"parts": ["first", "../up"]}, "distinct names"),
        ({"dynamic": ["bacth,1..4"]}, "names no axis of any part"),
        ({"output": "two.py"}, "needs a folder"),
    ],
)
def test_what_cannot_work_is_refused(run, options, words):
    run()
    before = contents()
    with pytest.raises(InputError, match=words):
        run(gain=2, **options)
    assert contents() == before
