"""Remembers the comparisons that the conditions of a running model are made of."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from onnxport._torch.dispatch import tensors_in, version_of
from onnxport.exporting.rewrites.calls import COMPARISONS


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
        """What was compared to make the arguments, or else the arguments themselves."""
        found: list[Any] = []
        for argument in arguments:
            behind = self._operands.get(argument) if isinstance(argument, Tensor) else None
            found += behind.values() if behind else [argument]
        return found

    def question_of(self, condition: Tensor) -> Hashable:
        """Equal for two conditions that compare the same tensors in the same way."""
        state = self._state(condition)
        return self._questions.get(state, state)

    def _state(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return value if type(value) in (int, float) else object()
        self._kept.append(value)
        version = version_of(value)
        return object() if version is None else (id(value), version)
