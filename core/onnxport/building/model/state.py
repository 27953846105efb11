"""Makes a model stateless: its state comes from inputs before a call, and goes to outputs after it.

A form says what the places of the state hold: containers and constants, with a slot for each tensor
and number. Most models have one form. One whose attribute starts as None, or whose queue fills up,
has several, and then one more input, the phase, says which applies.

Nothing is assumed about what a call leaves behind. If that fits no form, the call fails.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from onnxport._torch import tracer
from onnxport._torch.dispatch import address, unobserved, version_of
from onnxport.building.model.arguments import Items, Nest, attributes_of, items_of, rebuilt
from onnxport.building.model.places import Place
from onnxport.building.model.snapshot import Snapshot, is_helper
from onnxport.spec import Sizes

NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
Form = Sequence[Any]
"""For each place a `StateSlot`, a `SizeOf`, a `Nest` or a constant."""
_DEPTH = 8


@dataclass(frozen=True)
class StateSlot:
    """A tensor or a number of the state, which is one input and one output of the file."""

    index: int
    dtype: torch.dtype
    shape: Sequence[int | str]
    number: type | None = None
    """The type, if the model holds a number of Python's."""


@dataclass(frozen=True)
class SizeOf:
    """A number that is always the size of an input's axis, such as the last batch size."""

    axis: str


@dataclass(frozen=True)
class Stray:
    """What a call left behind that fits no form."""

    values: Sequence[Any]
    sizes: Sizes


class UnknownForm(Exception):
    def __init__(self) -> None:
        super().__init__("the model's state takes a form that it did not take before")


@dataclass(frozen=True, eq=False)
class State:
    keys: Sequence[tuple[str, int]]
    """The name of each place, and its position among the places of that name."""
    places: Sequence[Place]
    forms: Sequence[Form]
    slots: Sequence[StateSlot]
    held_axes: dict[str, tuple[int, int]]
    """The axes that keep their size from call to call, each with an input and a position there."""
    weights: Collection[int] = ()
    """The addresses of the tensors that the model holds at first."""
    strays: list[Stray] = field(default_factory=list)
    shared: set[int] = field(default_factory=set)
    """The slots in which some call left a tensor that is also held elsewhere."""
    overwritten: set[int] = field(default_factory=set)
    """Those that some call wrote into. A file could not pass that on to the other holder."""

    @property
    def count(self) -> int:
        """The number of its inputs, which is also that of its outputs."""
        return len(self.slots) + (len(self.forms) > 1)

    def within(self, snapshot: Snapshot) -> State:
        """Return the same state in a copy of the model."""
        return replace(self, places=[snapshot.places(name)[at] for name, at in self.keys])

    @contextmanager
    def bound(self, tensors: Sequence[Tensor]) -> Iterator[Callable[[], list[Tensor]]]:
        """Fill the places from the file's inputs. Yield a function that reads the next state."""
        given = list(tensors[len(tensors) - self.count :])
        for slot in self.slots:
            for position, dim in enumerate(slot.shape):
                if dim in self.held_axes:
                    # The first call's state has 1 there, so that it serves for any batch.
                    size = self._size(dim, tensors)
                    given[slot.index] = _broadcast(given[slot.index], position, size)
        copies: dict[int, Tensor] = {}
        with ExitStack() as undo:
            for place, template in zip(self.places, self._form_of(given), strict=True):
                undo.callback(place.fill(self._filled(template, given, tensors, copies)))
            yield lambda: self._read(given, tensors, copies)

    def _size(self, axis: Any, tensors: Sequence[Tensor]) -> int:
        index, position = self.held_axes[axis]
        return tensors[index].shape[position]

    def _form_of(self, given: Sequence[Tensor]) -> Form:
        for phase, form in enumerate(self.forms[:-1]):
            if given[-1] == phase:
                return form
        return self.forms[-1]

    def _filled(
        self,
        template: Any,
        given: Sequence[Tensor],
        tensors: Sequence[Tensor],
        copies: dict[int, Tensor],
    ) -> Any:
        if isinstance(template, StateSlot):
            tensor = given[template.index]
            if template.number:
                return tensor.item()
            copies[template.index] = (tensor if template.shape else tensor.reshape(())).clone()
            return copies[template.index]
        if isinstance(template, SizeOf):
            return self._size(template.axis, tensors)
        if isinstance(template, Nest):
            items = [self._filled(item, given, tensors, copies) for item in template.items]
            return rebuilt(template.original, template.keys, items)
        return template.clone() if isinstance(template, Tensor) else template

    def _read(
        self, given: Sequence[Tensor], tensors: Sequence[Tensor], copies: dict[int, Tensor]
    ) -> list[Tensor]:
        values = [place.value for place in self.places]
        sizes = {name: _shape(tensors[i])[at] for name, (i, at) in self.held_axes.items()}
        for phase, form in reversed(list(enumerate(self.forms))):
            found: dict[int, Any] = {}
            if all(_fits(*pair, sizes, found) for pair in zip(form, values, strict=True)):
                if not torch.compiler.is_compiling():
                    self._note_aliases(copies, found)
                # What this form has no slot for passes through.
                new = [_like(found.get(i, given[i]), given[i]) for i in range(len(self.slots))]
                return [*new, torch.full_like(given[-1], phase)] if len(self.forms) > 1 else new
        if not (tracer.current().sizes_are_tensors or torch.compiler.is_compiling()):
            self.strays.append(Stray(list(map(nested, values)), sizes))
        raise UnknownForm

    def _note_aliases(self, copies: dict[int, Tensor], found: dict[int, Any]) -> None:
        with tracer.untraced(), unobserved():
            self.overwritten.update(index for index, t in copies.items() if version_of(t))
            held = {i: t for i, t in found.items() if isinstance(t, Tensor) and t.numel()}
            self.shared.update(i for i, tensor in held.items() if address(tensor) in self.weights)
            for (one, left), (other, right) in combinations(held.items(), 2):
                if address(left) == address(right) and _overlap(left, right):
                    self.shared.update((one, other))


