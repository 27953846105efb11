"""The intervals hold the true figure about as often as they say."""

import numpy as np
import pytest
from scipy.stats import binomtest

from onnxport.evaluating import intervals


@pytest.mark.parametrize(("right", "count"), [(121, 187), (20, 20), (0, 9)])
def test_the_interval_of_a_share_is_wilson_s(right, count):
    found = intervals.of_share(np.arange(count) < right)
    wanted = binomtest(right, count).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(wanted), abs=1e-6)


@pytest.mark.parametrize(("count", "lost", "gained"), [(30, 0.03, 0), (200, 0.05, 0.03)])
def test_a_paired_difference_is_covered(count, lost, gained):
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        kinds = rng.choice(3, count, p=[lost, gained, 1 - lost - gained])
        found = intervals.of_paired_shares(kinds != 1, kinds != 0)
        covered.append(found.low <= gained - lost <= found.high)
    assert (
        np.mean(covered) >= 0.93 and found.high - found.low < 8 * (lost / count) ** 0.5 + 4 / count
    )


@pytest.mark.parametrize("count", [8, 100])
def test_a_mean_is_covered_by_its_resamples(count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        values = rng.normal(size=count)
        draws = rng.choice(values, (400, count)).mean(1)
        found = intervals.of_resamples(values.mean(), draws, count, 0)
        covered.append(found.low <= 0 <= found.high)
    assert 0.92 <= np.mean(covered) <= 0.98
