import inspect
import re
from pathlib import Path

import onnx
import pytest
import torch

import more_traps
import onnxport
import traps
from helpers import assert_matches, export, operators, record
from onnxport import Axis, Input


def each(*lists):
    return pytest.mark.parametrize(
        "trap", [t for group in lists for t in group], ids=lambda t: t.__name__
    )


def export_trap(model, **options):
    return export(model, Input((Axis("batch"), *model.shape[1:])), **options)


# An exact comparison cannot judge these, since their results hang on ties.
FULL_OF_TIES = (more_traps.TiedTopK, more_traps.RoundsToIntegers)


@each(traps.MUST_EXPORT, more_traps.MUST_EXPORT)
def test_is_exported_and_right_at_other_sizes_and_ranges(trap):
    model = trap()
    result = export_trap(model)
    assert result.verified
    assert result.inputs[0].shape[0] == "batch"
    if trap in FULL_OF_TIES:
        assert result.verification.ties
        return
    for batch, scale in ((1, 1), (5, 1 if trap is more_traps.NeedsUnitRange else 255), (41, 0.5)):
        assert_matches(
            "model.onnx", model, torch.rand(batch, *trap.shape[1:]) * scale, tolerance=1e-3
        )


@each(traps.RIGHT_OR_REFUSED, more_traps.RIGHT_OR_REFUSED)
def test_is_right_or_refused_with_the_line_to_blame(trap):
    model = trap()
    try:
        export_trap(model)
    except onnxport.OnnxportError as error:
        assert error.exit_code == 1
        assert not Path("model.onnx").exists()
        source, first = inspect.getsourcelines(trap)
        blamed = [first + index for index, line in enumerate(source) if "# blamed" in line]
        named = {int(line) for line in re.findall(r"traps\.py:(\d+)", error.message)}
        assert named & set(blamed or range(first + 2, first + len(source)))
        return
    for batch, scale in ((1, 1), (3, 255), (17, 6500), (40, 1e5), (777, 1), (3001, 1), (20_001, 1)):
        assert_matches("model.onnx", model, torch.rand(batch, *trap.shape[1:]) * scale)


@pytest.mark.parametrize(
    ("trap", "says"),
    [
        (traps.ActiveDropout, r"is random(?s:.*)F\.dropout"),
        (traps.CountsCalls, "keeps state.*calls"),
        (traps.IgnoresInput, "ignores its input"),
        (more_traps.RandomNowAndThen, "is random"),
        (more_traps.RemembersFirstInput, "keeps state.*offset"),
        (more_traps.CountsInBuffer, "keeps state.*steps"),
        (more_traps.FindsNothing, "empty on every probe(?s:.*)--samples"),
    ],
)
def test_a_model_that_cannot_be_verified_is_told_why(trap, says):
    assert trap in traps.MUST_REFUSE + more_traps.MUST_REFUSE
    with pytest.raises(onnxport.VerificationError, match=says):
        export_trap(trap())


@each(more_traps.NEED_REWRITES, [traps.Encoder, traps.UnevenAdaptivePool])
def test_rewrites_work_at_an_old_opset(trap):
    model = trap()
    export_trap(model, opset=11)
    assert onnx.load("model.onnx").opset_import[0].version == 11
    assert "If" not in operators("model.onnx")
    assert_matches("model.onnx", model, torch.randn(3, *trap.shape[1:]))


def test_uneven_pooling_follows_free_sizes():
    model = more_traps.UnevenMaxPool()
    export_trap(model, dynamic=["2=height", "3=width"], opset=11)
    assert_matches("model.onnx", model, torch.randn(2, 3, 37, 6))


def test_the_safe_range_in_the_error_works_and_is_recorded():
    with pytest.raises(onnxport.VerificationError, match=r"--dynamic batch,1\.\.16$") as caught:
        export_trap(traps.BatchThreshold())
    assert caught.value.result.failure.safe_dynamic == ["batch,1..16"]
    export_trap(traps.BatchThreshold(), dynamic="batch,1..16")
    axis = record("model.onnx")["axes"][0]
    assert (axis["min"], axis["max"], axis["verified"][-1]) == (1, 16, 16)


def test_an_accepted_line_is_in_the_result_and_the_file():
    with pytest.raises(onnxport.VerificationError, match=r"torch\.where") as caught:
        export_trap(traps.RareValueBranch())
    line = re.search(r"--accept (\S+)", caught.value.fix)[1]
    assert export_trap(traps.RareValueBranch(), accept=line).verification.accepted_lines == [line]
    assert record("model.onnx")["verification"]["accepted_lines"] == [line]


def test_accepting_another_line_does_not_help():
    with pytest.raises(onnxport.VerificationError, match="leaves the graph"):
        export_trap(traps.RareValueBranch(), accept="traps.py:1")


def test_constant_outputs_are_named_and_the_rest_verified():
    assert export_trap(more_traps.PartlyConstant()).verification.constant_outputs == ["output_1"]
