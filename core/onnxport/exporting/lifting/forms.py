"""Describes what a place holds in every turn or on both sides, as tensors that a graph carries."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from onnxport.building.model.places import ABSENT
from onnxport.building.model.snapshot import is_helper
from onnxport.exporting.lifting.marks import aside, marked
from onnxport.exporting.lifting.run import Stuck, as_tensor, current
from onnxport.exporting.lifting.spreads import Spread, has_spread, real_items
from onnxport.following.numbers import NUMBERS, Followed, unwrapped
from onnxport.graph.marks import Mark

Make = Callable[["Leaf", Tensor, bool], Tensor]
"""Takes a leaf, its value in this run and whether that is a sequence. Returns a traced tensor."""


class Unlike(Stuck):
    """The values of a place have no form in common."""


@dataclass(frozen=True)
class Same:
    """One object throughout, which the graph need not carry."""

    value: Any = field(compare=False)

    def flatten(self, value: Any) -> list[Tensor]:
        return []

    def build(self, like: Any, make: Make) -> Any:
        return self.value


@dataclass(frozen=True)
class Leaf:
    dtype: torch.dtype
    rank: int
    is_number: bool
    varies: bool
    example: Any = field(compare=False)

    def flatten(self, value: Any) -> list[Tensor]:
        if value is ABSENT:  # The model would fail if it read that.
            return [torch.zeros([1] * self.rank, dtype=self.dtype)]
        tensor = as_tensor(value, self.dtype)
        return [tensor.reshape([1] * self.rank) if tensor.dim() < self.rank else tensor]

    def build(self, like: Any, make: Make) -> Any:
        with aside():
            value = unwrapped(self.example if like is ABSENT else like)
            real = torch.as_tensor(value, dtype=self.dtype)
            real = real.expand_as(self.example) if real.dim() < self.rank else real
        tensor = make(self, real, False)
        return current().number(tensor) if self.is_number else tensor


@dataclass(frozen=True)
class Nest:
    """A container or an object, with a form for each of its parts."""

    parts: dict[Any, Form]
    example: Any = field(compare=False)

    def flatten(self, value: Any) -> list[Tensor]:
        return [tensor for key, form, part in self._of(value) for tensor in form.flatten(part)]

    def build(self, like: Any, make: Make) -> Any:
        parts = {key: form.build(part, make) for key, form, part in self._of(like)}
        if isinstance(self.example, list | tuple):
            return _sequence_like(self.example, list(parts.values()))
        whole = copy.copy(self.example)
        for key, part in parts.items():
            (whole if isinstance(whole, dict) else vars(whole))[key] = part
        return whole

    def _of(self, value: Any) -> list[tuple[Any, Form, Any]]:
        parts = dict.fromkeys(self.parts, ABSENT) if value is ABSENT else _parts_of(value)
        if parts is None or parts.keys() != self.parts.keys():
            raise Unlike("a container changes under two names")
        return [(key, form, parts[key]) for key, form in self.parts.items()]


@dataclass(frozen=True)
class Growing:
    """A list whose length varies. Each leaf of its items is a sequence."""

    item: Form
    example: Any = field(compare=False)
    """A list with one item."""

    def flatten(self, value: Any) -> list[Tensor]:
        items = [] if value is ABSENT else list(value)
        spreads = [n for n, item in enumerate(items) if type(item) is Spread]
        if spreads[1:] or (spreads and not items[spreads[0]].stored):
            items, spreads = current().gathered(items), [0]
        if spreads:
            form, sequences = items[spreads[0]].stored
            if [leaf.dtype for leaf in form.leaves] != [leaf.dtype for leaf in self.leaves]:
                raise Unlike("is a list whose items differ in their types")
            for item in reversed(items[: spreads[0]]):
                pairs = zip(sequences, self.item.flatten(item), strict=True)
                sequences = [
                    _sequence("SequenceInsert", b, [a, b, torch.tensor(0)]) for a, b in pairs
                ]
            items = items[spreads[0] + 1 :]
        else:
            sequences = [_sequence("SequenceEmpty", real, []) for real in self._reals()]
        for item in items:
            pairs = zip(sequences, self.item.flatten(item), strict=True)
            sequences = [_sequence("SequenceInsert", new, [old, new]) for old, new in pairs]
        return sequences

    def build(self, like: Any, make: Make) -> Any:
        items = [] if like is ABSENT else real_items(like)
        with aside():
            reals = [real[None] for real in self._reals()]
        sequences = [make(leaf, real, True) for leaf, real in zip(self.leaves, reals, strict=True)]
        count = marked(len(items), sequences[:1], Mark("SequenceLength"))
        # A side that is not taken may read a list that is still empty.
        known = items or list(self.example)

        def at(position: Any) -> Any:
            item, own = known[unwrapped(position) % len(known)], iter(sequences)
            if not current().is_traced:
                return item
            index = as_tensor(position, torch.int64)

            def read(leaf: Leaf, real: Tensor, _: bool) -> Tensor:
                sequence, aliases = next(own), current().aliases
                tensor = marked(real, [sequence, index], Mark("SequenceAt", varies=leaf.varies))
                return aliases.joined(tensor, [aliases.identity_of(sequence)])

            return self.item.build(item, read)

        spread = Spread(current().number(count), at, (self, sequences))
        return _sequence_like(self.example, [spread])

    def replaced(self, items: Any, position: Any, new: list[Any]) -> Any:
        """Return a list without the item at a position, and with any `new` one there."""
        index, real = as_tensor(position, torch.int64), real_items(items)
        sequences = [
            _sequence("SequenceErase", item, [sequence, index])
            for sequence, item in zip(self.flatten(items), self._reals(), strict=True)
        ]
        for item in new:
            pairs = zip(sequences, self.item.flatten(item), strict=True)
            sequences = [_sequence("SequenceInsert", b, [a, b, index]) for a, b in pairs]
        real[unwrapped(position) : unwrapped(position) + 1] = new
        made = iter(sequences)
        return self.build(real, lambda *_: next(made))

    @property
    def leaves(self) -> list[Leaf]:
        return _leaves_of(self.item)

    def _reals(self) -> list[Tensor]:
        with aside():
            return [torch.as_tensor(unwrapped(f.example), dtype=f.dtype) for f in self.leaves]


Form = Same | Leaf | Nest | Growing


def form_of(values: Sequence[Any], is_item: bool = False) -> Form:
    """Return the form that all these values have. Of an item, even a constant is carried."""
    present = [value for value in values if value is not ABSENT]
    if not present:
        return Same(ABSENT)
    first, is_everywhere = present[0], len(present) == len(values)
    is_same = all(_is_same(first, value) for value in present)
    if is_same and is_everywhere and not is_item:
        return Same(first)
    if all(isinstance(value, (Tensor, *NUMBERS)) for value in present):
        is_constant = is_same and not is_item and not isinstance(first, Tensor | Followed)
        return Same(first) if is_constant else _leaf(present, is_everywhere)
    parts = [own for value in present if (own := _parts_of(value)) is not None]
    if len(parts) == len(present) and len({_kind_of(value) for value in present}) == 1:
        if not any(map(has_spread, present)) and all(p.keys() == parts[0].keys() for p in parts):
            gap = [] if is_everywhere else [ABSENT]
            forms = {k: form_of([*(p[k] for p in parts), *gap], is_item) for k in parts[0]}
            return Nest(forms, first)
        if isinstance(first, list | tuple) and not is_item:
            return growing(*present)
    if is_same:
        return Same(first)
    kinds = list(dict.fromkeys(map(_described, present)))
    raise Unlike(
        f"is {kinds[0]} at one time, and {kinds[1] if kinds[1:] else 'another'} at another"
    )


def _leaf(values: list[Any], is_everywhere: bool) -> Leaf:
    with aside():
        tensors = [value for value in values if isinstance(value, Tensor)]
        kinds = {(tensor.dtype, tensor.dim()) for tensor in tensors}
        shapes = {tensor.shape for tensor in tensors}
    types = [_dtype_of(unwrapped(value)) for value in values if not isinstance(value, Tensor)]
    dtype, rank = next(iter(kinds)) if kinds else (reduce(torch.promote_types, types), 0)
    if (
        len(kinds) > 1
        or (types and rank and not current().broadcasts)
        or not all(torch.can_cast(t, dtype) for t in types)
    ):
        described = list(dict.fromkeys(map(_described, values)))
        raise Unlike(f"is {described[0]} at one time, and {described[1]} at another")
    varies = rank > 0 and (len(shapes) > 1 or bool(types) or not is_everywhere)
    return Leaf(dtype, rank, not tensors and dtype != torch.bool, varies, (tensors or values)[-1])


def growing(*lists: Any) -> Growing:
    items = [real for own in lists for item in own for real in _examples(item)]
    if not items or not _leaves_of(form := form_of(items, is_item=True)):
        raise Unlike("is a list whose length varies, and that holds no tensors or numbers")
    return Growing(form, _sequence_like(lists[0], items[-1:]))


def _examples(item: Any) -> list[Any]:
    if type(item) is not Spread:
        return [item]
    return [*item.items(), *(item.stored[0].example if item.stored else ())]


def _leaves_of(form: Form) -> list[Leaf]:
    if isinstance(form, Nest):
        return [leaf for part in form.parts.values() for leaf in _leaves_of(part)]
    return [form] if isinstance(form, Leaf) else []


def _sequence(operator: str, item: Tensor, sources: list[Tensor]) -> Tensor:
    with aside():
        value = item[None]
    sequence = marked(
        value,
        sources,
        Mark(operator, like=[1] if operator == "SequenceInsert" else [], is_sequence=True),
    )
    return current().aliases.joined(sequence, map(current().aliases.identity_of, sources))


def _sequence_like(example: Any, items: list[Any]) -> Any:
    kind = example.__class__
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple | dict):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    is_record = is_helper(value) and not isinstance(value, nn.Module | type)
    return dict(vars(value)) if is_record and hasattr(value, "__dict__") else None


def _kind_of(value: Any) -> type:
    return tuple if isinstance(value, torch.Size) else type(value)


def _is_same(one: Any, other: Any) -> bool:
    is_plain = type(one) is type(other) and isinstance(
        one, (str, torch.dtype, torch.device, *NUMBERS)
    )
    return one is other or (is_plain and not isinstance(one, Followed) and bool(one == other))


def _dtype_of(number: Any) -> torch.dtype:
    with aside():
        dtype = torch.as_tensor(number).dtype
    return torch.float64 if dtype.is_floating_point else dtype


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "None" if value is None else f"a {value.__class__.__name__}"
    with aside():
        return f"a {str(value.dtype).removeprefix('torch.')} tensor with {value.dim()} axes"
