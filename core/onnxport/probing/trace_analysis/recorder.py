"""Runs the model once and notes each place where a value or a size becomes a Python object."""

from __future__ import annotations

import copy
import dis
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import tensors_in, untraced
from onnxport.building.model.arrays import to_tensor
from onnxport.building.model.location import (
    Location,
    is_users,
    locate,
    model_frames,
    module_names,
    position,
)
from onnxport.building.model.program import Program
from onnxport.building.model.randomness import seeded
from onnxport.exporting import torchscript
from onnxport.exporting.rewrites.calls import call_name
from onnxport.probing.trace_analysis.conditions import SizeLog
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin, joined
from onnxport.probing.trace_analysis.source import is_inside_try, only_reports, thresholds
from onnxport.spec import Feed

Forgeries = Mapping[Hashable, Callable[[Any], Any]]
_SIZE_READS = {"shape", "size", "numel", "nelement", "__len__"}
_MEMORY_READS = {"tolist", "numpy", "__array__", "__dlpack__"}
_SCALAR_READS = {"item", "__bool__", "__int__", "__float__", "__index__"}
"""Inside `torch.Tensor([t])` these run no operator that a mode can see."""
_LITERALS = {"tensor", "as_tensor", "new_tensor", "asarray"}
_CHECKERS = re.compile(r"/(distributions|testing)/|:(_assert|_check_with)$")
_ANY_RANK = "its rank depends on values"
_FORGE_LIMIT = 64
"""A forged condition would keep a `while` loop going for ever."""


@dataclass(frozen=True, eq=False)
class Escape:
    """A value of the input that left the graph. `key` tells the callers of a helper apart."""

    key: Hashable
    location: Location
    call: str
    value: Any
    thresholds: frozenset[float]
    can_forge: bool
    is_caught: bool
    """It is inside a `try`, where even an assert may choose a path."""

    @property
    def only_reports(self) -> bool:
        return not self.is_caught and only_reports(self.location)


