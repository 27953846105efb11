import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from helpers import NET_LINE

NASTY = "x'\"\n\x1b[2J); raise SystemExit #"


def foreign(path="other.onnx", name="x", location=None):
    weight = numpy_helper.from_array(np.full(4, 2, np.float32), "w")
    if location:
        onnx.external_data_helper.set_external_data(weight, location)
        weight.ClearField("raw_data")
    values = [helper.make_tensor_value_info(n, TensorProto.FLOAT, [None, 4]) for n in (name, "y")]
    graph = helper.make_graph(
        [helper.make_node("Mul", [name, "w"], ["y"])], "g", values[:1], values[1:], [weight]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(model.SerializeToString())
    return model


def outputs_of_its_code(out):
    exec(textwrap.dedent(out.partition("To run it:\n")[2]), scope := {})
    return scope["outputs"]


def test_a_file_of_ours_shows_its_contract_origin_and_check_without_torch(cli, net):
    cli(f"{NET_LINE}:0..255 --dynamic 2=height")
    command = [sys.executable, "-X", "importtime", "-m", "onnxport", "inspect", "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr and " onnx\n" in done.stderr
    for part in ("[batch, 3, height, 32], 0 to 255", "1 Conv", "sha256", "verified", "tried at"):
        assert part in done.stdout
    assert outputs_of_its_code(done.stdout)[0].shape[1] == 5
    assert json.loads(cli("inspect model.onnx --json")[1])["record"]["status"] == "verified"


def test_names_in_another_tool_s_file_stay_text(cli):
    foreign(name=NASTY)
    code, out, _ = cli("inspect other.onnx")
    assert code == 0 and "\x1b" not in out and "no record of a check" in out
    np.testing.assert_array_equal(outputs_of_its_code(out)[0], np.full((1, 4), 2))


def test_a_damaged_record_is_said_to_be_so(cli):
    model = foreign()
    model.metadata_props.add(key="onnxport", value='{"status": "verified", "axes": 3}')
    onnx.save(model, "other.onnx")
    assert "record is damaged" in cli("inspect other.onnx")[1]


def assert_holds_all(told, stored):
    """Later releases may add fields, but lose none."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds_all(told[key], value)
    elif isinstance(stored, list):
        for pair in zip(told, stored, strict=True):
            assert_holds_all(*pair)
    else:
        assert told == stored


def test_the_first_format_of_the_record_still_opens(cli):
    model = foreign()
    text = (Path(__file__).parent / "record_format_1.json").read_text()
    model.metadata_props.add(key="onnxport", value=text)
    onnx.save(model, "other.onnx")
    told = json.loads(cli("inspect other.onnx --json")[1])["record"]
    assert_holds_all(told, json.loads(text))


@pytest.mark.parametrize("command", ["inspect {}", "bench {}", "verify {} " + NET_LINE[4:]])
@pytest.mark.parametrize("location", ["../secret", "{}/secret", "link"])
def test_a_file_cannot_make_us_read_outside_its_folder(cli, net, command, location):
    Path("secret").write_bytes(np.ones(4, np.float32).tobytes())
    foreign("inner/m.onnx", location=location.format(Path.cwd()))
    Path("inner/link").symlink_to("../secret")
    code, _, err = cli(command.format("inner/m.onnx"))
    assert code == 2 and "outside its folder" in err


@pytest.mark.parametrize(
    ("contents", "says"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.", "Git LFS"),
        (b"PK\3\4\xff\xff", "not an ONNX file"),
    ],
)
def test_what_is_no_model_is_called_what_it_is(cli, contents, says):
    Path("m.onnx").write_bytes(contents)
    code, _, err = cli("inspect m.onnx")
    assert code == 2 and says in err


def test_doctor_names_what_is_missing_and_its_cure(write):
    # As a package that is absent, and a second build of the runtime.
    write(
        "site/onnxport_sick.py",
        """
        import onnxport
        @onnxport.hookimpl
        def build_model(): ...
        @onnxport.hookimpl
        def make_dummy_inputs(): ...
        @onnxport.hookimpl
        def import_framework():
            import absent_framework
    """,
    )
    write("site/sick-1.dist-info/METADATA", "Name: sick\nVersion: 1")
    write("site/sick-1.dist-info/entry_points.txt", "[onnxport.plugins]\nsick = onnxport_sick")
    write("site/onnxruntime_gpu-1.dist-info/METADATA", "Name: onnxruntime-gpu\nVersion: 1")
    command = [sys.executable, "-m", "onnxport", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": "site"})
    found = {finding["subject"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert done.returncode == 1
    assert {name for name in found if not found[name]["is_good"]} == {"onnxruntime", "plugin sick"}
    assert "pip install absent_framework" in found["plugin sick"]["fix"]
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in found["onnxruntime"]["fix"]
    assert "torch 2." in found["plugin generic"]["words"]
