"""Finds the batch axis of each input by running the model.

The shapes alone do not tell. An LSTM's state has the batch on axis 1, a shared mask has none, and
either may have the batch's size elsewhere by chance. So each way to place the batch is tried:

1. The model must take a larger size on all the chosen axes together.
2. The entries along them must not affect each other. That tells the batch from a sequence, which
   can grow too. The model runs on the middle entries alone, and must answer as it did for them.

Each input starts with the first axis that has the right size. Placements are tried in the order of
how many inputs depart from that. Several may pass, as the features of an elementwise model do. Then
the first that looks like a batch is taken, or else simply the first.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from onnxport.building.inputs.plan import BATCH, Plan, given_sizes, name_of, size_of
from onnxport.building.model.outputs import tensors_among
from onnxport.building.trial_runs import FirstRun, ModelRunner
from onnxport.spec import Axis, Feed

Places = Mapping[int, int]
"""The batch axis of each input that has one, by the input's index."""

_MAX_SIZES = 4
_MAX_PLACEMENTS_PER_SIZE = 48
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 2e-2
"""Both are fractions of an output's largest value."""


@dataclass(frozen=True)
class Found:
    """The outcome of the search for the batch axis."""

    places: Places = field(default_factory=dict)
    """Empty if no batch was found."""
    size: int = 1
    is_one_for_each: bool = False
    """The model returns separate outputs for each entry of the batch."""
    is_independent: bool = False
    """The entries were seen not to affect each other."""


def search(example: FirstRun, runner: ModelRunner) -> Found:
    """Find the batch axis of each input. `example` is a run at the sizes that were given."""
    plan, count = example.plan, len(tensors_among(example.leaves))
    # Some models mix the entries of a batch. Then the first axis is taken if it can grow at all.
    fallback = Found()
    unusual = None
    for size in _likely_sizes(plan):
        for places in itertools.islice(_placements(plan, size), _MAX_PLACEMENTS_PER_SIZE):
            trial = placed(plan, places, size)
            feed = runner.draw(trial, given_sizes(trial) | {BATCH: size + 2})
            if (leaves := runner.try_run(trial, feed)) is None:
                continue
            whole, is_leading = tensors_among(leaves), places[min(places)] == 0
            if len(whole) != count:
                if is_leading and not fallback.places:
                    fallback = Found(places, size, is_one_for_each=True)
                continue
            part = runner.try_run(trial, _middle_entries(trial, feed, BATCH))
            if part is not None and _are_independent(whole, tensors_among(part), size):
                found = Found(places, size, is_independent=True)
                if _looks_like_a_batch(plan, places, whole[0], tensors_among(part)[0]):
                    return found
                unusual = unusual or found
            elif is_leading and not fallback.places:
                fallback = Found(places, size)
    return unusual or fallback


def with_batches_recognized(plan: Plan, new_runner: Callable[[], ModelRunner]) -> Plan:
    """Return the plan with its `other_batches`, if no dynamic axis is anything but a batch.

    Their names do not tell: `n` may be a batch, and `batch_len` the length of a sequence. The model
    is run only if the answer can make `only_batch_varies` true.
    """
    names = [name for name in plan.axes if name != BATCH]
    if not names or not plan.only_first_axes_vary or plan.sums:
        return plan
    runner = new_runner()
    if all(_is_batch(plan, name, runner) for name in names):
        return replace(plan, other_batches=frozenset(names))
    return plan


def _is_batch(plan: Plan, name: str, runner: ModelRunner) -> bool:
    """Return whether every output has a part for each entry, which no other entry affects."""
    sizes = given_sizes(plan)
    size = min(sizes[name], 2)
    feed = runner.draw(plan, sizes | {name: size + 2})
    whole = runner.try_run(plan, feed)
    part = whole and runner.try_run(plan, _middle_entries(plan, feed, name))
    if not whole or not part or len(whole) != len(part):
        return False
    pairs = zip(tensors_among(whole), tensors_among(part), strict=False)
    return all(_are_independent([large], [small], size) for large, small in pairs)


def _middle_entries(plan: Plan, feed: Feed, name: str) -> Feed:
    """Return the inputs without their first and last entry along an axis."""
    return [
        np.asarray(array[tuple(slice(1, -1) if dim == name else slice(None) for dim in shape)])
        for array, shape in zip(feed, plan.declared_shapes(), strict=True)
    ]


def placed(plan: Plan, places: Places, size: int) -> Plan:
    """Return the plan with the batch at these places, instead of those that were guessed."""

    def change(index: int, position: int, dim: int | Axis) -> int | Axis:
        if index not in plan.guessed:
            return dim
        return Axis(BATCH, size) if places.get(index) == position else size_of(dim)

    return plan.map_dims(change)


