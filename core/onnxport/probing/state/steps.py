"""Lists what a call does to its inputs, so that two ways to start a state can be proved alike."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from onnxport._torch.dispatch import address, leaves_of, tensors_in
from onnxport.building.model.program import as_array
from onnxport.probing.assumptions.dataflow import Dataflow

_COPIES = {"clone", "_unsafe_view"}


class Steps(Dataflow):
    """Notes each operator on the inputs' values, with its other operands by their contents.

    So zeros are the same whether the model makes them or is given them. What changes no value is
    left out: a view, a copy, a sum with zeros, and a join with nothing.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.steps: list[Hashable] = []
        self._weights = set(map(address, model.parameters()))

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        sources = tensors_in((args, kwargs))
        if not any(map(self.is_from_values, sources)):
            return super().operator(func, args, kwargs)
        name = func.__name__.partition(".")[0]
        step = name, *map(self._operand, leaves_of((args, kwargs)))
        is_idle = self._is_idle(name, sources, args, kwargs)
        result = super().operator(func, args, kwargs)
        known = set(map(address, sources))
        new = [tensor for tensor in tensors_in(result) if address(tensor) not in known]
        if not is_idle and (name.endswith("_") or kwargs or any(map(self.is_from_values, new))):
            self.steps += [] if name.startswith("new_") or name.endswith("_like") else [step]
        return result

    def _is_idle(self, name: str, sources: list[Tensor], args: Any, kwargs: Any) -> bool:
        if name == "cat":
            return sum(tensor.numel() > 0 for tensor in sources) == 1
        if name in ("add", "sub") and len(sources) == len(args) == 2 and not kwargs:
            orders = [sources, sources[::-1]] if name == "add" else [sources]
            return any(
                not self.is_from_values(zeros) and not zeros.any() and zeros.dtype == other.dtype
                for other, zeros in orders
            )
        return name in _COPIES

    def _operand(self, leaf: Any) -> Hashable:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        if self.is_from_values(leaf) or leaf.layout != torch.strided:
            return leaf.dtype, leaf.numel()
        if address(leaf) in self._weights:
            return self.digest(leaf)
        return leaf.dtype, leaf.numel(), zlib.crc32(as_array(leaf).tobytes())
