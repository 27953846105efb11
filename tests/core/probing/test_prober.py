"""The prober and its budget. Nothing is exported unless a test says so."""

import dataclasses
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import onnxport
from helpers import Lambda, export, prepared, record
from onnxport import Axis, Input
from onnxport._support.arrays import ArrayStore
from onnxport.probing import baseline
from onnxport.probing.budget import BUDGET, Allowance, Priority
from onnxport.probing.prober import Prober, TooLarge, find_boundary
from onnxport.probing.sizes import add_suspects
from onnxport.probing.soundness import unused_inputs
from onnxport.result import ProbeKind

SEQUENCE = Input((1, Axis("n", 8)))


@contextmanager
def prober_of(function, affordable_up_to=None):
    with prepared(Lambda(function), SEQUENCE) as model:
        prober = Prober(model, ArrayStore(Path()))
        prober.add_random(model.sizes)
        if affordable_up_to:
            prober.cost, prober.growth = BUDGET * 8 / affordable_up_to, {"n": 1}
        yield prober


def at(*lengths):
    return [{"n": length} for length in lengths]


def out_of_memory_past(limit):
    """The allocator really fails, on a tensor that no machine could hold."""

    def function(x):
        if not torch.onnx.is_in_onnx_export() and x.shape[1] > limit:
            torch.empty(2**58, dtype=torch.uint8)
        return x.tanh()

    return function


def only_from(least):
    def function(x):
        assert x.shape[1] == 8 or x.shape[1] >= least
        return x * 2

    return function


@pytest.mark.parametrize(("good", "bad", "found"), [(0, 100, (37, 38)), (100, 0, (38, 37))])
def test_a_boundary_is_found_from_either_side(good, bad, found):
    assert find_boundary(good, bad, lambda n: (n <= 37) == (good == 0)) == found


def test_an_allowance_passes_over_what_it_cannot_pay_and_goes_on():
    allowance, limit = Allowance(Priority.SWEEP), Priority.SWEEP.limit
    assert [allowance.pays(share * limit) for share in (0.6, 0.6, 0.3)] == [True, False, True]


def test_a_probe_counts_only_once_it_is_kept():
    with prober_of(torch.tanh) as prober:
        probe = prober.make_random({"n": 5})
        assert prober.sizes_tried("n") == [8]
        assert prober.keep(probe) is prober.at({"n": 5})


def test_a_required_size_is_run_or_rejected_or_too_large():
    with prober_of(only_from(50), affordable_up_to=100) as prober:
        assert prober.require({"n": 100})
        assert prober.require({"n": 20}) is None
        with pytest.raises(TooLarge):
            prober.require({"n": 101})


def test_running_out_of_memory_is_no_rejection():
    with prober_of(out_of_memory_past(20)) as prober:
        assert prober.at({"n": 21}) is None
        assert prober.sizes_rejected("n") == []
        assert not prober.affords({"n": 22}, Priority.REQUIRED)
        with pytest.raises(TooLarge):
            prober.require({"n": 21})


def test_running_out_of_memory_narrows_no_range_and_is_in_the_record():
    inputs = Input((1, Axis("n", 8, max=5000)))
    model = Lambda(lambda x: out_of_memory_past(int(np.pi * 100))(x))
    (axis,) = export(model, inputs).axes
    assert (axis.max, axis.rejected_by_model) == (5000, [])
    assert any("Memory ran out" in text for text in record("model.onnx")["verification"]["caveats"])


def test_running_out_of_memory_on_a_sample_does_not_blame_the_sample():
    np.save("long.npy", np.ones((1, 30), np.float32))
    with pytest.raises(onnxport.ExportError, match="Memory"):
        export(Lambda(out_of_memory_past(20)), SEQUENCE, samples="long.npy")


def test_the_cheapest_suspects_become_probes():
    with prober_of(torch.tanh, affordable_up_to=100) as prober:
        assert add_suspects(prober, at(500, 40, 30, 20, 50)) is None
        assert prober.sizes_tried("n") == [8, 20, 30, 40]


def test_a_rejected_suspect_does_not_clear_one_that_is_too_large_to_run():
    with prober_of(only_from(50), affordable_up_to=100) as prober:
        assert add_suspects(prober, at(20, 30, 500)) == {"n": 500}


def test_a_large_suspect_that_the_model_rejects_is_cleared():
    with prober_of(only_from(1000), affordable_up_to=100) as prober:
        assert add_suspects(prober, at(20, 500)) is None
        assert prober.caveats == []


def test_many_rejected_suspects_do_not_hide_one_that_the_model_takes():
    with prober_of(only_from(150), affordable_up_to=1000) as prober:
        assert add_suspects(prober, at(*range(10, 200))) is None
        assert prober.sizes_tried("n")[-1] >= 150


def test_suspects_that_were_not_tried_are_a_caveat():
    with prober_of(only_from(1000), affordable_up_to=1000) as prober:
        assert add_suspects(prober, at(*range(10, 200))) is None
        assert len(prober.caveats) == 1


def test_a_baseline_cannot_change_and_holds_no_probes():
    with prepared(Lambda(torch.tanh), SEQUENCE) as model:
        _, found = baseline.probe_model(model, [], ArrayStore(Path()), 17)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.outputs = ()
    values = [*vars(found).values(), *vars(found.analysis).values()]
    assert not any(isinstance(value, Prober | list | dict | set) for value in values)


def test_a_new_kind_of_probe_is_one_line_in_the_table(monkeypatch):
    def add_sevens(prober, analyser):
        feed = tuple(np.full_like(array, 7.0) for array in prober.first.feed)
        prober.add(ProbeKind.SPECIAL, "sevens", prober.base, feed)

    def function(x):
        return (
            x * 2 if torch.onnx.is_in_onnx_export() else x * 2 + torch.relu(1 - 1e4 * (x - 7).abs())
        )

    assert export(Lambda(function), SEQUENCE).verified
    monkeypatch.setattr(baseline, "PROBES", (*baseline.PROBES, add_sevens))
    with pytest.raises(onnxport.VerificationError, match="sevens"):
        export(Lambda(function), SEQUENCE, exporter="torchscript")


def test_of_many_inputs_only_those_without_an_effect_are_named_and_few_runs_tell():
    calls = Mock()

    def function(ignored, muted, rounded, *others):
        calls()
        return (sum(others) + muted * 0 + rounded.round()).softmax(-1)

    names = ["ignored", "muted", "rounded", *(f"other{number}" for number in range(20))]
    inputs = onnxport.Inputs(dict.fromkeys(names, Input((2, 4))), sampler=lambda drawn, rng: drawn)
    with prepared(Lambda(function), inputs) as model:
        prober = Prober(model, ArrayStore(Path()))
        first = prober.add_random(model.sizes)
        calls.reset_mock()
        assert unused_inputs(prober, first) == ["ignored", "muted"]
    assert 0 < calls.call_count < 12
