"""Makes torch's functions take and give symbolic numbers and spreads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import READ_NO_VALUES, leaves_of, tensors_in, version_of
from onnxport.building.model.location import call_site, is_inside_torch_layer
from onnxport.exporting.lifting.forms import growing
from onnxport.exporting.lifting.marks import aside, become, marked
from onnxport.exporting.lifting.run import Stuck, as_tensor, current, running_line
from onnxport.exporting.lifting.spreads import (
    Spread,
    as_number,
    has_spread,
    of_pieces,
    of_slices,
    piece_of,
    real_items,
)
from onnxport.exporting.rewrites.calls import call_name
from onnxport.exporting.steering.decisions import CONDITIONS
from onnxport.following.numbers import map_items, unwrapped
from onnxport.graph.marks import DOMAIN, Mark

_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "new_tensor": 1}
"""Each with the position of its data."""


class Calls(TorchFunctionMode):
    def __init__(self, is_lifted_code_running: Callable[[], bool]) -> None:
        super().__init__()
        self._is_lifted_code_running = is_lifted_code_running

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, name, kwargs = current(), call_name(func), kwargs or {}
        leaves = leaves_of((args, kwargs))
        if run.is_rehearsal:
            is_plain = not any(run.is_number(leaf) or type(leaf) is Spread for leaf in leaves)
            return func(*args, **kwargs) if is_plain else func(*_real(args), **_real(kwargs))
        is_exempt = name in READ_NO_VALUES or getattr(func, "namespace", "") == DOMAIN
        return (self._call if is_exempt else self._watched)(func, name, args, kwargs, leaves)

    def _watched(self, func: Any, name: str, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """Make a call, and note whether it reads or writes what has another name."""
        run, tensors = current(), tensors_in(leaves)
        run.require_fresh(tensors)
        targets = tensors_in(kwargs.get("out")) or tensors[:1]
        versions = list(map(version_of, targets))
        result = self._call(func, name, args, kwargs, leaves)
        for target, version in zip(targets, versions, strict=True):
            if version_of(target) != version:
                run.aliases.note_write(target)
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        run = current()
        has_numbers = any(map(run.is_number, leaves))
        has_spreads = any(type(leaf) is Spread for leaf in leaves)
        if run.open:
            run.report.around.setdefault((name, call_site()), tuple(site for site, _ in run.open))
        if has_spreads or (name in _CONSTRUCTORS and _copies_computed(name, args)):
            with self:
                return _with_lists(func, name, args, kwargs)
        if run.is_traced and name in _READS and not is_inside_torch_layer():
            with self:
                result = self._read(name, args, kwargs)
            if result is not NotImplemented:
                return result
        if name == "__setitem__" and run.is_traced and _may_be_traced_wrongly(*args):
            with self:
                return _write(*args)
        return (
            with_numbers_as_tensors(func, *args, **kwargs) if has_numbers else func(*args, **kwargs)
        )

    def _read(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Keep in the graph what a call would hand to Python."""
        run, line = current(), running_line()
        if name == "item" and args[0].dtype != torch.bool and not args[0].is_complex():
            return run.number(args[0]) if self._is_lifted_code_running() else NotImplemented
        if line not in run.choices.lines:
            return NotImplemented
        if name in CONDITIONS:
            with run.calls_left_alone():
                return CONDITIONS[name](*args, **kwargs).reshape(())
        if name == "tolist":
            return _listed(args[0], is_counted=line in run.choices.counts)
        return _PIECES[name](*args, **kwargs) if line in run.choices.counts else NotImplemented


