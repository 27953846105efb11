"""The table of the core's rewrites, and what a rewrite may know about the export.

The files beside this one fill the table with `@rewrite`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from onnxport._torch.dispatch import tensors_in
from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.calls import Rewrite
from onnxport.spec import Axis

_SELECTING = {"masked_select", "nonzero", "argwhere", "nms", "repeat_interleave", "diff"}
ExporterName = Literal["torchscript", "dynamo"]
_Function = TypeVar("_Function", bound=Rewrite)


class Selections:
    """Follows which tensors may be empty, so that only those pay for being handled as such.

    It errs towards "may be empty": all that is computed from a selection counts as one.
    """

    def __init__(self, inputs_may_be_empty: bool) -> None:
        self._inputs_may_be_empty = inputs_may_be_empty
        self._selected = WeakValueDictionary[int, Tensor]()
        self._sizes = WeakValueDictionary[int, Tensor]()
        """In a trace, the tensors that hold the length of an axis as it was read."""
        self._sources: dict[int, tuple[ref[Tensor], int]] = {}
        """For each of those, the tensor and the axis that it was read from."""

    def may_be_empty(self, tensor: Tensor) -> bool:
        return self._inputs_may_be_empty or id(tensor) in self._selected

    def is_length_of(self, size: Any, tensor: Tensor, dim: int) -> bool:
        """Return whether the size is known to be that axis's length for every input."""
        if type(size) is torch.SymInt:
            return str(size) == str(tensor.shape[dim])
        if id(size) not in self._sizes:
            return False
        source, axis = self._sources[id(size)]
        with untraced():
            # In a trace, `size *= 2` changes the tensor that was read.
            return source() is tensor and axis == dim and int(size) == tensor.shape[dim]

    def note_call(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_derived = self._selected and any(map(self.may_be_empty, tensors_in((args, kwargs))))
        if is_derived or self._selects(name, args, kwargs):
            self._selected.update({id(tensor): tensor for tensor in tensors_in(result)})
        elif name in ("shape", "size"):
            first = args[1] if len(args) > 1 else kwargs.get("dim") or 0
            for axis, size in enumerate(tensors_in(result), first):
                self._sizes[id(size)] = size
                self._sources[id(size)] = ref(args[0]), axis % args[0].ndim

    def _selects(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return any(map(self._may_select_nothing, indices))
        return name in _SELECTING or (name == "where" and len(args) + len(kwargs) == 1)

    def _may_select_nothing(self, index: Any) -> bool:
        """Return whether an index may select no element.

        A mask may, and so may a slice whose bounds are computed, unless it is `[:length]`.
        """
        if not isinstance(index, slice):
            return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
        if index.start is None and self.is_a_length(index.stop):
            return False
        return any(isinstance(end, Tensor | torch.SymInt) for end in (index.start, index.stop))

    def is_a_length(self, value: Any) -> bool:
        is_symbol = type(value) is torch.SymInt and str(value).isidentifier()
        return is_symbol or id(value) in self._sizes


@dataclass(frozen=True)
class ExportInfo:
    """What a rewrite may know about the export. It gets this as its first argument."""

    exporter: ExporterName
    opset: int
    only_batch_varies: bool
    selections: Selections
    free_axes: tuple[Axis, ...]

    def has_fixed_sizes(self, tensor: Tensor) -> bool:
        """Return whether each of its axes but the first has the same length for every input."""
        return self.only_batch_varies and not self.selections.may_be_empty(tensor)


@dataclass(frozen=True)
class Entry:
    function: Rewrite
    description: str
    """What the summary calls it."""
    only: ExporterName | None


TABLE: dict[str, Entry] = {}
"""The rewrites, by the name of a torch function as `spelling_of` gives it."""


def rewrite(
    name: str, description: str = "", only: ExporterName | None = None
) -> Callable[[_Function], _Function]:
    """Register a function as the rewrite of `name`, for both exporters or `only` for one.

    It takes a `ExportInfo` and then the arguments of the call. It returns the result, never changes
    an argument, and reads no value into Python. It returns `NotImplemented` for a call that the
    exporter gets right. The calls that it makes itself are not rewritten.
    """

    def register(function: _Function) -> _Function:
        assert name not in TABLE, f"{name} has a rewrite already."
        TABLE[name] = Entry(function, description or name, only)
        return function

    return register
