"""A decision ties as far as the model's own rounding moves its operands, and no further."""

import numpy as np
import torch

from helpers import Lambda, prepared
from onnxport import Input
from onnxport.probing.tie_breaks import with_other_tie_breaks, with_ties_as_wide_as_noise

NEAR, FAR = 83.012, 83.5


def corners(offset):
    """Truncates coordinates that have lost as many digits as `offset` takes away."""
    return Lambda(lambda x: ((x + offset) - offset).long())


def answers(model, reruns):
    values = np.random.default_rng(0).uniform(80, 90, 200).astype(np.float32)
    values[:2] = NEAR, FAR
    with prepared(model, Input((200,))) as ready:
        results = [outputs[0] for outputs in reruns(ready, (values,))]
    return {int(result[0]) for result in results}, {int(result[1]) for result in results}


def test_the_usual_widths_do_not_reach_a_hundredth_of_a_pixel():
    assert answers(corners(100_000.0), with_other_tie_breaks) == ({83}, {83})


def test_a_noisy_model_ties_further_out():
    assert answers(corners(100_000.0), with_ties_as_wide_as_noise) == ({82, 83}, {83})


def test_a_precise_model_gets_no_wider_ties():
    assert answers(corners(1.0), with_ties_as_wide_as_noise) == (set(), set())


def test_noise_at_one_decision_does_not_widen_another():
    noisy, precise = corners(100_000.0), corners(1.0)
    model = Lambda(lambda x: torch.stack([precise(x)[0], noisy(x)[0]]))
    assert answers(model, with_ties_as_wide_as_noise) == ({83}, {82, 83})
