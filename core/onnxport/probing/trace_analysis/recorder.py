"""Runs the model once, and notes each place where a value or a size becomes a Python object."""

from __future__ import annotations

import copy
import dis
import math
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import leaves_of, tensors_in
from onnxport._torch.tracer import Tracer, untraced
from onnxport.building.model.inference import seeded
from onnxport.building.model.location import (
    Location,
    call_site,
    is_user_code,
    locate,
    model_frames,
    module_names,
)
from onnxport.building.model.program import Program, to_tensor
from onnxport.exporting.rewrites.calls import call_name
from onnxport.probing.trace_analysis.conditions import SPLITS, Condition, ConditionLog
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin, joined
from onnxport.probing.trace_analysis.source import is_inside_try, nearby_constants, only_reports
from onnxport.probing.trace_analysis.tracked_sizes import tracked
from onnxport.spec import Feed

Overrides = Mapping[Hashable, Callable[[Any], Any]]
"""By the key of an escape, a function from the true value to the one that the model gets."""

_SIZE_READS = {"shape", "size", "numel", "nelement", "__len__"}
_RANK_READS = {"dim", "ndim", "ndimension"}
_MEMORY_READS = {"tolist", "numpy", "__array__", "__dlpack__"}
_SCALAR_READS = {"item", "__bool__", "__int__", "__float__", "__index__"}
"""Listed by name, because inside `torch.Tensor([t])` they run no operator that a mode can see."""
_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor", "asarray"}
_EQUALITIES = {"eq", "__eq__", "ne", "__ne__", "isin"}
_MAX_SOUGHT = 64
"""A larger tensor of integers is a table of positions, and no list of special values."""
_DATA_DEPENDENT_RANK = "its rank depends on values"
_MAX_OVERRIDES_PER_SITE = 64
"""An overridden condition would otherwise keep a `while` loop going for ever."""


@dataclass(frozen=True, eq=False)
class Escape:
    """A value of the input that left the graph."""

    key: Hashable
    """The call and the whole stack above it, which tells the callers of a helper apart."""
    location: Location
    call: str
    value: Any
    """The Python value, or None where the value became a constant tensor instead."""
    nearby_constants: frozenset[float]
    can_override: bool
    is_inside_try: bool
    """There, even an assert may choose a path."""

    @property
    def only_reports(self) -> bool:
        return not self.is_inside_try and only_reports(self.location)


@dataclass(frozen=True)
class Recording:
    escapes: Mapping[Hashable, Escape] = field(default_factory=dict)
    visits: Mapping[Hashable, int] = field(default_factory=dict)
    """How often each escape was reached."""
    conditions: Mapping[Hashable, Condition] = field(default_factory=dict)
    operators: Mapping[str, Location] = field(default_factory=dict)
    """The first place that uses each operator."""
    digests: tuple[int, ...] = ()
    """For each output, a hash of how it was computed. It does not depend on the input's values."""
    outputs: list[Origin] = field(default_factory=list)
    cost: int = 0
    error: Exception | None = None
    value_operators: frozenset[str] = frozenset()
    """The operators that are applied to values of the inputs."""
    python_floats: frozenset[float] = frozenset()
    """The floats that the model passes to torch, before an exporter rounds them to float32."""
    compared_integers: frozenset[int] = frozenset()
    """The integers that the model looks for among integers from its inputs."""
    compared_floats: frozenset[float] = frozenset()
    """The same among floats."""
    size_branches: frozenset[Hashable] = frozenset()
    """Where the model branches on a size that the tracer follows, keyed like escapes."""

    @property
    def raised_on_purpose(self) -> bool:
        """Whether the error came from a `raise` or `assert` of the model, or a check of torch."""
        if self.error is None or (last := self.error.__traceback__) is None:
            return False
        while last.tb_next:
            last = last.tb_next
        code = last.tb_frame.f_code
        is_check = (
            is_user_code(code.co_filename)
            or code.co_name in ("_assert", "_check_with")
            or not {"distributions", "testing"}.isdisjoint(Path(code.co_filename).parts)
        )
        return is_check and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def record(program: Program, feed: Feed, tracer: Tracer, overrides: Overrides) -> Recording:
    """Run the model as the `tracer` does, so that it takes the paths that it takes in an export."""
    flow = Dataflow(program)
    recorder = _Recorder(flow, module_names(program.model), tracer, overrides)
    digests, origins, error = list[int](), list[Origin](), None

    @contextmanager
    def recording() -> Iterator[None]:
        with recorder, flow:
            yield

    def forward(*tensors: torch.Tensor) -> None:
        for index, tensor in enumerate(tensors):
            flow.set(tensor, Origin(hash(("input", index)), from_values=True))
        outputs = program.inside(recording)(*tensors)
        with untraced():
            digests.extend(map(flow.digest, outputs))
            origins.extend(map(flow.origin, outputs))

    try:
        with torch.no_grad(), seeded(0), warnings.catch_warnings(action="ignore"):
            tensors = tuple(map(to_tensor, feed))
            tracer.trace(forward, tensors, list(program.parameters()))
    except Exception as raised:
        # The frames would keep all the model's intermediate tensors alive.
        with suppress(RuntimeError):
            traceback.clear_frames(raised.__traceback__)
        error = raised
    recorder.sizes.close()
    return Recording(
        recorder.escapes,
        recorder.visits,
        recorder.sizes.conditions,
        recorder.operators,
        tuple(digests),
        origins,
        flow.cost,
        error,
        frozenset(flow.value_operators),
        frozenset(recorder.python_floats),
        frozenset(recorder.compared_integers),
        frozenset(recorder.compared_floats),
        frozenset(recorder.sizes.branches),
    )


