"""Makes probes of any size from the user's samples, for a model that selects, as detectors do.

In noise a trained detector finds nothing, so a comparison would only see two empty lists. And an
untrained one finds boxes that rounding alone reorders.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxport._support.dtypes import is_float
from onnxport.building.inputs.plan import Plan
from onnxport.spec import Array, Feed

_SHARE_OF_NOISE = 0.02
"""Enough to make each probe a new one, and to keep enlarged pixels from tying."""
_IMAGE_RANK = 3


def can_be_resized(plan: Plan) -> bool:
    """Whether the model takes one image. Other inputs would have to be kept consistent with it."""
    if len(plan.specs) != 1 or plan.described.sampler:
        return False
    spec = plan.specs[0]
    is_image = bool(plan.converted) or "float" in spec.dtype
    return is_image and len(spec.shape) >= _IMAGE_RANK


def resized_like(noise: Feed, samples: Sequence[Feed], number: int) -> Feed:
    """One of the samples, chosen by `number`, at the size of the noise and with a little of it."""
    sample, wanted = samples[number % len(samples)][0], noise[0]
    if not sample.size:
        return noise
    positions = [
        np.arange(after) * before // max(after, 1)
        for before, after in zip(sample.shape, wanted.shape, strict=True)
    ]
    mixed: Array = (1 - _SHARE_OF_NOISE) * sample[np.ix_(*positions)] + _SHARE_OF_NOISE * wanted
    return ((mixed if is_float(wanted.dtype) else mixed.round()).astype(wanted.dtype),)
