"""Follows what each piece of memory was computed from, through views and in-place writes."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from onnxport._torch.dispatch import OperatorMode, address, leaves_of, tensors_in, untraced

_OPERATOR_COST = 3000
"""The overhead of one call, in elements moved."""
_RAGGED = {"nms", "batched_nms", "unique_dim", "_unique", "_unique2", "unique_consecutive"}


@dataclass(frozen=True)
class Origin:
    digest: int = 0
    """Equal for two tensors that the same operators made from the same sources."""
    value: bool = False
    """It depends on the values of the inputs."""
    ragged: bool = False
    """So may its shape."""
    size: bool = False
    """It depends on a size that the tracer follows."""
    marks: frozenset[Hashable] = frozenset()
    """Passed on to all that is computed from it."""


def joined(origins: Iterable[Origin]) -> Origin:
    origins = list(origins)
    return Origin(
        value=any(origin.value for origin in origins),
        ragged=any(origin.ragged for origin in origins),
        size=any(origin.size for origin in origins),
        marks=frozenset().union(*(origin.marks for origin in origins)),
    )


class Dataflow(OperatorMode):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.cost = 0
        """Elements read and written: a measure of work that is the same on every run."""
        self.read_as_scalar: list[torch.Tensor] = []
        self.operators: list[str] = []
        # The weak reference keeps a freed tensor's address from being used again.
        self._origins: dict[int, tuple[Any, Origin]] = {}
        for index, tensor in enumerate((*model.parameters(), *model.buffers())):
            self.set(tensor, Origin(hash(("weight", index))))

    def set(self, tensor: torch.Tensor, origin: Origin) -> None:
        strided = tensor.layout == torch.strided
        keep = StorageWeakRef(tensor.untyped_storage()) if strided else tensor
        self._origins[address(tensor)] = keep, origin

    def add(self, tensor: torch.Tensor, origin: Origin) -> None:
        before = self.origin(tensor)
        self.set(tensor, replace(joined([before, origin]), digest=before.digest))

    def origin(self, tensor: torch.Tensor) -> Origin:
        if address(tensor) not in self._origins:
            self.set(tensor, Origin(_checksum(tensor)))
        return self._origins[address(tensor)][1]

    def digest(self, leaf: Any) -> int:
        if not isinstance(leaf, torch.Tensor):
            return hash(repr(leaf))
        if leaf.layout != torch.strided:
            return self.origin(leaf).digest
        view = (tuple(leaf.shape), leaf.stride(), leaf.storage_offset(), leaf.dtype)
        return hash((self.origin(leaf).digest, *view))

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hasattr(func, "_schema"):  # control flow such as torch.cond
            return func(*args, **kwargs)
        name, sources = func.overloadpacket.__name__, tensors_in((args, kwargs))
        with untraced():
            origin = joined(map(self.origin, sources))
            digest = hash((name, *map(self.digest, leaves_of((args, kwargs)))))
        result = func(*args, **kwargs)
        self.operators.append(name)
        made = tensors_in(result)
        if not made and isinstance(result, bool | int | float | complex):
            self.read_as_scalar += sources
        if name.endswith("_like") or name.startswith("new_"):
            origin = replace(origin, value=origin.ragged)
        if origin.value and _has_ragged_result(func, name, args):
            origin = replace(origin, ragged=True)
        with untraced():
            viewed = set(map(address, sources))
            fresh = [tensor for tensor in made if address(tensor) not in viewed]
            for index, tensor in enumerate(fresh):
                ragged = origin.ragged and tensor.ndim > 0
                self.set(tensor, replace(origin, digest=hash((digest, index)), ragged=ragged))
            written = _written(func, args, kwargs)
            for tensor in written:
                before = self.origin(tensor)
                after = joined([before, replace(origin, ragged=False)])
                self.set(tensor, replace(after, digest=hash((digest, before.digest))))
            moved = [*sources, *fresh] if fresh or written else []
            self.cost += _OPERATOR_COST + sum(tensor.numel() for tensor in moved)
        return result


def _has_ragged_result(func: Any, name: str, args: Any) -> bool:
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return name in _RAGGED or torch.Tag.dynamic_output_shape in func.tags


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [
        tensor
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))
    ]


def _checksum(tensor: torch.Tensor) -> int:
    """A tensor that no operator made (a literal, or one from NumPy) is known by its contents."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return 0
    storage = tensor.untyped_storage()
    return zlib.crc32(ctypes.string_at(storage.data_ptr(), storage.nbytes()))
