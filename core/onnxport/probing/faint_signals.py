"""Finds inputs large enough to move the outputs of a model in which the signal fades.

In a deep network that is barely trained, each layer can shrink the signal until it is lost in the
last digit of a bias. No comparison could fail on usual inputs, but one can on larger ones. That
holds only for outputs that grow in proportion: a saturated model still needs real samples.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxport._support import context
from onnxport._support.dtypes import is_float, numpy_dtype
from onnxport.building.inputs.draw import takes_gain
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import measure_scale

_STEP = 100
_LIMITS = [float(_STEP**power) for power in range(1, 9)]
_CLEAR_SIGNAL = 1e-3
"""The least variation that is looked for, as a share of the output's size."""
_SLACK = 4
"""By this factor the growth of the variation may differ from that of the inputs."""


def with_larger_inputs(model: PreparedModel) -> PreparedModel | None:
    """The model with a wide range for each float input that declares none, if that helps."""
    before = None
    for limit in _LIMITS:
        wider = _widened(model, limit)
        if wider is None or (measured := _variation_and_size(wider)) is None:
            return None
        variation, size = measured
        if variation > _CLEAR_SIGNAL * size:
            if not before or not _STEP / _SLACK < variation / before < _STEP * _SLACK:
                return None
            context.caveat(
                "On usual inputs the outputs move by less than their last digits, so the model was "
                f"probed with values up to {limit:g}. Check that it has trained weights."
            )
            return wider
        before = variation
    return None


def _widened(model: PreparedModel, limit: float) -> PreparedModel | None:
    """A range that was only read off an example is no declaration."""
    plan = model.plan
    specs = [
        replace(spec, range=(-limit, limit))
        if takes_gain(spec) or (plan.example and is_float(numpy_dtype(spec.dtype)) and spec.range)
        else spec
        for spec in plan.specs
    ]
    return None if specs == plan.specs else replace(model, plan=plan.with_specs(specs))


def _variation_and_size(model: PreparedModel) -> tuple[float, float] | None:
    """Of the first output. None if the model fails, or returns anything but finite floats."""
    results = []
    for index in range(2):
        model.snapshot.restore()
        try:
            results.append(model.run(model.draw(model.sizes, index))[0])
        except Exception:
            return None
    if not all(is_float(result.dtype) and np.isfinite(result).all() for result in results):
        return None
    scale = measure_scale(results)
    return 0.0 if scale.constant else scale.variation, scale.magnitude
