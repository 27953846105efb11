import re

import onnx
import pytest
import torch

import onnxport
import traps
from helpers import Lambda, assert_matches, export, operators, record
from traps import comparison, frozen_sizes, frozen_values, unverifiable
from traps import operators as operator_traps
from traps.judging import (
    assert_as_recorded,
    assert_exported_and_right,
    assert_right_or_refused,
    each,
    export_trap,
)


@each(traps.MUST_EXPORT)
def test_is_exported_and_right_at_other_sizes_and_ranges(trap):
    assert_exported_and_right(trap)


@each(traps.RIGHT_OR_REFUSED)
def test_is_right_or_refused_with_the_line_to_blame(trap):
    assert_right_or_refused(trap)


@pytest.mark.parametrize(
    ("trap", "says"),
    [
        (unverifiable.ActiveDropout, r"random(?s:.*)F\.dropout"),
        (unverifiable.IgnoresInput, "ignores"),
        (unverifiable.RandomNowAndThen, "random"),
        (unverifiable.FindsNothing, "output_1.*empty(?s:.*)--samples"),
    ],
)
def test_a_model_that_cannot_be_verified_is_told_why(trap, says):
    assert trap in traps.MUST_REFUSE
    with pytest.raises(onnxport.VerificationError, match=says) as caught:
        export_trap(trap())
    assert_as_recorded(trap, caught.value)


@each([t for t in traps.MUST_EXPORT if t.__module__ == operator_traps.__name__])
def test_rewrites_work_at_an_old_opset(trap):
    model = trap()
    export_trap(model, opset=11)
    assert onnx.load("model.onnx").opset_import[0].version == 11
    assert "If" not in operators("model.onnx")
    assert_matches("model.onnx", model, torch.randn(3, *trap.shape[1:]))


def test_uneven_pooling_follows_free_sizes():
    model = operator_traps.UnevenMaxPool()
    export_trap(model, dynamic=["2=height", "3=width"], opset=11)
    assert_matches("model.onnx", model, torch.randn(2, 3, 37, 6))


def test_the_safe_range_in_the_error_works_and_is_recorded():
    with pytest.raises(onnxport.VerificationError, match=r"--dynamic batch,1\.\.16$") as caught:
        export_trap(frozen_sizes.InSixteens())
    assert caught.value.result.failure.safe_dynamic == ["batch,1..16"]
    export_trap(frozen_sizes.InSixteens(), dynamic="batch,1..16")
    axis = record("model.onnx")["axes"][0]
    assert (axis["min"], axis["max"], axis["verified"][-1]) == (1, 16, 16)


def test_an_accepted_line_is_in_the_result_and_the_file():
    with pytest.raises(onnxport.VerificationError, match="NumPy") as caught:
        export_trap(frozen_values.NumpyBranch())
    line = re.search(r"--accept (\S+)", caught.value.fix)[1]
    assert export_trap(frozen_values.NumpyBranch(), accept=line).verification.accepted_lines == [
        line
    ]
    assert record("model.onnx")["verification"]["accepted_lines"] == [line]


def test_accepting_another_line_does_not_help():
    with pytest.raises(onnxport.VerificationError, match=r"--accept \S*frozen_values\.py:\d{2}"):
        export_trap(frozen_values.NumpyBranch(), accept="frozen_values.py:1")


def test_constant_outputs_are_named_and_the_rest_verified():
    assert export_trap(comparison.PartlyConstant()).verification.constant_outputs == ["output_1"]


def test_an_output_that_no_values_could_fill_is_exported_empty():
    model = Lambda(lambda x: (x[:, :3] * 2, x[:, 3:]))
    assert export(model).verification.constant_outputs == ["output_1"]
    assert_matches("model.onnx", model, torch.randn(5, 3, 16, 16))
    with pytest.raises(onnxport.VerificationError, match="empty"):
        export(Lambda(lambda x: x[:, 3:] * 2))
