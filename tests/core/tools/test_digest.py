"""A record speaks only of the graph and the weights that it was written for."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from PIL import Image

import onnxport
from helpers import IMAGES, Net
from onnxport_runner.cli import main as predict

CHANGED = "changed since it was verified"


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    path = tmp_path_factory.mktemp("digest") / "net.onnx"
    onnxport.export(Net().eval(), IMAGES, path, pixels="imagenet")
    return path


@pytest.fixture
def model(verified):
    shutil.copy(verified, "net.onnx")
    for name in ("a.png", "b.png"):
        Image.new("RGB", (16, 16), "red").save(name)
    return onnx.load("net.onnx")


@pytest.fixture
def verdicts(cli, capfd):
    """Whether `inspect` reports a change, and how often the runner does for two files."""

    def verdicts():
        shown = cli("inspect net.onnx")[1]
        assert (CHANGED in shown) != ("verified, by its own record" in shown)
        assert (CHANGED in json.dumps(json.loads(cli("inspect net.onnx --json")[1]))) == (
            CHANGED in shown
        )
        assert predict(["net.onnx", "a.png", "b.png"]) == 0
        return CHANGED in shown, capfd.readouterr().err.count(CHANGED)

    return verdicts


def one_weight(model):
    tensor = model.graph.initializer[0]
    values = numpy_helper.to_array(tensor).copy()
    values.flat[-1] = np.nextafter(values.flat[-1], 9)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def one_operator(model):
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"


def one_attribute(model):
    (pads,) = [given for given in model.graph.node[0].attribute if given.name == "pads"]
    pads.ints[0] = 0


@pytest.mark.parametrize("change", [one_weight, one_operator, one_attribute])
def test_the_least_change_is_told_once(model, verdicts, change):
    change(model)
    onnx.save(model, "net.onnx")
    assert verdicts() == (True, 1)


def test_another_tool_s_quantization_is_told(model, verdicts):
    quantize_dynamic("net.onnx", "net.onnx")
    assert verdicts() == (True, 1)


def test_new_metadata_or_a_data_file_is_no_change_but_other_data_is(model, verdicts):
    assert verdicts() == (False, 0)
    model.metadata_props.add(key="licence", value="MIT")
    model = onnx.shape_inference.infer_shapes(model)
    onnx.save(model, "net.onnx", save_as_external_data=True, location="data", size_threshold=99)
    assert verdicts() == (False, 0)
    Path("data").write_bytes(b"\1" + Path("data").read_bytes()[1:-1] + b"\1")
    assert verdicts() == (True, 1)
