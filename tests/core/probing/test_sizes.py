"""Which sizes are probed. Nothing is exported."""

from pathlib import Path

import pytest

from helpers import Lambda, prepared
from onnxport import Axis, Input, VerificationError
from onnxport._support.arrays import ArrayStore
from onnxport.exporting import strategies
from onnxport.probing import baseline, sizes

ALL_PROBES = baseline.PROBES


@pytest.fixture(autouse=True)
def no_sweep(monkeypatch):
    """The sweep would hit small thresholds by chance."""
    monkeypatch.setattr(baseline, "PROBES", [p for p in ALL_PROBES if p is not sizes.add_sweep])


@pytest.fixture(params=["traced", "eager"])
def both_ways(request, monkeypatch):
    if request.param == "eager":
        monkeypatch.setattr(strategies, "EXPORTERS", strategies.EXPORTERS[1:])


def prober_of(function, *axes):
    with prepared(Lambda(function), Input((1, *axes))) as model:
        return baseline.probe_model(model, [], ArrayStore(Path()), 17)[0]


def tried(function, axis):
    return set(prober_of(function, axis).sizes_tried(axis.name))


def test_the_standard_sizes_are_the_bounds_odd_half_and_double():
    assert tried(lambda x: x * 2, Axis("n", 40, min=3, max=500)) == {3, 20, 40, 41, 80, 500}


def test_every_size_respects_the_multiple_and_the_range():
    assert tried(lambda x: x * 2, Axis("n", 64, min=20, max=100, multiple=16)) == {32, 64, 80, 96}


def test_a_stride_that_only_the_model_knows_is_found():
    (axis,) = prober_of(lambda x: x.reshape(1, -1, 12) * 2, Axis("n", 48)).axis_infos()
    assert (axis.min, axis.multiple) == (12, 12)
    assert 49 in axis.rejected_by_model


def test_two_axes_are_swapped_and_tried_at_the_same_area():
    probes = prober_of(lambda x: x * 2, Axis("h", 8), Axis("w", 12))
    assert {(12, 8), (16, 6), (1, 1)} <= {(p.sizes["h"], p.sizes["w"]) for p in probes}


def test_the_sweep_spends_its_budget_on_small_sizes_first(monkeypatch):
    monkeypatch.setattr(baseline, "PROBES", ALL_PROBES)
    assert {*range(1, 18), 33, 65, 129} <= tried(lambda x: x * 2, Axis("n", 40))


def nested(x):
    if x.shape[1] > 300:
        return x * 3 if x.shape[1] > 2000 else x * 2
    return x


@pytest.mark.parametrize(
    ("function", "both_sides"),
    [
        (lambda x: x * 2 if x.shape[1] > 700 else x, {700, 701}),
        (lambda x: x * 2 if x.size(1) == 333 else x, {332, 333}),
        (lambda x: x * 2 if 3 * x.shape[1] + 5 >= 3005 else x, {999, 1000}),
        (lambda x: x * 2 if x.shape[1] / 16 > 30 else x, {480}),
        (lambda x: x * 2 if x.shape[1] ** 2 > 250_000 else x, {500, 501}),
        (lambda x: x * 2 if x.shape[1] % 97 else x, {97, 98}),
        (nested, {300, 301, 2000, 2001}),
    ],
)
def test_both_sides_of_a_condition_are_probed(both_ways, function, both_sides):
    found = tried(function, Axis("n", 20))
    assert both_sides <= found and max(found) > min(both_sides)


def test_a_threshold_is_guessed_after_the_size_became_a_plain_number(both_ways):
    def by_length(x):
        return x * 2 if len(x[0]) > 900 else x

    assert {900, 901} <= tried(by_length, Axis("n", 20))


def test_an_axis_with_no_other_size_is_refused():
    with pytest.raises(VerificationError, match="no other size than n=7"):
        prober_of(lambda x: x.reshape(7) * 2, Axis("n", 7))