def _overlap(left: Tensor, right: Tensor) -> bool:
    """Return whether two views of one storage have an element in common."""
    if left.element_size() != right.element_size():
        return True
    count = left.untyped_storage().nbytes() // left.element_size()
    elements = torch.zeros(count, dtype=torch.bool)
    part_of(elements, left).fill_(True)
    return bool(part_of(elements, right).any())


def part_of(elements: Tensor, view: Tensor) -> Tensor:
    """Return the entries for a view, from a tensor with one for each element of its storage."""
    return elements.as_strided(view.shape, view.stride(), view.storage_offset())


def _parts_of(value: Any) -> Items | None:
    """Return the keys and items of a container or a helper object, or None for anything else."""
    if isinstance(value, Tensor | int | float):
        return None
    if isinstance(value, deque):
        return list(enumerate(value))
    items = items_of(value)
    return attributes_of(value) or None if items is None and is_helper(value) else items


def nested(value: Any, depth: int = _DEPTH) -> Any:
    """Return a container or a helper object as a `Nest`, which later calls leave as it is."""
    if not depth or (parts := _parts_of(value)) is None:
        return value
    return Nest(copy(value), [key for key, _ in parts], [nested(v, depth - 1) for _, v in parts])


def mapped(change: Callable[[Any, Any], Any], value: Any, path: tuple[Any, ...] = ()) -> Any:
    """Return a `Nest` with `change(path, leaf)` in place of each leaf."""
    if not isinstance(value, Nest):
        return change(path, value)
    parts = zip(value.keys, value.items, strict=True)
    return replace(value, items=[mapped(change, item, (*path, key)) for key, item in parts])


def _fits(template: Any, value: Any, sizes: Sizes, found: dict[int, Any]) -> bool:
    """Return whether a value has the form of a template, and put what its slots hold in `found`."""
    if isinstance(template, Nest):
        parts = _parts_of(value) if type(value) is type(template.original) else None
        if parts is None or [key for key, _ in parts] != list(template.keys):
            return False
        pairs = zip(template.items, parts, strict=True)
        return all(_fits(inner, item, sizes, found) for inner, (_, item) in pairs)
    if isinstance(template, StateSlot):
        found[template.index] = value
        return _is_number(value, template.number) or _is_tensor_for(template, value, sizes)
    if isinstance(template, SizeOf):
        return _is_number(value, int) and _may_equal(value, sizes[template.axis])
    if isinstance(template, Tensor):
        is_alike = isinstance(value, Tensor) and _shape(value) == _shape(template)
        return is_alike and 0 in _shape(value)
    is_plain = type(value) is type(template) and isinstance(value, int | float | str)
    return value is template or (is_plain and value == template)


def _is_number(value: Any, kind: type | None) -> bool:
    """An exporter has stand-ins for numbers, and to a tracer a size is a tensor."""
    if kind and isinstance(value, Tensor):
        return tracer.current().sizes_are_tensors and not _shape(value)
    symbolic = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}
    return kind is not None and (value.__class__ is kind or type(value) is symbolic[kind])


def _is_tensor_for(slot: StateSlot, value: Any, sizes: Sizes) -> bool:
    if slot.number or not isinstance(value, Tensor):
        return False
    # The model also runs in float64, to show its own rounding.
    is_widened = slot.dtype.is_floating_point and value.dtype == torch.float64
    if len(shape := _shape(value)) != len(slot.shape) or not (
        is_widened or value.dtype == slot.dtype
    ):
        return False
    wanted = (sizes.get(dim) if isinstance(dim, str) else dim for dim in slot.shape)
    return all(map(_may_equal, shape, wanted))


def _may_equal(size: Any, other: Any) -> bool:
    """Compare plain numbers only. With a stand-in, that would be a condition of the model."""
    return type(size) is not int or type(other) is not int or size == other


def _shape(tensor: Tensor) -> tuple[int, ...]:
    if torch.compiler.is_compiling():
        return tuple(tensor.shape)
    with tracer.untraced(), unobserved():
        return tuple(tensor.shape)


def _broadcast(tensor: Tensor, position: int, size: int) -> Tensor:
    """Repeat an axis of length 1 to a size. Any length but these two is an error."""
    if not torch.compiler.is_compiling():
        return tensor * tensor.new_ones([size if n == position else 1 for n in range(tensor.dim())])
    # From that, torch.export would conclude that both are equal, and take one for the other.
    length, rows = torch.full((), tensor.shape[position]), torch.arange(size)
    rows = torch.where(length == 1, 0, torch.where(length == size, rows, length))
    return tensor.index_select(position, rows)


def _like(value: Any, given: Tensor) -> Tensor:
    """Return a tensor as it is. A number, or a tensor without axes, gets one of length 1."""
    if type(value) in (torch.SymBool, torch.SymInt, torch.SymFloat):
        return torch.full_like(given, value)
    if not isinstance(value, Tensor):
        return torch.as_tensor(value, dtype=given.dtype, device=given.device).reshape(1)
    return value if _shape(value) else value.to(given.dtype).reshape(1)
