"""Tells, element by element, whether a call reads what an earlier one left in a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch.dispatch import (
    OperatorMode,
    address,
    is_control_flow,
    tensors_in,
    unobserved,
    written_tensors,
)
from onnxport.building.model.state import part_of

_FILLING = {"copy_", "fill_", "zero_"}


class Leftovers(OperatorMode):
    """A scratch buffer that is overwritten before it is read has none that count."""

    def __init__(self) -> None:
        super().__init__()
        self._left: dict[int, list[tuple[str, Tensor, Tensor]]] = {}
        """By address: a place, its tensor, and which elements of that memory are still old."""
        self._read: set[str] = set()
        self._overwritten: set[str] = set()

    def watch(self, name: str, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or not tensor.numel():
            self._read.add(name)
            return
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        is_old = torch.zeros(count, dtype=torch.bool)
        part_of(is_old, tensor).fill_(True)
        self._left.setdefault(address(tensor), []).append((name, tensor, is_old))

    def is_scratch(self, name: str) -> bool:
        return name in self._overwritten and name not in self._read

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, sources = func(*args, **kwargs), tensors_in((args, kwargs))
        if self._left.keys().isdisjoint(map(address, sources)):
            return result
        name = "" if is_control_flow(func) else func.overloadpacket.__name__
        written = written_tensors(func, args, kwargs) if name else []
        made = set(map(address, tensors_in(result)))
        is_view = made and not written and made <= set(map(address, sources))
        if is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        filled = written if name in _FILLING or not name.endswith("_") else []
        if name in _FILLING:
            sources = sources[1:]
        elif filled:
            # What an `out=` names is only written.
            filled = [tensor for tensor in tensors_in(kwargs) if any(tensor is w for w in written)]
            others = [t for t in tensors_in(kwargs) if not any(t is w for w in filled)]
            sources = [*tensors_in(args), *others]
        with unobserved():
            for tensor in sources:
                self._read.update(place for place, old in self._old(tensor) if old.any())
            for tensor in filled:
                for place, old in self._old(tensor):
                    old.fill_(False)
                    self._overwritten.add(place)
        return result

    def _old(self, view: Tensor) -> list[tuple[str, Tensor]]:
        found = []
        for name, tensor, is_old in self._left.get(address(view), ()):
            size = view.untyped_storage().nbytes()
            if view.element_size() == tensor.element_size() == size / len(is_old):
                found.append((name, part_of(is_old, view)))
            else:
                self._read.add(name)
        return found
