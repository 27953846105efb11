"""Follows one raw file through the steps, beside the framework's own inference on it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from onnxport._runner import data, network, pipeline
from onnxport.answers.distance import ROUNDING_MARGIN, Differs, Ties, differences
from onnxport.answers.tokens import GenerationCheck, prepared_by_the_framework
from onnxport.building.inputs.pixels import prepared
from onnxport.spec import Array, Input, Reference

_BEFORE_THE_NETWORK = 1e-4
"""The allowed error, as a share of the largest value. A pixel's step is 40 times that."""
_AFTER_THE_NETWORK = 1e-3


@dataclass
class FileComparison:
    """Runs the steps on one raw file, and compares each stage with the framework's."""

    steps: pipeline.Pipeline
    reference: Reference
    noise: float
    """How far the file's outputs were seen to be from the model's."""
    from_bytes: Input | None = None
    """The model's own input, if the file takes bytes in its place."""
    tied_share: float = 0.0
    """How much of the answer differs, if that is no more than rounding explains."""
    _agreed: int = field(default=-1, init=False)
    """The position of the last step after which the values were seen to agree."""
    _suspicion: tuple[int, int] | None = field(default=None, init=False)

    def run(self, path: Path, calls: network.Network, generation: GenerationCheck) -> None:
        """Run the steps. Raises `Differs` unless they give the framework's tensors and answer."""
        if self.steps.can_prepare:
            state = self.steps.prepare(path, self._watch)
            self._require_same_input(state.values)
        else:
            state = prepared_by_the_framework(self.reference)
        if self.steps.inference.kind == "generate" and "tokens" in self.reference.answer:
            self.tied_share = generation.run_alone(state, self.reference)
            if self.tied_share or self.steps.missing:
                return
        else:
            self.steps.infer(state, calls)
        self._watch(self.steps.call, state)
        ties = Ties(self.steps, replace(state), self.noise)
        answer = self.steps.finish(state, self._watch)
        # Where a step is missing, the steps end before the framework's answer.
        if self.steps.missing or not (found := differences(answer, self.reference.answer)):
            return
        for difference in ties.unexplained(answer, self.reference.answer):
            self._agreed, last = self._suspicion or (self._agreed, len(self.steps.steps) - 1)
            raise Differs(f"{self._blamed(last)}: {difference.text}")
        self.tied_share = min(difference.share for difference in found)

    def _watch(self, position: int, state: data.Data) -> None:
        """Compare the values after a step with the framework's, if it has such a stage."""
        step, following = self.steps.steps[position], self.steps.steps[position + 1 : position + 2]
        wanted = self.reference.stages.get(step.source)
        if wanted is None or any(other.source == step.source for other in following):
            return
        if position < self.steps.call:
            problem = _problem(state.values, wanted, _BEFORE_THE_NETWORK)
        else:
            problem = _problem(
                state.values, wanted, _AFTER_THE_NETWORK, ROUNDING_MARGIN * self.noise
            )
        if not problem:
            self._agreed = position
        elif any(map(_can_tie, self.steps.steps[self.steps.call : position + 1])):
            # Whether that is only a tie shows in the whole answer.
            self._suspicion = self._suspicion or (self._agreed, position)
        else:
            raise Differs(f"{self._blamed(position)}: {problem}")

    def _require_same_input(self, values: Array) -> None:
        own = prepared(np.rint(values), self.from_bytes) if self.from_bytes else values
        if problem := _problem(own, self.reference.inputs, _BEFORE_THE_NETWORK):
            for axis in np.flatnonzero(np.equal(own.shape, 3)):
                if _follows_reversed_channels(own, self.reference.inputs, int(axis)):
                    problem += ". The colour order is swapped"
            raise Differs(f"{self._blamed(self.steps.call - 1)}: {problem}")
        self._agreed = self.steps.call - 1

    def _blamed(self, last: int) -> str:
        first = min(self._agreed + 1, last)
        if first == last:
            return f"The first to differ is {self.steps.name_of(last)}"
        names = ", ".join(self.steps.name_of(position) for position in range(first, last + 1))
        return f"The first to differ is one of {names}"


def _problem(own: Array, wanted: Array, share: float, noise: float = 0.0) -> str | None:
    """Describe how the values differ by more than `share` of the largest, or return None.

    Axes of length 1 do not count, and neither does how the leading ones are grouped.
    """
    own, wanted = np.squeeze(own), np.squeeze(wanted)
    if own.size != wanted.size or own.shape[-2:] != wanted.shape[-2:]:
        return f"it gives the shape {list(own.shape)}, and the framework {list(wanted.shape)}"
    if own.dtype == wanted.dtype == np.int64:
        return None if (own.ravel() == wanted.ravel()).all() else "its token ids are others"
    left, right = own.astype(np.float32, copy=False).ravel(), wanted.astype(np.float32).ravel()
    is_finite = np.isfinite(right)
    largest = float(np.abs(right[is_finite]).max(initial=0))
    with np.errstate(invalid="ignore"):
        error = float(np.abs(left - right)[is_finite].max(initial=0))
    if error <= share * largest + noise:
        return None
    return f"its values are up to {error:.3g} from the framework's, which reach {largest:.3g}"


def _can_tie(step: pipeline.Step) -> bool:
    settings = step.to_dict()
    picks = step.kind in ("argmax", "threshold") or settings.get("classes")
    return bool(picks or settings.get("filter") == "nearest")


def _follows_reversed_channels(own: Array, wanted: Array, axis: int) -> bool:
    """Return whether the two agree once the channels of one are reversed.

    Each channel may be scaled in its own way, so they are compared in standard units.
    """
    if own.size != wanted.size:
        return False
    rows = [
        np.moveaxis(a.reshape(own.shape), axis, 0).reshape(3, -1)[:, : 2**20] for a in (own, wanted)
    ]
    left, right = ((r - r.mean(1, keepdims=True)) / (r.std(1, keepdims=True) + 1e-12) for r in rows)
    return bool(np.abs(left[::-1] - right).max() < 1e-2 < np.abs(left - right).max())
