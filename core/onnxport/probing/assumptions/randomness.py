"""Refuses a model whose answer depends on random numbers, however seldom it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from onnxport._torch.dispatch import OperatorMode
from onnxport.building.model.inference import random_state, seeded
from onnxport.building.model.location import Location, locate, model_frames, module_names
from onnxport.comparing.compare import Comparison
from onnxport.errors import VerificationError
from onnxport.following.hooks import Substitutes, substituting
from onnxport.following.instrumenting import Instrumented, collecting_calls
from onnxport.following.numbers import NUMBERS
from onnxport.probing.assumptions.state import state_error
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import Probe, Prober
from onnxport.probing.reruns import operator_name

_DRAWING = {"rand", "randn", "randint", "uniform", "normal", "bernoulli"}
_DRAWS = 20_000
"""The ends of a distribution are taken from this many numbers."""
_MOST_TENSORS_DRAWN = 2000
_MIN_REPEATS, _MAX_REPEATS = 4, 256


def require_repeatable(
    prober: Prober,
    comparison: Comparison,
    first: Probe,
    second: Probe,
    find_state: Callable[[], object],
) -> None:
    """Refuse a model that gives a probe another answer when it is called again.

    If it draws random numbers, it is also run with each draw at its lowest and at its highest. If
    not, `find_state` may raise an error that tells better which of its writes are read.
    """
    model = prober.model
    draws = _Draws(module_names(model.program.model))

    def repeats(probe: Probe) -> bool:
        try:
            return comparison.judge(probe.expected, model.run(probe.feed)).passed
        except Exception:
            return False

    def generators() -> bytes:
        return random_state() + model.snapshot.random_state()

    model.snapshot.restore()
    with seeded(model.seed + 1):
        before = generators()
        is_repeatable = repeats(second)
        # A generator that each call seeds anew ends in the same state, and is not random.
        if draws_numbers := (after_one_call := generators()) != before:
            with collecting_calls() as codes:
                is_repeatable &= repeats(first)
            draws_numbers = generators() != after_one_call
        changed = model.snapshot.changed()
        if draws_numbers:
            instrumented = Instrumented()
            instrumented.add(codes)
            for end in (min, max):
                with instrumented.active(), draws.always_at(end):
                    is_repeatable &= repeats(first)
            # The ends say nothing of a choice among things, or of a band in the middle.
            allowance = Allowance(Priority.LIKELY)
            for turn in range(_MAX_REPEATS):
                if is_repeatable and (turn < _MIN_REPEATS or allowance.pays(prober.cost)):
                    is_repeatable = repeats(first if turn % 2 else second)
        elif changed:
            is_repeatable &= repeats(first)
    model.snapshot.restore()
    if not is_repeatable and draws_numbers:
        raise VerificationError(
            "The model is random: the same input can give other outputs on each call."
            + (f"\n{draws.first}" if draws.first else ""),
            "Switch the randomness off for inference (functional dropout needs "
            "training=self.training), or pass the noise in as an input.",
        )
    if not is_repeatable:
        find_state()
        raise state_error(changed)


class _Draws(OperatorMode):
    """Replaces the random numbers of torch, NumPy and Python by one end of their distribution."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.first: Location | None = None
        self._names = names
        self._end: Callable[..., Any] = min

    @contextmanager
    def always_at(self, end: Callable[..., Any]) -> Iterator[None]:
        self._end = end
        with self, substituting(Substitutes(draw=partial(self._number, {}))):
            yield

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **kwargs)
        is_drawing = operator_name(func).removesuffix("_like") in _DRAWING
        if is_drawing or not torch.equal(before, torch.get_rng_state()):
            self._note_place()
        if is_drawing and result.numel() and not result.is_complex():
            pick, end = torch.minimum if self._end is min else torch.maximum, result.clone()
            for _ in range(min(_MOST_TENSORS_DRAWN, _DRAWS // result.numel())):
                end = pick(end, func(*args, **kwargs))
            result.copy_(end)
        return result

    def _number(self, known: dict[str, Any], method: Any, *args: Any, **kwargs: Any) -> Any:
        value = method(*args, **kwargs)
        self._note_place()
        if not isinstance(value, NUMBERS):
            return value
        if (key := repr((method.__name__, args, kwargs))) not in known:
            known[key] = self._end(method(*args, **kwargs) for _ in range(_DRAWS))
        return known[key]

    def _note_place(self) -> None:
        self.first = self.first or locate(model_frames(), self._names)
