"""Works out from the sightings of a state which inputs it needs, and which forms it takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxport._support.arrays import numpy_dtype
from onnxport.building.model.arguments import label_of
from onnxport.building.model.program import to_array
from onnxport.building.model.state import Form, SizeOf, StateSlot, mapped
from onnxport.probing.state.watching import Seen, Sighting, outline_of
from onnxport.spec import Array, Axis, Input

Path = tuple[Any, ...]
Series = list[tuple[int, Seen]]
"""What one leaf held, each time with the number of the sighting."""


@dataclass(frozen=True)
class StateInput:
    name: str
    path: Path
    slot: StateSlot
    spec: Input
    """With the range of the values that were seen, from which the probes draw."""


class Forms:
    def __init__(
        self,
        names: Sequence[str],
        fresh: Sighting,
        sightings: Sequence[Sighting],
        held: Sequence[Axis],
        taken_axes: Collection[str],
    ) -> None:
        """`names` are those of the places, and `fresh` is what they hold before the first call."""
        self._names, self._sightings, self._fresh = names, sightings, fresh.leaves
        self._held, self._taken_axes = {axis.name: axis for axis in held}, set(taken_axes)
        self._own_axes: dict[Hashable, Axis] = {}
        self.inputs: list[StateInput] = []
        series: dict[tuple[Path, Hashable], Series] = defaultdict(list)
        for number, sighting in enumerate(sightings):
            for path, leaf in sighting.leaves.items():
                if isinstance(leaf, Seen):
                    series[path, outline_of(leaf)].append((number, leaf))
        self._templates = {key: self._template(key[0], seen) for key, seen in series.items()}
        distinct = {sighting.outline: sighting for sighting in sightings}.values()
        forms = [self._form(fresh, is_fresh=True), *map(self._form, distinct)]
        self.all: list[Form] = list({tuple(map(outline_of, f)): f for f in forms}.values())
        """The first is that of the first call, and the second that which the first call leaves."""

    def initial(self, state: StateInput, is_emptied: bool) -> tuple[list[int | str], Array]:
        """Return the shape of an input on the first call, and its values with 1 for a held axis.

        They are what the fresh model holds there, or else zeros. Those are as few as the axes
        allow, and with `is_emptied` there are none along an axis of the state's own.
        """
        leaf = self._fresh.get(state.path)
        is_own = isinstance(leaf, Seen) and self._fits(leaf, state.slot)
        shape: list[int | str] = []
        for position, dim in enumerate(state.spec.shape):
            if isinstance(dim, Axis) and dim.name not in self._held:
                shape.append(leaf.shape[position] if is_own else 0 if is_emptied else dim.min)  # type: ignore[union-attr]
            else:
                shape.append(dim.name if isinstance(dim, Axis) else dim)
        sizes = [1 if isinstance(dim, str) else dim for dim in shape]
        values = np.zeros(sizes, numpy_dtype(state.spec.dtype))
        if isinstance(leaf, Seen):
            given = np.asarray(leaf.value) if leaf.number else to_array(leaf.value)
            if given.ndim <= values.ndim and all(map(_broadcasts, given.shape[::-1], sizes[::-1])):
                values[...] = given
        return shape, values

    def _template(self, path: Path, series: Series) -> Any:
        """Return what stands for a leaf in a form: a slot, a size, or a number that is set once."""
        first, fresh = series[0][1], self._fresh.get(path)
        if first.number:
            values = [seen.value for _, seen in series]
            if first.number is int and (axis := self._held_axis(series, values)):
                return SizeOf(axis.name)
            is_unset = not (isinstance(fresh, Seen) and (fresh.shape or fresh.value))
            if is_unset and len(set(values)) == 1 and values[0]:
                return values[0]
        dims = [self._dim(series, position, fresh) for position in range(len(first.shape))]
        shape = tuple(dim.name if isinstance(dim, Axis) else dim for dim in dims)
        slot = StateSlot(len(self.inputs), first.dtype, shape, first.number)
        is_start = isinstance(fresh, Seen) and self._fits(fresh, slot)
        seen = [*(seen for _, seen in series), *([fresh] if is_start else [])]
        # Servers that carry state take no tensor without an axis.
        spec = Input(dims or [1], str(first.dtype).removeprefix("torch."), range=_range(seen))  # type: ignore[arg-type]
        keys = (label_of(key, position).lstrip("_") for position, key in enumerate(path[1:]))
        self.inputs.append(StateInput(".".join([self._names[path[0]], *keys]), path, slot, spec))
        return slot

    def _dim(self, series: Series, position: int, fresh: Any) -> int | Axis:
        sizes = [seen.shape[position] for _, seen in series]
        if len(set(sizes)) == 1:
            return sizes[0]
        if axis := self._held_axis(series, sizes):
            return axis
        is_alike = isinstance(fresh, Seen) and outline_of(fresh) == outline_of(series[0][1])
        start = fresh.shape[position] if is_alike else None
        # Those that always have one size, as keys and values do, share an axis.
        key = start, *zip((number for number, _ in series), sizes, strict=True)
        if key not in self._own_axes:
            name = unique("state_length", self._taken_axes)
            self._taken_axes.add(name)
            typical = next((size for size in sizes if size > 1), 2)
            self._own_axes[key] = Axis(name, typical, min=0 if 0 in (start, *sizes) else 1)
        return self._own_axes[key]

    def _held_axis(self, series: Series, sizes: Sequence[int]) -> Axis | None:
        """Return the held axis that had these sizes."""
        for name, axis in self._held.items() if len(set(sizes)) > 1 else ():
            if list(sizes) == [self._sightings[number].sizes[name] for number, _ in series]:
                return axis
        return None

    def _fits(self, fresh: Seen, slot: StateSlot) -> bool:
        """Tell whether what the model starts with can be given through a slot, at any size."""
        if outline_of(fresh) != (slot.dtype, len(slot.shape), slot.number):
            return False
        dims = zip(slot.shape, fresh.shape, strict=True)
        return all(dim not in self._held if isinstance(dim, str) else dim == n for dim, n in dims)

    def _form(self, sighting: Sighting, is_fresh: bool = False) -> Form:
        def template(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Seen):
                return leaf
            known = self._templates.get((path, outline_of(leaf)))
            is_slot = isinstance(known, StateSlot) and self._fits(leaf, known)
            return known if is_slot or not is_fresh else leaf.value

        return [mapped(template, value, (index,)) for index, value in enumerate(sighting.values)]


def unique(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return next(other for other in (name, *numbered) if other not in taken)


def _broadcasts(size: int, to: int) -> bool:
    return size in (1, to)


def _range(seen: Sequence[Seen]) -> tuple[float, float] | None:
    """Return the values to probe with. They keep the sign, since a variance has no other."""
    low, high = min(s.low for s in seen), max(s.high for s in seen)
    if seen[0].dtype == torch.bool:
        return None
    if low > high or low == high == 0:
        return 0, 1
    if not seen[0].dtype.is_floating_point:
        return low, high  # An index past these may lie outside its table.
    return (low, high) if low < high else (min(low / 2, low * 2), max(low / 2, low * 2))
