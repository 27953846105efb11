"""The analysis alone, with and without the tracer. Nothing is exported."""

from pathlib import Path

import pytest
import torch

from helpers import Lambda, prepared
from onnxport._support.arrays import ArrayStore
from onnxport.exporting import strategies
from onnxport.probing.baseline import probe_model


@pytest.fixture(autouse=True, params=["traced", "eager"])
def both_ways(request, monkeypatch):
    if request.param == "eager":
        monkeypatch.setattr(strategies, "EXPORTERS", strategies.EXPORTERS[1:])


def analysis_of(function, accept=()):
    with prepared(Lambda(function)) as model:
        return probe_model(model, [], ArrayStore(Path()), 17, accept)[1].analysis


def rare_branch(x):
    return x / 255 if x.max() > 5000 else x


def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)


def both_conditions(x):
    bright, positive = bool(x.max() > 5000), bool(x.min() > 0)
    return x / 255 if bright and positive else x


def number_in_a_window(x):
    return x / 255 if 6000 < x.max().item() < 7000 else x


def length_of_a_selection(x):
    return x / 255 if len(x[x > 5000]) else x


@pytest.mark.parametrize(
    "function",
    [rare_branch, through_numpy, both_conditions, number_in_a_window, length_of_a_selection],
)
def test_a_value_that_matters_is_a_leak_at_its_line(function):
    lines = {leak.location.line for leak in analysis_of(function).leaks}
    assert lines == {function.__code__.co_firstlineno + 1}


def asserts(x):
    assert x.isfinite().all()
    return x * 2


def checks_later(x):
    is_fine = bool(x.isfinite().all())
    if not is_fine:
        raise ValueError("not finite")
    return x * 2


def reads_and_drops(x):
    reads_and_drops.last_mean = x.mean().item()
    return x * 2


@pytest.mark.parametrize("function", [asserts, checks_later, reads_and_drops])
def test_a_value_that_only_checks_or_goes_nowhere_is_harmless(function):
    analysis = analysis_of(function)
    assert not analysis.leaks
    assert len(analysis.harmless_values) == 1


def test_an_accepted_line_is_no_leak():
    line = f"test_values.py:{rare_branch.__code__.co_firstlineno + 1}"
    analysis = analysis_of(rare_branch, [line])
    assert (analysis.leaks, analysis.accepted_lines) == ((), [line])


def test_a_branch_inside_a_try_rules_out_capture():
    def guarded(x):
        try:
            assert x.max() < 5000
        except AssertionError:
            x = x / 255
        return x

    assert analysis_of(rare_branch).can_be_captured
    assert not analysis_of(guarded).can_be_captured


def test_only_a_selection_has_a_data_dependent_shape():
    analysis = analysis_of(lambda x: (x[x > 0], x.relu(), x[x > 0].sum()))
    assert analysis.has_data_dependent_shape == [True, False, False]


def test_a_comparison_of_a_derived_size_is_recorded_with_its_operands():
    conditions = analysis_of(
        lambda x: x * 2 if x.shape[0] * 3 + 1 > 100 else x
    ).recording.conditions
    assert [c.assumption.text for c in conditions.values()] == ["7 > 100 is false"]
