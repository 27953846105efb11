"""Adds probes where the conditions that `torch.export` assumed about sizes stop holding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from onnxport._torch.guards import Guard
from onnxport.building.inputs.plan import nearest_allowed, size_at
from onnxport.probing.assumptions.sizes import LARGEST_INPUT, UncheckedGuard, limit_to
from onnxport.probing.prober import Prober, TooLarge, find_boundary
from onnxport.spec import Sizes


def add_sizes_past_guards(prober: Prober, guards: Sequence[Guard] | None) -> None:
    """Probe both sides of each guard, which the ONNX file has lost."""
    for guard in guards or ():
        # Each axis alone, and then all of them at once for a guard such as `min(h, w) <= 128`.
        axes = _free_axes(prober, guard)
        for names in dict.fromkeys([*zip(axes), tuple(axes)]):
            name = names[0]
            for before, after in _flips(prober, guard, names):
                try:
                    if prober.require(after) is None and len(names) == 1:
                        prober.nearest(name, after[name])
                except TooLarge:
                    raise UncheckedGuard(
                        f"torch.export captured the model only up to {name}={before[name]}, and a "
                        "larger size is too large to try.",
                        suggestions=[limit_to(prober.axes[name], before[name])],
                    ) from None


def _free_axes(prober: Prober, guard: Guard) -> list[str]:
    """Return the axes that a guard depends on, with its terms in the place of each sum."""
    sums = prober.model.plan.sums
    terms = {term.name for name in guard.axes if name in sums for term in sums[name].terms}
    return sorted({*guard.axes, *terms} & prober.axes.keys())


def _flips(prober: Prober, guard: Guard, names: Sequence[str]) -> Iterator[tuple[Sizes, Sizes]]:
    """Yield the sizes just before and after each point at which the two sides change order."""
    sums = prober.model.plan.sums

    def sizes_at(size: int) -> Sizes:
        return prober.base | {name: nearest_allowed(prober.axes[name], size) for name in names}

    def side(size: int) -> int | None:
        sizes = sizes_at(size)
        return guard.side(sizes | {name: size_at(axis, sizes) for name, axis in sums.items()})

    def is_on(wanted: int | None, size: int) -> bool:
        return side(size) == wanted

    example = prober.base[names[0]]
    powers = [
        2**n for n in range(31) if prober.model.plan.elements(sizes_at(2**n)) <= LARGEST_INPUT
    ]
    upwards, downwards = [n for n in powers if n > example], [n for n in powers if n < example]
    for outwards in (upwards, downwards[::-1]):
        for near, far in itertools.pairwise([example, *outwards]):
            # Between two steps the order can change twice: from below to equal, and then to above.
            for _ in range(2):
                if None not in (side(near), side(far)) and side(near) != side(far):
                    last, near = find_boundary(near, far, partial(is_on, side(near)))
                    yield sizes_at(last), sizes_at(near)