@dataclass
class Run:
    escapes: dict[Hashable, Escape] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)
    sizes: SizeLog = field(default_factory=SizeLog)
    operators: dict[str, Location] = field(default_factory=dict)
    """The first place that uses each operator."""
    digests: tuple[int, ...] = ()
    outputs: list[Origin] = field(default_factory=list)
    cost: int = 0
    error: Exception | None = None

    @property
    def raised_on_purpose(self) -> bool:
        """Whether the error came from a `raise` or an `assert` of the model."""
        if self.error is None or (last := self.error.__traceback__) is None:
            return False
        while last.tb_next:
            last = last.tb_next
        code = last.tb_frame.f_code
        is_check = is_users(code.co_filename) or bool(
            _CHECKERS.search(f"{code.co_filename}:{code.co_name}")
        )
        return is_check and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def watch(program: Program, feed: Feed, traced: bool, forged: Forgeries | None = None) -> Run:
    """Inside a trace, the model takes the paths that it takes for export, and sizes are tensors."""
    run, flow = Run(), Dataflow(program)
    watcher = _Watcher(run, flow, module_names(program.model), traced, forged or {})
    rewrites = program.around

    @contextmanager
    def around() -> Iterator[None]:
        assert rewrites is not None
        with watcher, flow, rewrites():
            yield

    def forward(*tensors: torch.Tensor) -> None:
        for index, tensor in enumerate(tensors):
            flow.set(tensor, Origin(hash(("input", index)), value=True))
        outputs = program(*tensors)
        with untraced():
            run.digests = tuple(map(flow.digest, outputs))
            run.outputs = list(map(flow.origin, outputs))

    program.around = around
    try:
        with torch.no_grad(), seeded(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = tuple(map(to_tensor, feed))
            torchscript.trace(forward, tensors, program) if traced else forward(*tensors)
    except Exception as error:
        with suppress(RuntimeError):
            traceback.clear_frames(error.__traceback__)
        run.error = error
    finally:
        program.around = rewrites
    run.cost = flow.cost
    return run


class _Watcher(TorchFunctionMode):
    def __init__(
        self, run: Run, flow: Dataflow, names: dict[int, str], traced: bool, forged: Forgeries
    ) -> None:
        super().__init__()
        self.run, self.flow, self.names, self.traced, self.forged = run, flow, names, traced, forged

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.flow.read_as_scalar.clear()
        self.flow.operators.clear()
        result = func(*args, **(kwargs or {}))
        name, sources = call_name(func), tensors_in((args, kwargs))
        if not sources:
            return result
        if self.flow.operators and {name, *self.flow.operators} - self.run.operators.keys():
            location = locate(model_frames(), self.names)
            for operator in (name, *self.flow.operators):
                self.run.operators.setdefault(operator, location)
        origin = joined(map(self.flow.origin, sources))
        if name in _SIZE_READS:
            return self._size_read(name, args[0], origin, result)
        if origin.size or name in ("unbind", "split", "chunk"):
            self.run.sizes.note_call(name, args, kwargs or {}, origin, result, self)
        if not origin.value:
            return result
        scalars = [t for t in self.flow.read_as_scalar if self.flow.origin(t).value]
        scalars = sources if name in _SCALAR_READS else scalars
        if name in _MEMORY_READS or (scalars and _is_python_value(result) and name != "__repr__"):
            return self._escape(name, result, can_forge=not origin.ragged or bool(scalars))
        if name == "squeeze" and origin.ragged and len(args) == 1 and not kwargs:
            self.flow.add(result, Origin(marks=frozenset([_ANY_RANK])))
        elif name in ("dim", "ndim", "ndimension") and _ANY_RANK in origin.marks:
            return self._escape(name, result, can_forge=True)
        if name == "set data" or (name == "unbind" and origin.ragged and _dim(args, kwargs) == 0):
            self._escape(name, None, can_forge=False)
        elif name in _LITERALS:
            data = (kwargs or {}).get("data", args[name == "new_tensor"] if args else None)
            copied = joined(map(self.flow.origin, tensors_in(data)))
            if copied.value and not (name.startswith("as") and torch.is_tensor(data)):
                self._frozen(name, result, copied)
        elif scalars:
            self._used_as_argument(name, args[0] if result is None else result, scalars)
        return result

    def _size_read(self, name: str, tensor: torch.Tensor, origin: Origin, result: Any) -> Any:
        for size in tensors_in(result):
            self.flow.add(size, Origin(value=origin.ragged, size=True))
        if not self.traced and origin.ragged:
            return self._escape(name, result, can_forge=False)
        if not self.traced and origin.value:
            self.run.sizes.note_escape(result, self)
        return result

    def _used_as_argument(self, name: str, result: Any, scalars: list[torch.Tensor]) -> None:
        """A tensor stood where an operator takes a number. The tracer follows only some."""
        origin = joined(map(self.flow.origin, scalars))
        is_length = any(not scalar.is_floating_point() for scalar in scalars)
        for tensor in tensors_in(result):
            self.flow.add(tensor, Origin(value=True, ragged=is_length, marks=origin.marks))
            if self.traced and not all(torchscript.follows(tensor, scalar) for scalar in scalars):
                self._frozen(name, tensor, origin)

    def _frozen(self, name: str, result: Any, origin: Origin) -> None:
        """The graph holds `result` as a constant, which is a fault if it reaches an output."""
        key = self.site(name)
        self._escape(name, None, can_forge=True)
        for tensor in tensors_in(result):
            self.flow.add(tensor, Origin(value=True, marks=origin.marks | {key}))

    def site(self, name: str) -> Hashable:
        return name, *((frame.f_code, position(frame)) for frame in model_frames())

    def here(self) -> Location:
        return locate(model_frames(), self.names)

    def _escape(self, name: str, value: Any, can_forge: bool) -> Any:
        key = self.site(name)
        if key not in self.run.escapes:
            near = frozenset(() if isinstance(value, bool) else thresholds(model_frames()[:3]))
            is_caught = any(map(is_inside_try, model_frames()))
            kept = copy.copy(value) if _is_python_value(value) else None
            self.run.escapes[key] = Escape(key, self.here(), name, kept, near, can_forge, is_caught)
        self.run.counts[key] += 1
        if key in self.forged and self.run.counts[key] <= _FORGE_LIMIT:
            return self.forged[key](value)
        return value


def _is_python_value(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return not tensors_in(result)
    return isinstance(result, bool | int | float | complex | str | np.ndarray)


def _dim(args: Any, kwargs: Any) -> int:
    return args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
