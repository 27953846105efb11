"""Estimates the range of the values that a model was trained on, from its first norm.

Up to its first norm a network is usually linear. The mean that reaches the norm then follows the
centre of the input's range, and the spread follows its width. So three short runs are enough to
find the centre and the width that give the statistics which the norm has stored.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from onnxport._torch.layers import is_norm
from onnxport.building.prepared import PreparedModel
from onnxport.spec import Array, Feed


class _Reached(BaseException):
    """Ends a run at the first norm. It is no Exception, so that the model cannot catch it."""

    def __init__(self, norm: Any, values: torch.Tensor) -> None:
        self.stored_mean = norm.running_mean.double().cpu().numpy()
        self.stored_variance = norm.running_var.double().cpu().numpy()
        self.channels = values.transpose(0, 1).flatten(1).double().cpu().numpy()


def range_from_statistics(model: PreparedModel, index: int) -> tuple[float, float] | None:
    """For the input at `index`. None if the model has no statistics, or they do not tell."""
    example = model.example_inputs()
    noise = np.random.default_rng(0).uniform(-1, 1, example[index].shape)

    def reached(values: Array) -> _Reached | None:
        feed = [*example[:index], values.astype(example[index].dtype), *example[index + 1 :]]
        return _run_to_first_norm(model, feed)

    zeros, ones, spread = map(reached, (np.zeros_like(noise), np.ones_like(noise), noise))
    if not (zeros and ones and spread):
        return None
    offset = zeros.channels.mean(1)
    slope = ones.channels.mean(1) - offset
    with np.errstate(all="ignore"):
        centre = slope @ (zeros.stored_mean - offset) / (slope @ slope)
        radius = np.sqrt(np.median(zeros.stored_variance / spread.channels.var(1)))
    if not (np.isfinite(centre) and 0 < radius < np.inf):
        return None
    digits = 1 - int(np.floor(np.log10(radius)))
    return round(float(centre - radius), digits), round(float(centre + radius), digits)


def _run_to_first_norm(model: PreparedModel, feed: Feed) -> _Reached | None:
    def stop(norm: Any, args: Any) -> None:
        if args and norm.running_mean is not None:
            raise _Reached(norm, args[0])

    with ExitStack() as stack, suppress(Exception):
        stack.callback(model.snapshot.restore)
        for module in filter(is_norm, model.program.modules()):
            stack.enter_context(module.register_forward_pre_hook(stop))
        try:
            model.run(feed)
        except _Reached as reached:
            return reached
    return None
