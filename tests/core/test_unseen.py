"""What a trace assumes is proved, lifted or refused. Files are judged by ONNX Runtime alone."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch

import onnxport
from helpers import Lambda, assert_matches, assert_streams_alike, export, record, run_file, verify
from onnxport import Axis, Input
from onnxport.pipeline import advice
from unseen import first_cases, other_spellings

CASES = [
    case
    for module in (first_cases, other_spellings)
    for case in vars(module).values()
    if hasattr(case, "inputs")
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.__name__)


@each([case for case in CASES if hasattr(case, "state")])
def test_is_right_from_call_to_call(case):
    model = case().eval()
    assert case.state in [pair.input for pair in export(model, case.inputs).state]
    assert_streams_alike("model.onnx", model, case.trials())


@each([case for case in CASES if not (hasattr(case, "refusal") or hasattr(case, "state"))])
def test_is_right_on_the_inputs_that_a_trace_gets_wrong(case):
    model = case().eval()
    export(model, case.inputs)
    for feed in case.trials():
        inputs = feed if isinstance(feed, tuple) else (feed,)
        assert_matches("model.onnx", model, *inputs, tolerance=1e-3)


@each([case for case in CASES if hasattr(case, "refusal")])
def test_is_refused_with_what_was_assumed(case):
    with (
        patch.object(advice, "_MAX_TRIALS", 0),
        pytest.raises(onnxport.VerificationError, match=case.refusal),
    ):
        export(case().eval(), case.inputs, exporter="torchscript")


def test_the_advised_range_is_right_and_the_file_fails_past_it():
    def by_window(x):
        starts = np.arange(x.shape[1] // 480001 + 1).tolist()
        return sum(x[:, start * 480001 :][:, :480001].amax(1) for start in set(starts))

    model, samples = Lambda(by_window), Input([1, Axis("samples", 16000, min=160)])
    with pytest.raises(onnxport.VerificationError, match=r"--dynamic samples,160\.\.480000$"):
        export(model, samples, exporter="torchscript")
    export(model, samples, dynamic="samples,160..480000")
    assert_matches("model.onnx", model, torch.randn(1, 480000))
    with pytest.raises(Exception, match=r"right only for samples,160\.\.480000"):
        run_file("model.onnx", torch.randn(1, 480001))


@pytest.mark.parametrize(
    ("function", "limits", "outside"),
    [
        (lambda x: x.tanh() if x.shape[1] > 9 else -x, {"min": 12}, 9),
        (lambda x: x.tanh() if x.shape[1] % 8 == 0 else -x, {"multiple": 8}, 20),
        (lambda x: x / (1 + len(x[0]) // 100), {"max": 99}, 100),
    ],
)
def test_a_size_outside_the_range_fails_where_the_answer_would_be_wrong(function, limits, outside):
    export(Lambda(function), Input((1, Axis("time", 16, **limits))))
    assert_matches("model.onnx", Lambda(function), torch.randn(1, 24))
    with pytest.raises(Exception, match="right only for time"):
        run_file("model.onnx", torch.randn(1, outside))


@pytest.mark.parametrize(
    "function", [torch.tanh, lambda x: x[:, :].tanh() if x.shape[1] < 99 else x.tanh()]
)
def test_a_file_that_assumes_nothing_gets_no_limit(function):
    export(Lambda(function), Input((1, Axis("time", 16, max=64))))
    assert [node.op_type for node in onnx.load("model.onnx").graph.node] == ["Tanh"]


def test_a_size_that_python_takes_can_be_accepted():
    def noted(x):
        noted.shape = set(x.shape)
        return x.tanh()

    line = f"test_unseen.py:{noted.__code__.co_firstlineno + 1}"
    with pytest.raises(onnxport.VerificationError, match=f"--accept {line}"):
        export(Lambda(noted), exporter="torchscript")
    export(Lambda(noted), exporter="torchscript", accept=line)
    assert record("model.onnx")["verification"]["accepted_lines"] == [line]


@each(
    [
        first_cases.ImputeColumnInPlace,
        first_cases.PresetPerResolution,
        first_cases.SkipsCheckWhenTracing,
    ]
)
def test_verify_refuses_the_plain_trace(case):
    model, spec = case().eval(), case.inputs
    shape = [getattr(size, "size", size) for size in spec.shape]
    free = {index: size.name for index, size in enumerate(spec.shape) if isinstance(size, Axis)}
    example = torch.ones(shape, dtype=getattr(torch, spec.dtype))
    torch.onnx.export(
        model, (example,), "plain.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": free}
    )
    with pytest.raises(onnxport.VerificationError, match="is wrong"):
        verify("plain.onnx", model, spec)


def test_verify_names_a_sum_that_drifts_and_finds_none_in_a_repaired_file():
    model = other_spellings.GroupNormOnAPage()
    export(model, model.inputs, verify=False)
    assert any("drifts" in notice for notice in verify("model.onnx", model, model.inputs).notices)
    export(model, model.inputs)
    assert not verify("model.onnx", model, model.inputs).notices


def test_a_fault_past_a_threshold_that_no_input_reaches_is_found():
    def capped(x):
        y = x.tanh()
        return y.masked_fill(y > 3.5, 0 if torch.onnx.is_in_onnx_export() else 3.5)

    with pytest.raises(onnxport.VerificationError, match=r"Past a threshold(?s:.*)y > 3\.5"):
        export(Lambda(capped), exporter="torchscript")


def test_a_check_that_rounding_weakens_says_so():
    weak = export(Lambda(lambda x: torch.layer_norm(x * 1e-2 + 100, [16])))
    assert any("check is weak" in notice for notice in weak.notices)
    assert not export(Lambda(torch.tanh)).notices


def test_the_model_is_left_as_it_was():
    model = other_spellings.LogsAndKeepsStatistics()
    code = type(model).forward.__code__
    export(model, model.inputs)
    assert (model.calls, len(model.peaks), model.note) == (0, 0, "")
    assert type(model).forward.__code__ is code
