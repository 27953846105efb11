import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxport.comparing.compare import Comparison, Reruns
from onnxport.comparing.scale import measure_scale

seeds = st.integers(0, 2**32 - 1)
shapes = st.lists(st.integers(2, 6), min_size=1, max_size=3).map(tuple)
scales = st.integers(-20, 20).map(lambda exponent: 10.0**exponent)


def outputs(seed, shape, scale=1.0, offset=0.0):
    rng = np.random.default_rng(seed)
    return [((rng.standard_normal(shape) + offset) * scale).astype(np.float32) for _ in range(3)]


def passes(results, actual, reruns=None):
    return Comparison(["y"], [measure_scale(results)]).judge([results[0]], [actual], reruns).passed


@given(seeds, shapes, scales, st.sampled_from([0, 1000]))
def test_rounding_passes_at_any_scale(seed, shape, scale, offset):
    results = outputs(seed, shape, scale, offset)
    assert passes(results, np.nextafter(results[0], np.float32(np.inf)))


@given(seeds, shapes, scales, st.sampled_from([0, 100]))
def test_one_wrong_element_fails_at_any_scale_and_offset(seed, shape, scale, offset):
    results = outputs(seed, shape, scale, offset)
    actual = results[0].copy()
    actual.flat[seed % actual.size] += 2e-3 * scale
    assert not passes(results, actual)
    assert not passes(results, np.zeros_like(actual))


@given(seeds, shapes, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_nan_and_infinity_must_be_in_the_same_places(seed, shape, special):
    results = outputs(seed, shape)
    plain = results[0].copy()
    results[0].flat[0] = special
    assert passes(results, results[0].copy())
    assert not passes(results, plain)
    assert not passes([plain, *results[1:]], results[0])


@given(seeds, shapes)
def test_integers_are_exact_however_large(seed, shape):
    results = [2**60 + np.random.default_rng([seed, n]).integers(0, 99, shape) for n in range(2)]
    actual = results[0].copy()
    assert passes(results, actual)
    actual.flat[-1] += 1
    assert not passes(results, actual)
    assert not passes(results, results[0].astype(np.uint64))


@given(seeds)
def test_scores_beside_coordinates_keep_their_own_scale(seed):
    results = [result * np.float32([1000, 1000, 1]) for result in outputs(seed, (20, 3))]
    assert not passes(results, results[0] + np.float32([0, 0, 0.02]))


@given(seeds)
def test_only_noise_that_the_model_shows_widens_the_limit(seed):
    results = outputs(seed, (50,))
    noise = np.float32(3e-4) * np.random.default_rng(seed).uniform(-1, 1, 50).astype(np.float32)
    rerun = Reruns(other_rounding=[[results[0] + noise]])
    assert not passes(results, results[0] - noise)
    assert passes(results, results[0] - noise, rerun)
    assert not passes(results, results[0] + 100 * noise, rerun)


def test_a_tie_excuses_its_own_element_only():
    results = [np.array([0, 1, 2]), np.array([2, 0, 1])]
    rerun = Reruns(other_tie_breaks=[[np.array([1, 1, 2])]])
    assert passes(results, np.array([1, 1, 2]), rerun)
    assert not passes(results, np.array([1, 1, 0]), rerun)


ROWS = np.float32([[10, 0.9], [20, 0.8], [30, 0.6], [40, 0.6], [45, 0.55], [50, 0.5]])
TIES_BROKEN_OTHERWISE = ROWS[[0, 1, 3, 2, 4]]


@pytest.mark.parametrize(
    ("rows", "is_right"),
    [
        (ROWS[[0, 1, 3, 2, 4, 5]], True),
        (ROWS[:5], True),
        (ROWS[:4], False),
        (ROWS[1:], False),
        (ROWS[::-1], False),
        (np.vstack([ROWS, np.float32([[60, 0.1]])]), False),
        (ROWS[:5] + np.float32([0.5, 0]), False),
    ],
)
def test_detections_are_sets_of_rows_with_a_soft_cut_off(rows, is_right):
    rerun = Reruns(other_tie_breaks=[[TIES_BROKEN_OTHERWISE]])
    assert passes([ROWS, ROWS[:2]], rows, rerun) == is_right


@pytest.mark.parametrize(
    ("second", "is_right"),
    [(2 * ROWS[[0, 1, 3, 2, 4, 5]], True), (2 * ROWS[[1, 0, 2, 3, 4, 5]], False), (ROWS, False)],
)
def test_each_image_of_a_batch_has_its_own_set_of_rows(second, is_right):
    # The rerun happens to show the tie in the first image only.
    batch = np.stack([ROWS, 2 * ROWS])
    rerun = Reruns(other_tie_breaks=[[np.stack([ROWS[[0, 1, 3, 2, 4, 5]], 2 * ROWS])]])
    assert passes([batch, batch / 2], np.stack([ROWS, second]), rerun) == is_right


def test_detections_that_rounding_swaps_widen_no_tolerance():
    rows = np.float32([[900, 0.9, 0], [20, 0.8, 1], [30, 0.6, 1], [40, 0.6, 2], [50, 0.5, 0]])
    rows = np.vstack([rows, np.float32([[70, 0.4, 1]])])
    other_class = rows + np.float32([[0, 0, 1], *[[0, 0, 0]] * 5])
    assert not passes([rows, rows / 2], other_class, Reruns([[rows[[0, 1, 3, 2, 4, 5]]]]))


@pytest.mark.parametrize(
    ("noise", "error", "is_right"),
    [(0, 2e-4, False), (5e-5, 2e-4, True), (5e-5, 2e-3, False), (0.05, 0.05, False)],
)
def test_reordered_detections_may_be_off_by_the_models_own_rounding(noise, error, is_right):
    def off_by(share):
        return ROWS[[0, 1, 3, 2, 4, 5]] * np.float32([1 + share, 1])

    reruns = Reruns([[off_by(-noise)]], [[TIES_BROKEN_OTHERWISE]])
    assert passes([ROWS, ROWS[:2]], off_by(error), reruns) == is_right


@pytest.mark.parametrize(
    ("rerun", "actual", "is_noise"),
    [(ROWS[1:], ROWS[:5], True), (ROWS, ROWS[:5], False), (ROWS[1:], ROWS * 2, False)],
)
def test_detections_that_rounding_itself_changes_say_nothing(rerun, actual, is_noise):
    comparison = Comparison(["y"], [measure_scale([ROWS, ROWS[:2]])])
    verdict = comparison.judge([ROWS], [actual], Reruns([[rerun]], [[ROWS]]))
    assert (verdict.passed, verdict.too_noisy) == (False, is_noise)