class _Recorder(TorchFunctionMode):
    """Sees each call of torch's Python API, and asks `flow` what its arguments came from."""

    def __init__(
        self, flow: Dataflow, names: dict[int, str], tracer: Tracer, overrides: Overrides
    ) -> None:
        super().__init__()
        self.flow, self.names, self.tracer, self.overrides = flow, names, tracer, overrides
        self.escapes: dict[Hashable, Escape] = {}
        self.visits = Counter[Hashable]()
        self.operators: dict[str, Location] = {}
        self.python_floats: set[float] = set()
        self.compared_integers: set[int] = set()
        self.compared_floats: set[float] = set()
        self.sizes = ConditionLog(flow, names)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.flow.start_call()
        with self.sizes.paused():
            result = func(*args, **kwargs)
        name, sources = call_name(func), tensors_in((args, kwargs))
        self.python_floats.update(n for n in leaves_of((args, kwargs)) if isinstance(n, float))
        if not sources:
            return result
        self._note_operators(name)
        origin = joined(map(self.flow.origin, sources))
        if name in _SIZE_READS:
            return self._size_read(name, origin, result)
        if name in SPLITS:
            self.sizes.note_split(name, args, kwargs)
        elif origin.from_sizes:
            self.sizes.note_call(name, args, origin, result)
        if origin.from_values and name in _EQUALITIES:
            self._note_compared_numbers(leaves_of((args, kwargs)))
        if origin.from_values:
            return self._call_on_values(name, args, kwargs, origin, result)
        return result

    def _note_operators(self, call: str) -> None:
        operators = self.flow.operators
        if operators and {call, *operators} - self.operators.keys():
            location = locate(model_frames(), self.names)
            for operator in (call, *operators):
                self.operators.setdefault(operator, location)

    def _note_compared_numbers(self, operands: list[Any]) -> None:
        tensors = tensors_in(operands)
        with untraced():
            if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
                numbers = (number for number in operands if type(number) in (int, float))
                self.compared_floats.update(filter(math.isfinite, numbers))
                return
            self.compared_integers.update(number for number in operands if type(number) is int)
            for tensor in tensors:
                origin = self.flow.origin(tensor)
                if not (origin.from_values or origin.from_sizes) and tensor.numel() <= _MAX_SOUGHT:
                    self.compared_integers.update(map(int, tensor.flatten().tolist()))

    def _size_read(self, name: str, origin: Origin, result: Any) -> Any:
        if self.tracer.sizes_are_tensors:
            # The length of a selection depends on values, so it counts as a value itself.
            for size in tensors_in(result):
                self.flow.add(
                    size, Origin(from_values=origin.data_dependent_shape, from_sizes=True)
                )
            return result
        if origin.data_dependent_shape:
            return self._escape(name, result, can_override=False)
        if origin.from_values:
            # `range()` and indexing use an int unseen, so each size may be out of sight at once.
            self.sizes.note_plain_numbers(result)
        return tracked(result, self.sizes)

    def _call_on_values(
        self, name: str, args: Any, kwargs: Any, origin: Origin, result: Any
    ) -> Any:
        """Note each way in which a call can take a value of the input out of the graph."""
        flow, is_selection = self.flow, origin.data_dependent_shape
        if name in _SCALAR_READS:
            scalars = tensors_in((args, kwargs))
        else:
            scalars = [tensor for tensor in flow.read_as_scalar if flow.origin(tensor).from_values]

        # It comes back as a Python value: `.item()`, `.numpy()`, `torch.equal()`, `if tensor:`.
        if name in _MEMORY_READS or (scalars and _is_python_value(result) and name != "__repr__"):
            return self._escape(name, result, can_override=not is_selection or bool(scalars))
        # It decides a rank: `.squeeze()` of a selection that may have one row, and then `.dim()`.
        if name == "squeeze" and is_selection and len(args) == 1 and not kwargs:
            flow.add(result, Origin(marks=frozenset([_DATA_DEPENDENT_RANK])))
        elif name in _RANK_READS and _DATA_DEPENDENT_RANK in origin.marks:
            return self._escape(name, result, can_override=True)

        # It is assigned to `.data`, or decides how often a loop over a selection runs.
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if name == "set data" or (name == "unbind" and is_selection and dim == 0):
            self._escape(name, None, can_override=False)
        # It is copied into a new tensor, which a trace takes for a constant.
        elif name in _CONSTRUCTORS:
            data = kwargs.get("data", args[1 if name == "new_tensor" else 0] if args else None)
            copied = joined(map(flow.origin, tensors_in(data)))
            if copied.from_values and not (name.startswith("as") and torch.is_tensor(data)):
                self._frozen(name, result, copied)
        # With a given number of classes, `one_hot` reads its input only to check it.
        elif scalars and not (name == "one_hot" and _has_class_count(args, kwargs)):
            self._used_as_number(name, args[0] if result is None else result, scalars)
        return result

    def _used_as_number(self, name: str, result: Any, scalars: list[torch.Tensor]) -> None:
        """A tensor stood where an operator takes a number. The tracer follows only some."""
        origin = joined(map(self.flow.origin, scalars))
        may_be_length = any(not scalar.is_floating_point() for scalar in scalars)
        added = Origin(from_values=True, data_dependent_shape=may_be_length, marks=origin.marks)
        for tensor in tensors_in(result):
            self.flow.add(tensor, added)
            if not all(self.tracer.follows(tensor, scalar) for scalar in scalars):
                self._frozen(name, tensor, origin)

    def _frozen(self, name: str, result: Any, origin: Origin) -> None:
        """The graph holds `result` as a constant. It is marked, to see if it reaches an output."""
        key = name, call_site()
        self._escape(name, None, can_override=True)
        for tensor in tensors_in(result):
            self.flow.add(tensor, Origin(from_values=True, marks=origin.marks | {key}))

    def _escape(self, name: str, value: Any, can_override: bool) -> Any:
        """Note the escape, and return the value that the model is to get."""
        key = name, call_site()
        if key not in self.escapes:
            frames = model_frames()
            self.escapes[key] = Escape(
                key,
                locate(frames, self.names),
                name,
                copy.copy(value) if _is_python_value(value) else None,
                frozenset(() if isinstance(value, bool) else nearby_constants(frames[:3])),
                can_override,
                any(map(is_inside_try, frames)),
            )
        self.visits[key] += 1
        if key in self.overrides and self.visits[key] <= _MAX_OVERRIDES_PER_SITE:
            return self.overrides[key](value)
        return value


def _has_class_count(args: Any, kwargs: Any) -> bool:
    count = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
    return isinstance(count, int) and count > 0


def _is_python_value(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return not tensors_in(result)
    return isinstance(result, bool | int | float | complex | str | np.ndarray)
