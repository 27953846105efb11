"""Tells whether rounding alone explains how an answer differs from the framework's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxport._runner import data, pipeline
from onnxport.answers.distance import Answer, Difference, differences
from onnxport.spec import Array

MARGIN = 4
"""Rounding explains a difference of up to so many times what it is seen to change by itself."""
_TIE_SHIFT = 1e-6
_LARGE_OUTPUT = 2**22


@dataclass(frozen=True)
class Ties:
    """Tells whether rounding alone explains how an answer differs from the framework's."""

    steps: pipeline.Pipeline
    state: data.Data
    """As the network left it."""
    noise: float
    """How far the file's outputs were seen to be from the model's."""

    def unexplained(self, own: Answer, reference: Answer) -> list[Difference]:
        """Return the differences that are larger than what rounding does to the answer."""
        if "mask" in own and own["mask"].shape == np.shape(reference.get("mask", ())):
            is_tied = self._between_neighbours(own["mask"])
            reference = {**reference, "mask": np.where(is_tied, own["mask"], reference["mask"])}
        found = differences(own, reference)
        moved = (
            [d for other in self._with_noise() for d in differences(other, own)] if found else []
        )
        return [
            difference
            for difference in found
            if all(difference.share > MARGIN * d.share for d in moved if d.key == difference.key)
        ]

    def _between_neighbours(self, mask: Array) -> Array:
        """Mark the elements of a mask that lie exactly between two cells which differ.

        They may be half of all those on an outline, so they are excused one by one. By their number
        alone they would also excuse a mask that is shifted.
        """
        is_tied = np.zeros(mask.shape, bool)
        if any(step.to_dict().get("filter") == "nearest" for step in self.steps.steps):
            rank = self.state.values.ndim - 2
            for shift in itertools.product((-_TIE_SHIFT, _TIE_SHIFT), repeat=rank):
                is_tied |= self.steps.finish(replace(self.state, tie_shift=shift))["mask"] != mask
        return is_tied

    def _with_noise(self) -> Iterator[Answer]:
        """Yield the answers that result if the network's output moves by its rounding noise."""
        output, rng = self.state.values, np.random.default_rng(0)
        if output.dtype.kind != "f":
            return
        reach = 2 * self.noise + 4 * np.spacing(np.abs(output))
        for _ in range(2 if output.size > _LARGE_OUTPUT else 8):
            moves = reach * (2 * rng.random(output.shape, np.float32) - 1)
            for values in (output + moves, output - moves):
                yield self.steps.finish(replace(self.state, values=values))
