"""Turns the entries of torch's operator table into small models with described inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations as table
from torch.utils import _pytree as pytree

from onnxport import Axis, Input

_MAX_SAMPLES_READ = 300
_MAX_ELEMENTS = 20_000
_MAX_AXES = 2
_ONLY_INPUT = {"bucketize": 0, "searchsorted": 1}
"""The position of the values. The boundaries stay constants, since they have to be sorted."""

# The table fixes the seed around random operators, which would pass them off as deterministic.
table.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)

OPERATORS = {operator.full_name: operator for operator in table.op_db}


@dataclass(frozen=True)
class Slot:
    """One tensor of a sample, which becomes an input of the model."""

    position: int
    """Among the flattened arguments of the call."""
    example: Tensor
    range: tuple[float, float] | None
    is_index: bool


class Case(nn.Module):
    """One call of an operator. Arguments that are not in `slots` stay constants."""

    def __init__(self, name: str, sample: Any, dtype: torch.dtype, is_dynamic: bool) -> None:
        super().__init__()
        self.name = name
        self.leaves, self.structure = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), lambda item: type(item) is torch.Size
        )
        self.slots = list(self._slots(dtype))
        self.axes: list[int] = []
        """The sizes that vary. All axes that have the same size in the sample vary together."""
        self._keep_structured_integers_constant()
        if is_dynamic:
            self._find_axes()

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.leaves)
        for slot, tensor in zip(self.slots, tensors, strict=True):
            leaves[slot.position] = tensor
        return pytree.tree_unflatten(leaves, self.structure)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self.arguments(tensors)
        returned = OPERATORS[self.name].op(*args, **kwargs)
        return [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]

    def examples(self, sizes: dict[int, int] | None = None) -> list[Tensor]:
        """The sample's own values, repeated or cut where `sizes` replaces a size by another."""
        return [_resized(slot.example, sizes or {}) for slot in self.slots]

    def inputs(self) -> tuple[Input, ...]:
        axes = {size: Axis(f"size{size}", size, max=largest_size(size)) for size in self.axes}
        return tuple(
            Input(
                [axes.get(size, size) for size in slot.example.shape],
                str(slot.example.dtype).removeprefix("torch."),
                range=slot.range,
            )
            for slot in self.slots
        )

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        try:
            return bool(self(*(tensor.clone() for tensor in tensors)))
        except Exception:
            return False

    def __str__(self) -> str:
        def short(tensor: Tensor) -> str:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        args, kwargs = pytree.tree_map_only(Tensor, short, self.arguments(self.examples()))
        words = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"({', '.join(words)})"

    def _slots(self, dtype: torch.dtype) -> Iterator[Slot]:
        tensors = {i: leaf for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)}
        has_floats = any(tensor.is_floating_point() for tensor in tensors.values())
        for position, tensor in tensors.items():
            if position != _ONLY_INPUT.get(self.name, position):
                continue
            tensor = tensor.detach().contiguous()
            if tensor.is_floating_point():
                yield Slot(position, tensor.to(dtype), _domain(self.name, dtype), False)
            elif has_floats and tensor.dtype != torch.bool:
                yield Slot(position, tensor, (int(tensor.min()), int(tensor.max())), True)
            else:
                yield Slot(position, tensor, None, False)

    def _keep_structured_integers_constant(self) -> None:
        """Offsets and lengths must fit together, so they cannot be drawn like indices."""
        for slot in [slot for slot in self.slots if slot.is_index]:
            assert slot.range is not None
            trials = (
                [
                    torch.full_like(slot.example, end) if other is slot else other.example
                    for other in self.slots
                ]
                for end in slot.range
            )
            if not all(map(self.accepts, trials)):
                self.slots = [other for other in self.slots if other is not slot]

    def _find_axes(self) -> None:
        sizes = dict.fromkeys(size for slot in self.slots for size in slot.example.shape)
        free = [n for n in sizes if n > 1 and self.accepts(self.examples({n: n + 3}))]
        self.axes = free[-_MAX_AXES:]


def largest_size(size: int) -> int:
    """An axis without an end is probed at sizes that take seconds for each call."""
    return max(2 * size + 3, 37)


def cases(name: str, count: int) -> Iterator[Case]:
    """`count` calls on floats and half as many on integers. Every other one has dynamic axes."""
    operator = OPERATORS[name]
    supported = operator.supported_dtypes("cpu")
    native = next((t for t in (torch.float32, torch.int64) if t in supported), None)
    if native is None:
        return
    torch.manual_seed(0)
    samples = itertools.islice(operator.sample_inputs("cpu", native), _MAX_SAMPLES_READ)
    usable = list(filter(_is_usable, samples))
    order = [usable[index] for index in torch.randperm(len(usable)).tolist()]
    for dtype, wanted in ((torch.float32, count), (torch.int64, (count + 1) // 2)):
        if dtype in supported:
            made = (Case(name, sample, dtype, i % 2 == 0) for i, sample in enumerate(order))
            yield from itertools.islice((c for c in made if c.accepts(c.examples())), wanted)


def _is_usable(sample: Any) -> bool:
    """A model's inputs are dense and real, are not empty, and are not all single numbers."""
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return any(tensor.numel() > 1 for tensor in tensors) and all(
        tensor.layout == torch.strided
        and not tensor.is_complex()
        and 0 < tensor.numel() <= _MAX_ELEMENTS
        for tensor in tensors
    )


def _domain(name: str, dtype: torch.dtype) -> tuple[float, float] | None:
    """The range that the table gives for a function such as `log` or `acos`."""
    low, high = getattr(OPERATORS[name], "domain", (None, None))
    if low is None and high is None:
        return None
    kind = float if dtype.is_floating_point else int
    return kind(-1000 if low is None else low), kind(1000 if high is None else high)


def _resized(tensor: Tensor, sizes: dict[int, int]) -> Tensor:
    for dim, size in enumerate(tensor.shape):
        tensor = tensor.index_select(dim, torch.arange(sizes.get(size, size)) % size)
    return tensor.clone()
