"""Loads and calls a target inside its child process. `TargetProcess` is the parent's side."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from onnxport._support import children, context
from onnxport._support.arrays import as_real
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.graph import interface, store
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed
from onnxport.runtimes.targets.base import Int8Scheme, TargetRuntime, broken_target, load_target
from onnxport.spec import Array

_OLDEST_OPSET = 7
_LONGEST_REASON = 300


@dataclass(frozen=True)
class TargetInfo:
    description: str
    int8: Int8Scheme
    default_precision: str
    why_not_run: str
    newest_opset: int


@dataclass
class _State:
    target: TargetRuntime
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()

    def named(self, arrays: Sequence[Array]) -> dict[str, Array]:
        # `order` keeps a scalar a scalar, which `ascontiguousarray` would not.
        plain = (np.asarray(as_real(array), order="C") for array in arrays)
        return dict(zip(self.inputs, plain, strict=True))


_state: _State


def load() -> None:
    """Do nothing. The call imports this module, which is most of the time that a start takes."""


def start(name: str, threads: int) -> TargetInfo:
    """Start the target in this process, and return what it can do."""
    global _state
    target = load_target(name)
    target.threads = threads
    try:
        with context.recording(context.RunContext(children.send)):
            description = str(target.start())
    except OnnxportError:
        raise
    except Exception as error:
        raise broken_target(name, brief(error)) from error
    _state = _State(target)
    with tempfile.TemporaryDirectory() as folder:
        opset = _newest_opset(name, Path(folder))
    return TargetInfo(description, target.INT8, target.default_precision, target.why_not_run, opset)


def activate(path: Path, at_default_precision: bool) -> None:
    model = store.load(path, weights=False)
    _state.inputs = [info.name for info in interface.inputs_of(model)]
    _state.outputs = [value.name for value in model.graph.output]
    del model
    _state.target.at_default_precision = at_default_precision
    try:
        _state.target.activate(path)
    except (InputError, CannotLoad):
        raise
    except Exception as error:
        raise CannotLoad(_reason(error)) from error


def infer(inputs: Sequence[Array]) -> list[Array]:
    try:
        outputs = list(map(np.array, _state.target.infer(_state.named(inputs), _state.outputs)))
    except Exception as error:
        raise InferenceFailed(_reason(error)) from error
    if len(outputs) != len(_state.outputs):
        raise InferenceFailed(f"it gives {len(outputs)} outputs, not {len(_state.outputs)}")
    return outputs


def time_calls(inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
    named, times, total = _state.named(inputs), list[float](), 0.0
    try:
        while total < seconds or len(times) < fewest:
            times.append(max(_state.target.time_call(named, _state.outputs), 1e-7))
            # The clock of a call may leave out much of what it takes.
            total += max(times[-1], 1e-4)
    except Exception as error:
        raise InferenceFailed(_reason(error)) from error
    return times


def deactivate() -> None:
    _state.target.deactivate()


def _newest_opset(name: str, folder: Path) -> int:
    """Return the newest opset that the target loads, by trying each.

    A trial file has the oldest IR version that its opset allows, as our files have.
    """
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 4]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "opset", [x], [y])
    reason = ""
    for opset in range(onnx.defs.onnx_opset_version(), _OLDEST_OPSET - 1, -1):
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        interface.lower_requirements(model)
        onnx.save(model, folder / "opset.onnx")
        try:
            activate(folder / "opset.onnx", at_default_precision=False)
        except CannotLoad as error:
            reason = error.message
            continue
        deactivate()
        return opset
    raise broken_target(name, f"it loads no file at all ({reason}).")


def _reason(error: Exception) -> str:
    """Return a runtime's message without the C++ paths and the rethrows that make up most of it."""
    text = " ".join(str(error)[:8000].split())
    for noise in (
        r"Exception from \S+:",
        r"Check '.*?' failed at \S+:",
        r"OpenCV\([\d.a-z-]+\) \S+: error: \(-?\d+:[^)]*\)",
        r"\[ONNXRuntimeError\] : \d+ : \w+ :( Load model from \S+ failed:)?",
        r"/onnxruntime_src/\S+ (.*? was false\.|[^(]*\(.*?\)( const)?)",
        r"FrontEnd API failed with \w+:?|Model wasn't fully converted\.",
        r"Failed operations detailed log:|While validating .*?(?=: [A-Z])|in function '.*?' >",
        r"To facilitate the conversion of unsupported operations.*",
    ):
        text = re.sub(noise, "", text)
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."
