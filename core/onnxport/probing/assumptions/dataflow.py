"""Follows what each piece of memory was computed from, through views and in-place writes."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from onnxport._torch.dispatch import (
    OperatorMode,
    address,
    is_control_flow,
    leaves_of,
    reserve_address,
    tensors_in,
    written_tensors,
)
from onnxport._torch.tracer import untraced
from onnxport.graph.marks import Mark

_OPERATOR_COST = 3000
"""The overhead of one call, in the unit of `Dataflow.cost`."""
_SETTLING = {"_fused_moving_avg_obs_fq_helper", "embedding_renorm_"}
"""Their writes change no later result: a fake quantizer whose observer is off keeps its statistics,
and an embedding shrinks a row to its `max_norm` whenever it first reads it."""
_SELECTING = {"nms", "batched_nms", "unique_dim", "_unique", "_unique2", "unique_consecutive"}
"""Operators whose result has a data-dependent shape, though torch does not tag them so."""


@dataclass(frozen=True)
class Origin:
    digest: int = 0
    """Equal for two tensors that the same operators made from the same sources."""
    outline: int = 0
    """The same, whatever their sizes, their numbers and the views between them."""
    from_values: bool = False
    """The tensor depends on the values of the inputs."""
    data_dependent_shape: bool = False
    """Its shape may depend on them too."""
    from_sizes: bool = False
    """It depends on a size."""
    marks: frozenset[Hashable] = frozenset()
    """Labels that pass on to everything computed from the tensor."""


def joined(origins: Iterable[Origin]) -> Origin:
    from_values = data_dependent_shape = from_sizes = False
    marks: frozenset[Hashable] = frozenset()
    for origin in origins:
        from_values |= origin.from_values
        data_dependent_shape |= origin.data_dependent_shape
        from_sizes |= origin.from_sizes
        marks |= origin.marks
    return Origin(0, 0, from_values, data_dependent_shape, from_sizes, marks)


class Dataflow(OperatorMode):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.cost = _OPERATOR_COST
        """Elements read and written: a measure of work that is the same on every run, never 0."""
        self.read_as_scalar: list[torch.Tensor] = []
        """The tensors that were turned into Python numbers since `start_call`."""
        self.operators: list[str] = []
        """The operators that ran since `start_call`."""
        self.value_operators: set[str] = set()
        """Every operator that was applied to values of the inputs."""
        self.varying_results: set[tuple[str, int]] = set()
        """The results of lifted regions whose shape depends on values, by region and position."""
        self.passed = Origin()
        """Of the Python numbers that the running call was given."""
        self._origins: dict[int, tuple[object, Origin]] = {}
        for index, tensor in enumerate((*model.parameters(), *model.buffers())):
            self.set(tensor, Origin(digest := hash(("weight", index)), digest))

    def start_call(self, passed: Origin | None = None) -> None:
        self.passed = passed or Origin()
        self.read_as_scalar.clear()
        self.operators.clear()

    def set(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._origins[address(tensor)] = reserve_address(tensor), origin

    def add(self, tensor: torch.Tensor, origin: Origin) -> None:
        before = self.origin(tensor)
        self.set(
            tensor, replace(joined([before, origin]), digest=before.digest, outline=before.outline)
        )

    def note_step(self, tensor: torch.Tensor, step: Hashable) -> None:
        """Change the digest of a tensor, for a step that no operator shows."""
        origin = self.origin(tensor)
        self.set(tensor, replace(origin, digest=hash((origin.digest, step))) if step else origin)

    def is_from_values(self, tensor: torch.Tensor) -> bool:
        known = self._origins.get(address(tensor))
        return known is not None and known[1].from_values

    def origin(self, tensor: torch.Tensor) -> Origin:
        if (key := address(tensor)) not in self._origins:
            self.set(tensor, Origin(_checksum(tensor)))
        return self._origins[key][1]

    def digest(self, leaf: Any) -> int:
        if not isinstance(leaf, torch.Tensor):
            return hash(repr(leaf))
        if leaf.layout != torch.strided:
            return self.origin(leaf).digest
        view = (tuple(leaf.shape), leaf.stride(), leaf.storage_offset(), leaf.dtype)
        return hash((self.origin(leaf).digest, *view))

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_control_flow(func):
            return func(*args, **kwargs)
        name, sources = func.overloadpacket.__name__, tensors_in((args, kwargs))
        with untraced():
            origins = list(map(self.origin, sources))
            origin, outline = joined(origins), hash((name, *(o.outline for o in origins)))
            digest = hash((name, *map(self.digest, leaves_of((args, kwargs)))))
        result = func(*args, **kwargs)
        self.operators.append(name)
        if isinstance(result, bool | int | float | complex):
            self.read_as_scalar += sources
        if name.endswith("_like") or name.startswith("new_"):
            # These take only the shape and the dtype of their argument.
            is_selection, from_sizes = (
                origin.data_dependent_shape,
                origin.from_values or origin.from_sizes,
            )
            marks = origin.marks if is_selection else frozenset()
            origin = replace(origin, from_values=is_selection, from_sizes=from_sizes, marks=marks)
        if name == "marked":
            origin = self._of_mark(Mark.parse(args[2]), origin)
        elif origin.from_values:
            self.value_operators.add(self._effect(name, args, kwargs, result))
        origin = joined([origin, self.passed])
        if origin.from_values and _selects(func, name, args):
            origin = replace(origin, data_dependent_shape=True)
        with untraced():
            # A view shares its source's memory, and so has its origin already.
            known = set(map(address, sources))
            new = [tensor for tensor in tensors_in(result) if address(tensor) not in known]
            for index, tensor in enumerate(new):
                varies = origin.data_dependent_shape and tensor.ndim > 0
                own = replace(origin, digest=hash((digest, index)), data_dependent_shape=varies)
                self.set(tensor, replace(own, outline=outline))
            written = [] if name in _SETTLING else written_tensors(func, args, kwargs)
            for tensor in written:
                before = self.origin(tensor)
                after = joined([before, replace(origin, data_dependent_shape=False)])
                self.set(
                    tensor, replace(after, digest=hash((digest, before.digest)), outline=outline)
                )
            touched = [*sources, *new] if new or written else []
            self.cost += _OPERATOR_COST + sum(tensor.numel() for tensor in touched)
        return result

    def _of_mark(self, mark: Mark, origin: Origin) -> Origin:
        """What a lifted region gives changes from turn to turn, and so counts as a value."""
        if mark.role == "result" and origin.data_dependent_shape and not mark.is_sequence:
            self.varying_results.add((mark.region, mark.position))
        varies = mark.varies or origin.data_dependent_shape
        return replace(origin, from_values=True, data_dependent_shape=varies)

    def _effect(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> str:
        """The operator's name, or that of another if the arguments change what it amounts to."""
        name = name.removesuffix("_")
        if name == "native_batch_norm" and args[5]:
            return "instance_norm"
        if name in ("div", "_to_copy") and "rounding_mode" not in kwargs:
            with untraced():
                divides_by_values = any(self.origin(t).from_values for t in tensors_in(args[1:]))
            if result.is_floating_point() and not divides_by_values:
                return "mul"
        return name


def _selects(func: Any, name: str, args: Any) -> bool:
    """Whether the shape of the operator's result depends on the values of its arguments."""
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return name in _SELECTING or torch.Tag.dynamic_output_shape in func.tags


def _checksum(tensor: torch.Tensor) -> int:
    """A tensor that no operator made (a literal, or one from NumPy) is known by its contents."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return 0
    storage = tensor.untyped_storage()
    return zlib.crc32(ctypes.string_at(storage.data_ptr(), storage.nbytes()))