def _looks_like_a_batch(
    plan: Plan, places: Places, large: torch.Tensor, small: torch.Tensor
) -> bool:
    """Return whether the axis leads the input with the most axes, or an input and the output."""
    widest = max(plan.guessed, key=lambda index: len(plan.specs[index].shape))
    leads_output = large.shape[:1] != small.shape[:1]
    return places.get(widest) == 0 or (places[min(places)] == 0 and leads_output)


def _likely_sizes(plan: Plan) -> list[int]:
    """Return the sizes that the batch may have in the example.

    At least one input has the batch on one of its first two axes.
    """
    specs = plan.specs
    declared = [
        size_of(dim)
        for index, spec in enumerate(specs)
        for dim in spec.shape
        if index not in plan.guessed and name_of(dim) == BATCH
    ]
    leading = [size_of(dim) for index in plan.guessed for dim in specs[index].shape[:2]]
    return [size for size in dict.fromkeys([*declared, *leading]) if size][:_MAX_SIZES]


def _placements(plan: Plan, size: int) -> Iterator[Places]:
    shapes, names = plan.shapes({}), list(plan.described.inputs)
    axes = {
        index: [position for position, length in enumerate(shapes[index]) if length == size]
        for index in plan.guessed
        if size in shapes[index]
    }
    # The tensors of one argument, such as the layers of a cache, mostly have one layout. Moving
    # them together keeps the number of placements small.
    alike: dict[tuple[object, ...], list[int]] = {}
    for index in axes:
        layout = names[index].partition(".")[0], len(shapes[index]), *axes[index]
        alike.setdefault(layout, []).append(index)
    seen: list[Places] = [{}]
    for groups in (list(alike.values()), [[index] for index in axes]):
        for places in _departures(groups, axes):
            if places not in seen:
                seen.append(places)
                yield places


def _departures(groups: list[list[int]], axes: Mapping[int, list[int]]) -> Iterator[Places]:
    for count in range(len(groups) + 1):
        placements = (
            _moved(axes, dict(zip(map(tuple, moving), targets, strict=True)))
            for moving in itertools.combinations(groups, count)
            for targets in itertools.product(*([*axes[group[0]][1:], None] for group in moving))
        )
        # An input of size 1 also fits without a batch, by broadcasting. So fuller ones come first.
        some = itertools.islice(placements, _MAX_PLACEMENTS_PER_SIZE)
        yield from sorted(some, key=len, reverse=True)


def _moved(axes: Mapping[int, list[int]], targets: Mapping[tuple[int, ...], int | None]) -> Places:
    places: dict[int, int | None] = {index: positions[0] for index, positions in axes.items()}
    places |= {index: target for group, target in targets.items() for index in group}
    return {index: position for index, position in places.items() if position is not None}


def _are_independent(
    whole: Sequence[torch.Tensor], part: Sequence[torch.Tensor], size: int
) -> bool:
    """Return whether the outputs for `size` entries are the middle of those for two more."""
    verdicts = [
        any(_is_close(middle, small) for middle in middles)
        for large, small in zip(whole, part, strict=False)
        if (middles := _middles(large, small.shape, size))
    ]
    return bool(verdicts) and all(verdicts)


def _middles(large: torch.Tensor, shape: Sequence[int], size: int) -> list[torch.Tensor]:
    """Return the parts of an output that may belong to the middle entries, if it grew at all."""
    if large.ndim != len(shape) or large.shape == shape:
        return []
    middles = [large]
    for axis, length in enumerate(shape):
        if large.shape[axis] == length:
            continue
        if large.shape[axis] * size != length * (size + 2):
            return []
        # The model may have merged the batch with another axis, in either order.
        rows = torch.arange(large.shape[axis])
        if len(rows) % (size + 2):
            return []
        picks = rows.view(size + 2, -1)[1:-1].flatten(), rows.view(-1, size + 2)[:, 1:-1].flatten()
        middles = [middle.index_select(axis, pick) for middle in middles for pick in picks]
    return middles


def _is_close(left: torch.Tensor, right: torch.Tensor) -> bool:
    tolerance = _HALF_TOLERANCE if left.dtype in (torch.float16, torch.bfloat16) else _TOLERANCE
    left, right = left.double(), right.double()
    largest = float(right.nan_to_num(0, 0, 0).abs().max()) if right.numel() else 0
    return torch.allclose(left, right, rtol=0, atol=tolerance * largest, equal_nan=True)
