"""Chooses the sizes at which a file is tried.

An exporter sees the model at one size. Whatever the model computed from that size in Python is a
constant in the graph, so a file can be right there and wrong elsewhere. Every size cannot be run,
so the sizes come from three sources:

1. Standard sizes, for every model. They catch a size that was frozen outright, and rounding that
   differs at odd sizes.
2. Both sides of each condition that the model's code puts on a size (see `assumptions`).
   They catch `if length > 512`, which no sampling would find.
3. A sweep over many small sizes, as far as a budget allows. It catches padding to a window, and
   other faults that come and go with the size.

The upper end of each range is left to `range_ends`, and rounding at every size to `size_analysis`.

The model itself may reject a size, as a U-Net rejects one that it cannot halve four times. That is
no fault of the file, so the nearest size that the model accepts is taken instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from onnxport._torch.fake import CannotFake
from onnxport.building.inputs.plan import nearest_allowed
from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.assumptions.analysis import Analyser
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import Prober, TooLarge
from onnxport.spec import Axis, Sizes

_SWEEP = (*range(1, 18), *(2**power + 1 for power in range(5, 14)), *range(18, 65))
"""In the order of their worth: the smallest, those just past a power of two, and then the gaps."""
_PROBES_PER_SUSPICION = 3
_TRIES_PER_SUSPICION = 24


def add_standard_sizes(prober: Prober, analyser: Analyser) -> None:
    base, axes = prober.base, prober.axes
    larger = {name: _vary_alone(prober, axis) for name, axis in axes.items()}
    if len(axes) > 1:
        prober.at(larger)
        prober.at({name: min(prober.sizes_tried(name)) for name in axes})
    for one, other in itertools.combinations(prober.non_batch_axes, 2):
        # A frozen reshape raises no error as long as the area stays the same. It only scrambles the
        # values.
        same_area = {one: base[one] * 2, other: base[other] // 2}
        swapped = {one: base[other], other: base[one]}
        for changed in (same_area, swapped):
            if all(nearest_allowed(axes[name], size) == size for name, size in changed.items()):
                prober.at(base | changed)


def _vary_alone(prober: Prober, axis: Axis) -> int:
    """Try an odd size, the lower bound, half and double. Return the next larger size that ran."""
    name, size, step = axis.name, prober.base[axis.name], axis.multiple
    next_odd_multiple = size + (2 if size // step % 2 else 1) * step
    targets = [next_odd_multiple, axis.min, size / 2, size * 2]
    found = [probe.sizes[name] for target in targets if (probe := prober.nearest(name, target))]
    allows_one_size = nearest_allowed(axis, 0) == nearest_allowed(axis, 2**62)
    if not found and not allows_one_size:
        if prober.lacks_memory_for(prober.base | {name: 4 * size}):
            raise MemoryError
        others = [other for other in prober.axes if other != name]
        raise VerificationError(
            f"The model takes no other size than {name}={size}, so that axis cannot be verified: "
            f"{prober.first_rejection(name) or 'no other size is allowed'}",
            suggestions=[Suggestion("Fix the axis with", {"static": True, "dynamic": others})],
        )
    return min((other for other in found if other > size), default=size)


def add_sizes_around_conditions(prober: Prober, analyser: Analyser) -> None:
    analyser.search_sizes()


def add_sweep(prober: Prober, analyser: Analyser) -> None:
    """Add as many further sizes as the budget allows: dozens for a tiny model, none for most."""
    with _on_one_thread():
        for name, axis in prober.axes.items():
            allowance = Allowance(Priority.SWEEP, share=1 / len(prober.axes))
            for count in _SWEEP:
                sizes = prober.base | {name: nearest_allowed(axis, count * axis.multiple)}
                if allowance.pays(prober.estimate(sizes)):
                    prober.at(sizes)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Use one thread, since between many small runs the others would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def add_suspects(
    prober: Prober, suspects: Sequence[Sizes], count: int = _PROBES_PER_SUSPICION
) -> Sizes | None:
    """Add `count` probes at the cheapest of the sizes at which a file may be wrong.

    Return None if the probes can decide the suspicion, or the model rejects those sizes. Otherwise
    return a suspect that the model may take, and that is too large to run.
    """
    by_cost = sorted(suspects, key=prober.estimate)
    cheapest, rest = by_cost[:_TRIES_PER_SUSPICION], by_cost[_TRIES_PER_SUSPICION:]
    # A model may reject all small sizes, so the others are tried from all over their range.
    picks = [*cheapest, *rest[:: -(-len(rest) // _TRIES_PER_SUSPICION) or 1]]
    found = 0
    for number, sizes in enumerate(picks):
        if found == count or (found and number >= len(cheapest)):
            break
        try:
            found += prober.require(sizes) is not None
        except TooLarge:
            if found:
                break
            if _may_take(prober, sizes):
                return sizes
    if not found and len(picks) < len(by_cost):
        prober.caveats.append(
            f"The file may round otherwise at {len(by_cost)} sizes, such as "
            f"{format_sizes(by_cost[0])}. The model rejects all {len(picks)} that were tried."
        )
    return None


def _may_take(prober: Prober, sizes: Sizes) -> bool:
    try:
        prober.shapes_at(sizes)
    except Exception as error:
        return isinstance(error, CannotFake)
    return True
