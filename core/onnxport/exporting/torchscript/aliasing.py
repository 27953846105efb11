"""Keeps a write through a view in the trace.

The tracer gives each tensor a value of its own. After `column = x[:, 0]; column.clamp_(0)`, the
memory of `x` has changed and its value in the graph has not. So before a tensor is read whose
memory was written under another name, its value is computed anew: the written view is scattered
into the tensor that owns the memory, and other views are taken from that again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onnxport._torch.dispatch import READ_NO_VALUES, address, tensors_in, version_of
from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.calls import call_name

_C: Any = torch._C
_RESHAPES = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}
"""A tensor that is computed anew may lie otherwise in memory, and then has no such view."""


@dataclass(frozen=True)
class _Step:
    call: Callable[[Tensor], Any]
    index: int
    """Which of the call's results is the view."""


Route = tuple[_Step, ...]
"""The calls that lead from the owner of some memory to one of its views."""
Region = tuple[Any, Any, Any]
"""The sizes, the strides and the offset of a tensor."""


@dataclass(frozen=True)
class _Write:
    route: Route
    region: Region
    value: Any
    """What the written tensor became, in the graph."""


@dataclass
class _Alias:
    """A tensor that shares its memory with others."""

    writes: list[_Write]
    """All those to the memory, in order. Its aliases have the same list."""
    seen: int = 0
    """How many of them its value in the graph has."""
    owner: Tensor | None = None
    """None for the owner itself."""
    route: Route = field(default_factory=tuple)


@contextmanager
def writes_through_views_kept() -> Iterator[None]:
    aliases = _Aliases()
    with aliases:
        yield
    # Any tensor that is still alive may be an output. The exporter drops what no output needs.
    aliases.update_all()


class _Aliases(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._known = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, call_name(func)
        if name in READ_NO_VALUES or not (tensors := tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if name == "__setitem__":
            self._skip_writes_put_back(*args)
        for tensor in tensors:
            self._update(tensor)
        target = (tensors_in(kwargs.get("out")) or tensors)[0]
        version = version_of(target)
        result = func(*args, **kwargs)
        if version_of(target) != version:
            self._note_write(target)
        elif args and args[0] is target:
            self._note_views(_RESHAPES.get(name, func), args, kwargs, result)
        return result

    def update_all(self) -> None:
        for tensor in list(self._known):
            self._update(tensor)

    def _alias_of(self, tensor: Tensor) -> _Alias | None:
        """Return None also for a view that an assignment to `.data` has parted from its owner."""
        alias = self._known.get(tensor)
        if alias and alias.owner is not None and address(alias.owner) != address(tensor):
            del self._known[tensor]
        return self._known.get(tensor)

    def _note_views(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        parent, rest = args[0], args[1:]

        def call(like: Tensor) -> Any:
            return func(like, *rest, **kwargs)

        for index, view in enumerate(tensors_in(result)):
            is_view = view is not parent and address(view) == address(parent)
            if is_view and view.dtype == parent.dtype and view not in self._known:
                known = self._known.setdefault(parent, _Alias([]))
                route = (*known.route, _Step(call, index))
                owner = parent if known.owner is None else known.owner
                self._known[view] = _Alias(known.writes, len(known.writes), owner, route)

    def _note_write(self, tensor: Tensor) -> None:
        if alias := self._alias_of(tensor):
            alias.writes.append(_Write(alias.route, _region(tensor), _C._get_value_trace(tensor)))
            alias.seen = len(alias.writes)

    def _skip_writes_put_back(self, target: Tensor, index: Any, value: Any) -> None:
        """`x[:, 0] += 1` writes through a view and then assigns that, which the tracer follows."""
        alias, view = self._known.get(target), isinstance(value, Tensor) and self._known.get(value)
        if alias and view and view.writes is alias.writes and view.seen == len(view.writes):
            with untraced():
                place = target[index]
            regions = {_region(value), *(write.region for write in alias.writes[alias.seen :])}
            if address(place) == address(target) and regions == {_region(place)}:
                alias.seen = len(alias.writes)

    def _update(self, tensor: Tensor) -> None:
        alias = self._alias_of(tensor)
        if alias is None or not (unseen := alias.writes[alias.seen :]):
            return
        alias.seen, updated = len(alias.writes), tensor
        if alias.owner is None:
            for write in unseen:
                updated = _with_write(updated, write, memory=tensor)
        elif not all(_are_pieces_of_one_split(alias.route, write.route) for write in unseen):
            self._update(alias.owner)
            updated = _along(alias.route, alias.owner)
        _C._set_value_trace(tensor, _C._get_value_trace(updated))


def _along(route: Route, tensor: Tensor) -> Tensor:
    for step in route:
        tensor = tensors_in(step.call(tensor))[step.index]
    return tensor


def _region(tensor: Tensor) -> Region:
    with untraced():
        return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _are_pieces_of_one_split(one: Route, other: Route) -> bool:
    """Return whether two views cannot overlap. Slices may meet at other sizes."""
    if not one or not other or one[:-1] != other[:-1]:
        return False
    return one[-1].call is other[-1].call and one[-1].index != other[-1].index


def _with_write(owner: Tensor, write: _Write, memory: Tensor) -> Tensor:
    with untraced():
        written = memory.as_strided(*write.region)
    _C._set_value_trace(written, write.value)
    flat = owner.reshape(-1)
    positions = _along(write.route, torch.arange(flat.size(0)).reshape(owner.shape))
    # The exporter turns integers into floats in a `diagonal`.
    return flat.scatter(0, positions.reshape(-1).long(), written.reshape(-1)).reshape(owner.shape)
