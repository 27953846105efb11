import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnxport
from helpers import interface, metadata, record
from onnxport import InputError, VerificationError

ADAPTER = """
from typing import Annotated
import onnxport
from onnxport import Axis, Flag, Input

class Options(onnxport.Options):
    aliases = {"--onnx": "output"}
    opset: int = 12
    label: Annotated[str, Flag("positional")] = "none"
    shape: Annotated[list[int], Flag("many")] = [1, 4]
    multigpu: bool = False
    opts: Annotated[list[str], Flag("rest")] = []

@onnxport.hookimpl
def build_model(options):
    from torch import nn
    model = nn.Sequential(nn.Linear(options.shape[-1], 6), nn.GELU(), nn.Linear(6, 2))
    return onnxport.Model(model, metadata=options.model_dump(include={"label", "multigpu", "opts"}))

@onnxport.hookimpl
def make_dummy_inputs(options):
    return {"x": Input((Axis("batch"), *options.shape[1:]))}
"""


@pytest.fixture
def adapter(write):
    return write("adapter.py", ADAPTER)


def addon(write, body, name="addon.py"):
    return write(name, f"import onnxport\n\n@onnxport.hookimpl\n{body}")


def test_every_style_of_flag(cli, adapter):
    line = (
        "run --plugin adapter.py first --shape 1 3 8 --multigpu False --onnx a.onnx --opts A -1 B x"
    )
    assert cli(line)[0] == 0
    assert interface("a.onnx")["x"] == ["batch", 3, 8]
    told = metadata("a.onnx")
    assert (told["label"], told["multigpu"]) == ("first", "false")
    assert json.loads(told["opts"]) == ["A", "-1", "B", "x"]


def test_a_plugin_may_change_a_default(adapter):
    assert onnxport.run(adapter).opset == 12


def test_a_default_opset_is_raised_when_the_model_needs_more(write):
    source = ADAPTER.replace("nn.GELU()", "Lower()").replace(
        "    model = ",
        "    class Lower(nn.Module):\n        forward = lambda self, x: x.tril()\n    model = ",
    )
    result = onnxport.run(write("adapter.py", source))
    assert (result.opset, result.exporter) == (14, "torchscript")
    assert "opset 14, not 12" in result.notices[0]


def test_an_unknown_keyword_names_the_nearest(adapter):
    with pytest.raises(InputError, match="Did you mean shape"):
        onnxport.run(adapter, shap=[1, 2])


def test_post_processing_is_chained_and_verified(adapter, write):
    add = "def post_process(onnx_model):\n    onnx_model.doc_string += {!r}\n    return onnx_model"
    plugins = [addon(write, add.format(letter), f"{letter}.py") for letter in "ab"]
    onnxport.run(adapter, with_plugins=plugins)
    assert onnx.load("model.onnx").doc_string == "ab"


def test_a_wrong_post_processing_is_named(adapter, write):
    body = """def post_process(onnx_model):
    next(node for node in onnx_model.graph.node if node.op_type == "Erf").op_type = "Tanh"
"""
    with pytest.raises(VerificationError, match="Cause: a plugin's post_process") as caught:
        onnxport.run(adapter, with_plugins=[addon(write, body)], keep_failed="bad.onnx")
    assert "diverge is 1 (GELU)" in caught.value.message
    assert record("bad.onnx")["status"] == "rejected"
    assert not Path("model.onnx").exists()


def test_a_wrong_patch_is_named_and_its_failure_can_be_replayed(adapter, write):
    wrong = [addon(write, "def patch_for_export(model):\n    model[1].approximate = 'tanh'")]
    with pytest.raises(
        VerificationError, match=r"Cause: a plugin's patch(?s:.*)diverge is 1 \(GELU\)"
    ):
        onnxport.run(adapter, with_plugins=wrong, report="r.json")
    failure = json.loads(Path("r.json").read_text())["failure"]
    assert (failure["stage"], failure["kind"]) == ("patch", "VerificationError")
    assert np.load(failure["inputs_file"])["x"].shape == (2, 4)
    assert onnxport.run(adapter, samples=failure["inputs_file"]).verified
    onnxport.run(adapter, with_plugins=wrong, tolerance=0.01)
    assert record("model.onnx")["verification"]["tolerance"] == 0.01


def test_a_patch_can_rewrite_calls_and_leaves_nothing_behind(adapter, write):
    body = """def patch_for_export(stack):
    import torch
    by_hand = lambda x, approximate: x * (1 + torch.erf(x * 0.5**0.5)) * 0.5
    stack.enter_context(onnxport.rewrite_calls({torch.nn.functional.gelu: by_hand}))
"""
    with pytest.raises(onnxport.ExportError, match="Gelu"):
        onnxport.run(adapter, opset=20, forbid_op="Gelu", exporter="torchscript")
    assert onnxport.run(
        adapter, with_plugins=[addon(write, body)], opset=20, forbid_op="Gelu"
    ).verified
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("def postprocess(): ...", "Did you mean post_process"),
        ("def post_process(graph): ...", "graph"),
        ("def post_process(): return 3", "returned int"),
        ("def build_model(): ...", "is an adapter"),
        ("def post_process(): ...\nclass Options(onnxport.Options):\n    seed: str = ''", "--seed"),
        (
            "def post_process(): ...\nclass Options(onnxport.Options):\n    label: str = ''",
            "--label",
        ),
        ("def post_process(): ...\nimport not_installed", "not_installed"),
    ],
)
def test_a_faulty_plugin_is_named(adapter, write, body, says):
    with pytest.raises(InputError, match=says) as caught:
        onnxport.run(adapter, with_plugins=[addon(write, body)])
    assert "addon" in caught.value.message


@pytest.mark.parametrize(
    ("declared", "flag"),
    [
        ("target: str = ''", "--target"),
        ("timeout: float = 0", "--timeout"),
        ("aliases = {'--timeout': 'seed'}", "--timeout"),
    ],
)
def test_a_plugin_cannot_take_a_flag_of_the_core(cli, write, declared, flag):
    write("own.py", f"import onnxport\nclass Options(onnxport.Options):\n    {declared}\n")
    code, _, err = cli("run --plugin generic --with own.py")
    assert code == 2 and f"{flag} of the plugin own" in err and "Rename" in err


def test_an_unmarked_list_parts_is_refused(cli, write):
    write("own.py", "def list_parts(): ...\n")
    code, _, err = cli("run --plugin generic --with own.py")
    assert code == 2 and "list_parts" in err and "@onnxport.hookimpl" in err
