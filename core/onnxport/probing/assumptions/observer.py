"""Sees each torch call of a recorded model, and where a value or a size passes into Python."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import leaves_of, tensors_in, unobserved
from onnxport._torch.tracer import Tracer, untraced
from onnxport.building.model.location import is_inside_torch_layer, model_frames
from onnxport.exporting.rewrites.calls import COMPARISONS, call_name
from onnxport.following.instrumenting import running_code
from onnxport.following.numbers import Followed, Use, apply, unwrapped
from onnxport.probing.assumptions.compared_values import is_selective, note_comparison
from onnxport.probing.assumptions.dataflow import Dataflow, Origin, joined
from onnxport.probing.assumptions.following import Following
from onnxport.probing.assumptions.formulas import Formula
from onnxport.probing.assumptions.recording import Kind, Recording

_SIZE_READS = {"shape", "size", "numel", "nelement", "__len__"}
_RANK_READS = {"dim", "ndim", "ndimension"}
_PLAIN_READS = {
    "__int__": Use.NUMBER,
    "__float__": Use.NUMBER,
    "__complex__": Use.NUMBER,
    "__index__": Use.INDEX,
    "__format__": Use.TEXT,
    "__array__": Use.ARRAY,
    "__dlpack__": Use.ARRAY,
}
"""Python insists on a plain result from these."""
_SCALAR_READS = {"item", "__bool__", "__int__", "__float__", "__index__"}
"""Listed by name, because inside `torch.Tensor([t])` they run no operator that a mode can see."""
_MEMORY_READS = {"tolist", "numpy", "__array__", "__dlpack__"}
_SPLITS = {"unbind", "split", "chunk"}
"""Calls whose number of pieces goes to Python, as the length of a tuple."""
_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor", "asarray"}
_MAY_RAISE = {"__getitem__", "max", "min", "amax", "amin", "argmax", "argmin", "topk", "item"}
"""Calls that raise on a selection that is too short."""
_SOLVERS = ("cholesky", "inv", "solve")
_MOST_SIZES_IN_A_LIST = 64
_DATA_DEPENDENT_RANK = "its rank depends on values"


@dataclass(frozen=True, eq=False)
class _Compared:
    """Marks the result of comparing tensors that hold sizes, such as positions with a limit."""

    function: Any
    left: Any
    right: Any


class Observer(TorchFunctionMode):
    def __init__(
        self,
        recording: Recording,
        flow: Dataflow,
        following: Following,
        tracer: Tracer,
        follows_sizes: bool,
        unfollowed: Collection[Hashable],
    ) -> None:
        """The escapes that are `unfollowed` give plain values, since stand-ins fail there."""
        super().__init__()
        self._recording, self._flow, self._following = recording, flow, following
        self._tracer, self._follows_sizes, self._unfollowed = tracer, follows_sizes, unfollowed
        self.skipped_loop: tuple[str, int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, flow = kwargs or {}, call_name(func), self._flow
        leaves = leaves_of((args, kwargs))
        if numbers := [leaf for leaf in leaves if isinstance(leaf, Followed)]:
            args, kwargs, leaves = unwrapped((args, kwargs, leaves))
        self._recording.python_floats.update(n for n in leaves if isinstance(n, float))
        sources = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        origin = joined(map(flow.origin, sources))
        if origin.from_values and _may_raise(name, origin):
            self._note_caught_error(name, origin)
        # Inside a trace, a size is a tensor even where an operator takes it as a number.
        passed = self._origin_of(numbers) if numbers else Origin(from_sizes=origin.from_sizes)
        flow.start_call(passed)
        result = func(*args, **kwargs)
        if numbers:
            self._note_views(result, flow.passed)
        if numbers and name in _CONSTRUCTORS and passed.from_sizes:
            self._recording.sizes_listed.add(self._line())
        if not sources:
            return result
        self._note_operators(name)
        if name == "__getitem__" and isinstance(result, Tensor) and origin.from_values:
            # A slice that cuts nothing off the example runs no operator, and still counts.
            flow.note_step(result, tuple(leaf for leaf in leaves if type(leaf) is int))
        if name in _SIZE_READS:
            return self._size_read(name, origin, result)
        is_count = name in _SPLITS or (origin.from_sizes and name in ("__index__", "item"))
        if is_count and self.skipped_loop and self._line() == self.skipped_loop:
            return () if name in _SPLITS else 0
        if self._follows_sizes and (origin.from_values or origin.from_sizes):
            self._note_lengths(name, args, kwargs, origin, numbers)
        if origin.from_values:
            self._note_comparison(name, leaves)
            return self._call_on_values(name, args, kwargs, origin, result)
        return self._call_on_sizes(name, args, origin, result) if origin.from_sizes else result

    # Numbers that come back from Python.

    def _origin_of(self, numbers: list[Followed]) -> Origin:
        origins = []
        for number in numbers:
            if number.follower is not self._following:
                continue
            if sources := number.trail.sources:
                may_be_length = isinstance(number.plain, int)
                origins.append(
                    Origin(from_values=True, data_dependent_shape=may_be_length, marks=sources)
                )
            else:
                self._following.note_passed(number)
                origins.append(Origin(from_sizes=True))
        return joined(origins)

    def _note_views(self, result: Any, passed: Origin) -> None:
        """A view has no memory of its own to carry what its bounds came from."""
        for tensor in tensors_in(result):
            self._flow.add(tensor, passed)

    def _note_operators(self, call: str) -> None:
        known, operators = self._recording.operators, self._flow.operators
        if operators and {call, *operators} - known.keys():
            location = self._following.locate()
            for name in (call, *operators):
                known.setdefault(name, location)

    def _line(self) -> tuple[str, int]:
        location = self._following.site().location
        return location.file, location.line

    # Sizes.

    def _size_read(self, name: str, origin: Origin, result: Any) -> Any:
        following = self._following
        if origin.data_dependent_shape:
            self._recording.lines_read.add(self._line())
        if self._tracer.sizes_are_tensors:
            # The length of a selection depends on values, so it counts as a value itself.
            is_value = origin.data_dependent_shape
            marks = origin.marks if is_value else frozenset()
            for size in tensors_in(result):
                self._flow.add(size, Origin(from_values=is_value, from_sizes=True, marks=marks))
            return result
        if origin.data_dependent_shape:
            return self._escaped(name, result, origin)
        may_vary = self._follows_sizes and (origin.from_values or origin.from_sizes)
        return following.size(result) if may_vary and not is_inside_torch_layer() else result

    def _note_lengths(
        self, name: str, args: Any, kwargs: dict[str, Any], origin: Origin, numbers: list[Followed]
    ) -> None:
        """Note the lengths that decide a number of pieces, or whether a slice is cut short."""
        following = self._following
        if (
            name not in ("__getitem__", "tolist", *_SPLITS)
            or not args
            or origin.data_dependent_shape
        ):
            return
        if name == "tolist":
            if args[0].dim() and not is_inside_torch_layer():
                following.size(args[0].shape[0]).taken(Use.COUNT)
            return
        if name == "__getitem__":
            for length, bound in () if numbers else _bounds_past_the_end(*args):
                formula = Formula.of(operator.gt, following.size(length).trail.formula, bound)
                following.note(Kind.STEP, formula, False, f"it is at most {bound}")
            return
        position = 1 if name == "unbind" else 2
        dim = args[position] if len(args) > position else kwargs.get("dim", 0)
        if name != "unbind" and not (len(args) > 1 and isinstance(args[1], int)):
            return
        if not is_inside_torch_layer():
            count = following.size(args[0].shape[dim])
            if name != "unbind":
                given = numbers[0] if numbers and numbers[0].plain == args[1] else args[1]
                count = apply(
                    _count_of_pieces if name == "split" else _count_of_chunks, count, given
                )
            count.taken(Use.COUNT)

    def _call_on_sizes(self, name: str, args: Any, origin: Origin, result: Any) -> Any:
        """Handle a call on tensors that were computed from sizes alone."""
        following = self._following
        if self._tracer.sizes_are_tensors:
            if is_inside_torch_layer() or name not in (*_SCALAR_READS, "__array__"):
                return result
            if not (site := following.site()).only_reports:
                if name in ("__bool__", "item"):
                    self._recording.size_branches.add((name, site.key))
                else:
                    following.losing += running_code(model_frames())
        elif name in COMPARISONS and len(args) == 2 and isinstance(result, Tensor):
            compared = _Compared(getattr(operator, name.strip("_")), *args)
            self._flow.add(result, Origin(marks=frozenset([compared])))
        elif isinstance(result, bool) and (name in _SCALAR_READS or self._flow.read_as_scalar):
            with unobserved():
                self._note_compared_tensors(origin, result)
        elif name in ("item", "tolist") and args[0].numel() <= _MOST_SIZES_IN_A_LIST:
            if name == "tolist" and not following.site().only_reports:
                self._recording.sizes_listed.add(self._line())
            return following.size(result)
        elif name in _PLAIN_READS and args[0].numel() == 1:
            following.size(args[0].item()).taken(_PLAIN_READS[name])
        return result

    def _note_compared_tensors(self, origin: Origin, outcome: bool) -> None:
        following = self._following
        for mark in origin.marks:
            if isinstance(mark, _Compared) and (gap := mark.left * 1.0 - mark.right * 1.0).numel():
                for end in dict.fromkeys([gap.min().item(), gap.max().item()]):
                    apply(mark.function, following.size(end), 0)
        # This shows a turn that the recordings cross, whatever was compared.
        apply(operator.ge, following.size(int(outcome)), 0.5)

    # Values.

    def _note_comparison(self, name: str, operands: list[Any]) -> None:
        if is_selective(name):
            with untraced(), unobserved():
                note_comparison(self._recording, name, operands, self._following.site(), self._flow)

    def _note_caught_error(self, name: str, origin: Origin) -> None:
        if self._following.site().is_inside_try:
            self._lost(f"{name} in a try", origin, "it raises no error that the code catches")

    def _call_on_values(
        self, name: str, args: Any, kwargs: Any, origin: Origin, result: Any
    ) -> Any:
        """Note each way in which a call can take a value of the input out of the graph."""
        flow, is_selection = self._flow, origin.data_dependent_shape
        if name in _SCALAR_READS:
            scalars = tensors_in((args, kwargs))
        else:
            scalars = [tensor for tensor in flow.read_as_scalar if flow.origin(tensor).from_values]

        # It comes back as a Python value: `.item()`, `.numpy()`, `torch.equal()`, `if tensor:`.
        if name in _MEMORY_READS or (scalars and _is_python_value(result) and name != "__repr__"):
            value = self._escaped(name, result, origin)
            if name == "tolist" and is_selection and isinstance(result, list):
                self._lost(name, origin, f"its length is {len(result)}")
            elif isinstance(value, Followed) and name == "numpy" and not is_selection:
                shape = self._following.size(result.shape) if self._follows_sizes else result.shape
                value.own_shape = shape  # type: ignore[attr-defined]
            return value
        # It decides a rank: `.squeeze()` of a selection that may have one row, and then `.dim()`.
        if name == "squeeze" and is_selection and len(args) == 1 and not kwargs:
            flow.add(result, Origin(marks=frozenset([_DATA_DEPENDENT_RANK])))
        elif name in _RANK_READS and _DATA_DEPENDENT_RANK in origin.marks:
            return self._escaped(name, result, origin)

        # It is assigned to `.data`, or decides how often a loop over a selection runs.
        if name == "set data":
            self._lost(name, origin, "it never changes")
        elif is_selection and _splits_rows(name, args, kwargs):
            self._lost(name, origin, f"its length is {len(result)}")
        # It is copied into a new tensor, which a trace takes for a constant.
        elif name in _CONSTRUCTORS:
            data = kwargs.get("data", args[1 if name == "new_tensor" else 0] if args else None)
            copied = joined(map(flow.origin, tensors_in(data)))
            if copied.from_values and not (name.startswith("as") and torch.is_tensor(data)):
                self._frozen(name, result, copied)
        # With a given number of classes, `one_hot` reads its input only to check it.
        elif scalars and not (name == "one_hot" and _has_class_count(args, kwargs)):
            self._used_as_number(name, args, result, scalars)
        return result

    def _used_as_number(self, name: str, args: Any, result: Any, scalars: list[Tensor]) -> None:
        """A tensor stood where an operator takes a number. The tracer follows only some."""
        self._recording.passes_values_as_numbers = True
        origin, result = (
            joined(map(self._flow.origin, scalars)),
            args[0] if result is None else result,
        )
        is_index = name in ("select", "__setitem__") or (
            name == "__getitem__" and not _has_bounds(args[1])
        )
        may_be_length = not is_index and any(not scalar.is_floating_point() for scalar in scalars)
        added = Origin(from_values=True, data_dependent_shape=may_be_length, marks=origin.marks)
        for tensor in tensors_in(result):
            self._flow.add(tensor, added)
            # The tracer follows the indices of a write, in views that the tensor does not show.
            if name != "__setitem__" and not all(self._tracer.follows(tensor, s) for s in scalars):
                self._frozen(name, tensor, origin)

    def _frozen(self, name: str, result: Any, origin: Origin) -> None:
        """The graph holds `result` as a constant. It is marked, to see if it reaches an output."""
        key = self._following.escape(name, None, origin.marks).key
        for tensor in tensors_in(result):
            self._flow.add(tensor, Origin(from_values=True, marks=origin.marks | {key}))

    def _lost(self, name: str, origin: Origin, assumed: str) -> None:
        escape = self._following.escape(name, None, origin.marks)
        self._following.lose(escape.sources | {escape.key}, assumed)

    def _escaped(self, name: str, value: Any, origin: Origin) -> Any:
        """Note the escape, and return the value that the model is to get."""
        following = self._following
        shown = copy.copy(value) if _is_python_value(value) else None
        escape = following.escape(name, shown, origin.marks)
        self._recording.lines_read.add(escape.line)
        if isinstance(value, bool):
            return following.decide(escape.key, value)
        sources = escape.sources | {escape.key}
        if escape.only_reports:
            return value
        if escape.key in self._unfollowed or (escape.is_inside_try and name == "numpy"):
            following.lose(sources, "it never changes")
            return value
        stand_in = following.value(value, sources)
        if name in _PLAIN_READS and isinstance(stand_in, Followed):
            stand_in.taken(_PLAIN_READS[name])
        return value if name in _PLAIN_READS else stand_in


def _may_raise(name: str, origin: Origin) -> bool:
    """Return whether a call raises on some values, and not on others."""
    is_solver = not name.endswith("_ex") and name.removeprefix("linalg_").startswith(_SOLVERS)
    return is_solver or (origin.data_dependent_shape and name in _MAY_RAISE)


def _bounds_past_the_end(tensor: Tensor, index: Any) -> list[tuple[int, int]]:
    """Return each length that a slice's constant bound does not fall within, with that bound."""
    indices = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not None]
    found, axis = [], 0
    for position, item in enumerate(indices):
        if item is Ellipsis:
            axis = tensor.dim() - len(indices) + position
        elif isinstance(item, slice) and axis < tensor.dim():
            bounds = (abs(bound) for bound in (item.start, item.stop) if type(bound) is int)
            found += [(tensor.shape[axis], bound) for bound in bounds if bound > tensor.shape[axis]]
        axis += 1
    return found


def _splits_rows(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call gives a number of pieces that follows from the first axis."""
    position = 1 if name == "unbind" else 2
    dim = args[position] if len(args) > position else kwargs.get("dim", 0)
    by_size = name == "split" and len(args) > 1 and isinstance(args[1], int)
    return (name == "unbind" or by_size) and dim == 0


def _has_bounds(index: Any) -> bool:
    """Return whether an index has a slice that a tensor starts or ends."""
    items = index if isinstance(index, tuple) else (index,)
    return any(isinstance(item, slice) and tensors_in(item) for item in items)


def _count_of_pieces(length: int, size: int) -> int:
    return max(1, -(-length // max(size, 1)))


def _count_of_chunks(length: int, chunks: int) -> int:
    return _count_of_pieces(length, -(-length // chunks)) if length else chunks


def _has_class_count(args: Any, kwargs: Any) -> bool:
    count = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
    return isinstance(count, int) and count > 0


def _is_python_value(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return not tensors_in(result)
    return isinstance(result, bool | int | float | complex | str | np.ndarray)
