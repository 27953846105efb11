"""Remembers what the conditions of a running model compare: tensors, numbers and whole shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from onnxport._torch.dispatch import tensors_in, version_of
from onnxport.exporting.rewrites.calls import COMPARISONS
from onnxport.following.numbers import unwrapped


class Comparisons:
    def __init__(self) -> None:
        self._operands = WeakIdKeyDictionary()
        """For each tensor that comes from comparisons, their operands by id."""
        self._questions: dict[Hashable, Hashable] = {}
        """For the state of each comparison's result, what was compared and how."""
        self._kept: list[Tensor] = []
        """The tensors whose ids are in use as keys, so that no other tensor gets those ids."""

    def note_call(self, name: str, arguments: list[Any], result: Any) -> None:
        if not isinstance(result, Tensor) or result.is_floating_point():
            return
        known = [self._operands.get(tensor, {}) for tensor in tensors_in(arguments)]
        operands = {key: operand for own in known for key, operand in own.items()}
        if name in COMPARISONS:
            operands |= {id(operand): operand for operand in arguments[:2]}
            if result.dim() == 0:
                self._questions[self._state(result)] = name, *map(self._state, arguments[:2])
        if operands:
            self._operands[result] = operands

    def operands_of(self, arguments: Sequence[Any]) -> list[Any]:
        """Return what was compared to make the arguments, or else the arguments themselves."""
        found: list[Any] = []
        for argument in arguments:
            behind = self._operands.get(argument) if isinstance(argument, Tensor) else None
            found += behind.values() if behind else [argument]
        return found

    def question_of(self, condition: Tensor) -> Hashable:
        """Return a key that two conditions share if they compare the same tensors in one way."""
        state = self._state(condition)
        return self._questions.get(state, state)

    def _state(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return unwrapped(value) if isinstance(value, int | float) else object()
        self._kept.append(value)
        version = version_of(value)
        return object() if version is None else (id(value), version)


class WholeShape(tuple[Any, ...]):
    """A traced shape that is compared as a whole.

    Python compares two shapes size by size. That makes three paths of `a.shape[2:] != b.shape[2:]`,
    and 81 of a U-Net with four such lines. As one decision each, they make 16.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`torch.Size` cannot be subclassed, but this satisfies `isinstance`."""
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return WholeShape(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        return not self or bool(reduce(operator.and_, map(operator.eq, self, other)))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def numel(self) -> Any:
        return math.prod(self)


def as_whole_shape(result: Any) -> Any:
    """Wrap a traced shape, and return any other result of a torch call as it is."""
    is_traced_shape = type(result) is torch.Size and any(map(torch.is_tensor, result))
    return WholeShape(result) if is_traced_shape else result