def with_numbers_as_tensors(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    numbers = current().numbers
    try:
        return func(*numbers.as_operand(args), **numbers.as_operand(kwargs))
    except TypeError:
        return func(*unwrapped(args, numbers), **unwrapped(kwargs, numbers))


def _may_be_traced_wrongly(target: Tensor, index: Any, value: Any) -> bool:
    """A trace drops the first axis of a value that has one row, and fails on an empty slice."""
    items = index if isinstance(index, tuple) else (index,)
    bounds = leaves_of([item for item in items if isinstance(item, slice)])
    may_be_empty = any(isinstance(n, Tensor) or current().is_number(n) for n in bounds)
    with aside():
        return isinstance(value, Tensor) and (value.shape[:1] == (1,) or may_be_empty)


def _write(target: Tensor, index: Any, value: Tensor) -> None:
    flat = target.reshape(-1)
    positions = torch.arange(flat.size(0)).reshape(target.shape)[index]
    positions, value = torch.broadcast_tensors(positions, value.to(target.dtype))
    become(target, flat.scatter(0, positions.reshape(-1), value.reshape(-1)).reshape(target.shape))


def _listed(tensor: Tensor, is_counted: bool = False) -> Any:
    if not tensor.dim():
        return tensor if tensor.dtype == torch.bool else as_number(tensor)
    if is_counted:
        return [of_slices(tensor).mapped(lambda _, row: _listed(row))]
    with current().calls_left_alone():
        rows = tensor.unbind(0)
    return list(map(_listed, rows))


def _split(tensor: Tensor, split_size: Any = None, dim: int = 0, **named: Any) -> Any:
    size = named.get("split_size_or_sections", split_size)
    return (
        NotImplemented
        if isinstance(size, list | tuple)
        else (of_pieces(tensor, as_number(size), dim),)
    )


def _chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    return (of_pieces(input, -(-as_number(input.size(dim)) // as_number(chunks)), dim),)


_PIECES: dict[str, Callable[..., Any]] = {
    "unbind": lambda input, dim=0: (of_slices(input, dim),),
    "split": _split,
    "chunk": _chunk,
}
_READS = {"item", "tolist", "equal", "allclose", *_PIECES}


def _copies_computed(constructor: str, args: Any) -> bool:
    """Return whether a call copies numbers of the graph, which a trace would take as constants."""
    data = [item for item in args[_CONSTRUCTORS[constructor] :][:1] if not torch.is_tensor(item)]
    return any(torch.is_tensor(leaf) or current().is_number(leaf) for leaf in leaves_of(data))


def _with_lists(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function that was given a spread, or that copies symbolic numbers into a tensor."""
    if name in _JOINS and kwargs.get("out") is None:
        items = args[0] if args else kwargs["tensors"]
        dim = args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis", 0))
        return joined(items, _JOINS[name], dim)
    if name in _CONSTRUCTORS and args[_CONSTRUCTORS[name] :]:
        with aside():
            dtype = func(*_real(args), **_real(kwargs)).dtype
        return as_one_tensor(args[_CONSTRUCTORS[name]], dtype)
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        index = tuple(as_one_tensor(n, torch.int64) if has_spread(n) else n for n in index)
        if not any(type(leaf) is Spread for leaf in leaves_of((index, args[2:]))):
            return func(args[0], index, *args[2:])
    if name in ("split", "split_with_sizes") and args[1:]:
        return _split_into(args[0], args[1], args[2] if args[2:] else kwargs.get("dim", 0))
    if name == "pad_sequence":
        return _padded(*args, **kwargs)
    raise Stuck(f"a list whose length varies goes to {name}")


_JOINS = {"stack": "Stack", "cat": "Concat", "concat": "Concat", "concatenate": "Concat"}


def joined(items: Any, operator: str, dim: int = 0) -> Tensor:
    form = growing(items)
    [sequence], real = form.flatten(items), real_items(items) or list(form.example)
    current().require_fresh([sequence])
    with aside():
        value = (torch.stack if operator == "Stack" else torch.cat)(real, dim)
    return marked(value, [sequence], Mark(operator, position=dim % value.dim(), like=[0]))


def as_one_tensor(data: Any, dtype: torch.dtype) -> Tensor:
    """Return what `torch.tensor` makes of nested lists."""
    if isinstance(data, Tensor):
        return as_tensor(data.reshape(()) if data.dim() else data, dtype)
    if not isinstance(data, list | tuple):
        return as_tensor(data, dtype)
    rows: list[Any] = [
        item.mapped(lambda _, row: as_one_tensor(row, dtype))
        if type(item) is Spread
        else as_one_tensor(item, dtype)
        for item in data
    ]
    if not has_spread(rows):
        return torch.stack(rows)
    if any(isinstance(item, list | tuple) for item in real_items(data)):
        return joined(rows, "Stack")
    # A list of numbers may be empty, and ONNX joins no empty sequence.
    return joined([torch.zeros((), dtype=dtype), *rows], "Stack")[1:]


def _split_into(tensor: Tensor, sizes: Any, dim: int) -> tuple[Spread]:
    lengths = as_one_tensor(sizes, torch.int64)
    ends = lengths.cumsum(0)
    starts = ends - lengths
    return (of_slices(ends).mapped(lambda n, end: piece_of(tensor, dim, starts[n], end)),)


def _padded(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, side: str = "right"
) -> Tensor:
    def each(function: Callable[[Tensor], Any]) -> list[Any]:
        return [
            item.mapped(lambda _, row: function(row)) if type(item) is Spread else function(item)
            for item in sequences
        ]

    longest = as_one_tensor(each(lambda row: row.size(0)), torch.int64).max()

    def padded(row: Tensor) -> Tensor:
        missing: Any = longest - row.size(0)
        padding = row.new_full((missing, *row.shape[1:]), padding_value)
        return torch.cat([row, padding] if side == "right" else [padding, row])

    return joined(each(padded), "Stack", 0 if batch_first else 1)


def _real(value: Any) -> Any:
    if has_spread(value):
        value = type(value)(real_items(value))
    return unwrapped(value) if current().is_number(value) else map_items(_real, value)
