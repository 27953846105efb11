"""onnxport on a torch that has neither the TorchScript tracer nor its exporter."""

import re
from pathlib import Path

import pytest
import torch

import onnxport
import traps
from helpers import NET_LINE, Lambda, Net, assert_matches, export
from onnxport import Axis, Input
from onnxport.exporting.strategies import available_exporters
from traps.judging import assert_exported_and_right, assert_right_or_refused, each, export_trap
from without_torchscript import remove_torchscript


@pytest.fixture(autouse=True)
def without_torchscript(monkeypatch):
    remove_torchscript(monkeypatch)
    assert [exporter.name for exporter in available_exporters()] == ["dynamo"]


# These branch on a tensor that does not come from the input, which only a trace can follow.
NEED_A_TRACE = [traps.harmless_values.BranchOnWeights, traps.harmless_values.DrawsButIgnores]


@each(NEED_A_TRACE)
def test_what_only_a_trace_can_export_is_refused(trap):
    with pytest.raises(onnxport.ExportError, match="data-dependent"):
        export_trap(trap())


@each([trap for trap in traps.MUST_EXPORT if trap not in NEED_A_TRACE])
def test_what_must_export_still_does(trap):
    assert assert_exported_and_right(trap).exporter == "dynamo"


@each(traps.RIGHT_OR_REFUSED)
def test_no_trap_passes_wrongly(trap):
    assert_right_or_refused(trap)


@each(traps.MUST_REFUSE)
def test_what_cannot_be_verified_is_still_refused(trap):
    with pytest.raises(onnxport.VerificationError):
        export_trap(trap())


@pytest.mark.parametrize(
    "condition",
    [
        lambda h, w: h * 0.1 - 5 > 25,
        lambda h, w: 0.1 * h > 1000,
        lambda h, w: (w >> 4) > 625,
        lambda h, w: 0.5 * w == 3500,
        lambda h, w: h * w > 5000,
        lambda h, w: min(h, w) >= 128,
        lambda h, w: (h, w) == (224, 224),
    ],
)
def test_conditions_on_derived_sizes_are_followed(condition):
    model = Lambda(lambda x: x * 2 if condition(*x.shape[1:]) else x * 3)
    with pytest.raises(onnxport.VerificationError, match="is wrong at"):
        export(model, Input((1, Axis("h", 8), Axis("w", 8))))


def test_verify_finds_a_branch_that_a_file_has_frozen(write):
    source = """
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            return x * 2 if 0.1 * x.shape[0] > 1000 else x + 1
    """
    write("net.py", source)
    options = {"model": "net.py:Net", "input": "x:1x4"}
    onnxport.run("generic", **options, verify=False)
    with pytest.raises(onnxport.VerificationError, match="wrong at batch=10001"):
        onnxport.verify("model.onnx", "generic", **options)


def test_the_summary_says_why_the_opset_was_raised_and_verify_works(cli, net):
    code, out, _ = cli(NET_LINE)
    assert code == 0
    assert "opset 18, not 17. Opset 17 needs the TorchScript exporter" in out
    assert_matches("model.onnx", net, torch.randn(5, 3, 32, 32))
    assert cli(f"verify model.onnx {NET_LINE.removeprefix('run')}")[0] == 0


def test_an_old_opset_is_refused_with_the_reason_and_one_that_works():
    with pytest.raises(onnxport.ExportError, match="Opset 11 needs the TorchScript") as caught:
        export(Net(), opset=11)
    assert export(Net(), opset=re.search(r"--opset (\d+)", caught.value.fix)[1]).verified


def test_asking_for_the_missing_exporter_is_bad_input():
    with pytest.raises(onnxport.InputError, match="does not have the torchscript exporter"):
        export(Net(), exporter="torchscript")


def test_a_refused_model_with_keep_failed_is_still_a_clear_error():
    with pytest.raises(onnxport.VerificationError, match="leaves the graph") as caught:
        export_trap(traps.frozen_values.NumpyBranch(), keep_failed="kept.onnx")
    assert "has none to keep" in caught.value.result.notices[0]
    assert not Path("kept.onnx").exists()
