"""Damages a good file in many small ways. `verify` must catch each one that changes the outputs."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import onnxport
from helpers import run_file
from onnxport import VerificationError
from traps.frozen_values import RareValueBranch

SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.InstanceNorm2d(8, affine=True)
        self.act = nn.LeakyReLU(0.1)
        self.second = nn.Conv2d(8, 8, 3, padding=1)
        self.cap = nn.ReLU6()
        self.pool = nn.AvgPool2d(3, 2, 1)
        self.final_norm = nn.LayerNorm(8)
        self.kind, self.size = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        skip = self.first(x)
        y = self.cap(self.second(self.act(self.norm(skip))) + skip * 0.1)
        y = self.final_norm(self.pool(y).mean((2, 3)))
        return {"kind": self.kind(y).softmax(1), "size": self.size(y).tanh()}
"""
SWAPS = {
    "Add": "Sub",
    "Mul": "Div",
    "Tanh": "Softsign",
    "Softmax": "Sigmoid",
    "ReduceMean": "ReduceMax",
}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """The options of a model, and a file that plain torch made from it."""
    folder = tmp_path_factory.mktemp("mutants")
    (folder / "net.py").write_text(SOURCE)
    torch.manual_seed(0)
    exec(SOURCE, scope := {})
    model = scope["Net"]().eval()
    torch.save(model.state_dict(), folder / "w.pt")
    torch.onnx.export(
        model,
        torch.randn(2, 3, 40, 40),
        folder / "good.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["x"],
        output_names=["kind", "size"],
        dynamic_axes={name: {0: "n"} for name in ("x", "kind", "size")},
    )
    options = {"model": f"{folder}/net.py:Net", "weights": folder / "w.pt", "input": "x:1x3x40x40"}
    return options, folder / "good.onnx"


def one_weight(model):
    for index, tensor in enumerate(model.graph.initializer):
        for factor in (0, 1.05):
            values = numpy_helper.to_array(tensor).copy()
            values.flat[values.size // 2] = values.flat[values.size // 2] * factor or 0.01
            mutant = copy_of(model)
            mutant.graph.initializer[index].CopyFrom(numpy_helper.from_array(values, tensor.name))
            yield f"{tensor.name} x {factor}", mutant


def one_node(model):
    changes = {"epsilon": 1e-3, "pads": [0, 0, 2, 2], "alpha": 0.11, "count_include_pad": 0}
    for index, node in enumerate(model.graph.node):
        if node.op_type in SWAPS:
            mutant = copy_of(model)
            mutant.graph.node[index].op_type = SWAPS[node.op_type]
            yield f"swapped {node.name}", mutant
        if node.op_type in ("LeakyRelu", "Clip", "Add", "InstanceNormalization", "Tanh"):
            mutant = copy_of(model)
            mutant.graph.node[index].CopyFrom(
                helper.make_node("Identity", node.input[:1], node.output)
            )
            yield f"dropped {node.name}", mutant
        if node.op_type == "Clip":
            mutant = copy_of(model)
            del mutant.graph.node[index].input[2:]
            yield "no upper limit", mutant
        for position, attribute in enumerate(node.attribute):
            if attribute.name in changes:
                mutant = copy_of(model)
                changed = helper.make_attribute(attribute.name, changes[attribute.name])
                mutant.graph.node[index].attribute[position].CopyFrom(changed)
                yield f"{attribute.name} of {node.name}", mutant


def copy_of(model):
    return onnx.load_from_string(model.SerializeToString())


def verify(path, options):
    return onnxport.verify(path, "generic", **options)


def test_a_good_file_from_another_tool_passes(cli, good):
    options, path = good
    code, out, _ = cli(
        f"verify {path} --plugin generic", *(f"--{k}={v}" for k, v in options.items())
    )
    assert (code, out.split()[0]) == (0, "Verified")


@pytest.mark.parametrize("mutate", [one_weight, one_node])
def test_every_mutant_that_changes_the_outputs_is_caught(good, mutate):
    options, path = good
    rng = np.random.default_rng(1)
    x = (rng.standard_normal((8, 3, 40, 40)) * np.repeat([1, 200], 4)[:, None, None, None]).astype(
        "f"
    )
    survivors, caught = [], 0
    for name, mutant in mutate(onnx.load(path)):
        onnx.save(mutant, "mutant.onnx")
        try:
            verify("mutant.onnx", options)
        except VerificationError:
            caught += 1
            continue
        pairs = zip(run_file(path, x), run_file("mutant.onnx", x), strict=True)
        if any(np.abs(before - after).max() > 2e-5 * np.ptp(before) for before, after in pairs):
            survivors.append(name)
    assert survivors == []
    assert caught >= 15


@pytest.mark.parametrize("how", ["order", "names", "both"])
def test_swapped_outputs_are_caught(good, how):
    options, path = good
    model = onnx.load(path)
    if how != "names":
        model.graph.output.reverse()
    if how != "order":
        for node in model.graph.node:
            node.output[0] = {"kind": "size", "size": "kind"}.get(node.output[0], node.output[0])
    onnx.save(model, "mutant.onnx")
    with pytest.raises(VerificationError):
        verify("mutant.onnx", options)


@pytest.mark.parametrize("place", ["input", "output", "inside"])
def test_a_frozen_axis_is_caught(good, place):
    options, path = good
    model = onnx.load(path)
    if place == "inside":
        model.graph.node[-1].output[0] = "free"
        model.graph.initializer.append(numpy_helper.from_array(np.array([2, -1]), "shape"))
        model.graph.node.append(helper.make_node("Reshape", ["free", "shape"], ["size"]))
    else:
        getattr(model.graph, place)[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, "mutant.onnx")
    with pytest.raises(VerificationError, match="batch"):
        verify("mutant.onnx", options)


def test_the_damaged_module_is_named_with_its_class_and_line(good):
    options, path = good
    onnx.save(dict(one_weight(onnx.load(path)))["second.weight x 0"], "mutant.onnx")
    with pytest.raises(
        VerificationError, match=r"second \(Conv2d\), by .*\n.*net\.py:19\n.*self\.cap"
    ):
        verify("mutant.onnx", options)


def test_a_branch_frozen_by_another_tool_is_refused():
    model = RareValueBranch()
    torch.save(model.state_dict(), "w.pt")
    torch.onnx.export(model, torch.rand(1, 3, 16, 16), "frozen.onnx", dynamo=False)
    options = {
        "model": "traps.frozen_values:RareValueBranch",
        "weights": "w.pt",
        "input": "x:1x3x16x16:0..1",
    }
    with pytest.raises(VerificationError, match=r"x\.max\(\) > 100"):
        verify("frozen.onnx", options | {"static": True})


def test_a_file_that_is_not_onnx_is_bad_input(good):
    Path("text.onnx").write_text("hello, world")
    with pytest.raises(onnxport.InputError, match="not an ONNX file"):
        verify("text.onnx", good[0])
