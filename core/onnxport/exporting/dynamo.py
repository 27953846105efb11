"""The dynamo exporter: slower, and from opset 18, but it fails rather than freeze a value."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.overrides import TorchFunctionMode

from onnxport.building.model.arrays import to_tensor
from onnxport.building.model.location import model_frames
from onnxport.errors import ExportError, brief
from onnxport.exporting.base import Request, Unsupported
from onnxport.exporting.rewrites.calls import call_name
from onnxport.graph import store

OLDEST_OPSET = 18
NEWEST_OPSET = 23


def export(request: Request, path: Path, strict: bool) -> None:
    """`strict` reads the model's bytecode, which also follows NumPy, `len()` and `float()`."""
    try:
        converted = torch.onnx.export(
            capture(request, strict),
            opset_version=request.opset,
            input_names=list(request.plan.names),
            output_names=list(request.program.signature.outputs.values()),
            optimize=False,
            verbose=False,
        )
        assert converted is not None
        model = _plain(converted.model)
    except Exception as error:
        raise _translated(error) from error
    store.save(model, path)


def capture(request: Request, strict: bool) -> torch.export.ExportedProgram:
    """Not left to `torch.onnx.export`, which settles for the first capture, even a frozen one."""
    from torch.export import _patches
    from torch.fx.experimental import _config
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    program, rewrites = request.program, request.program.around

    @contextmanager
    def around() -> Iterator[None]:
        assert rewrites is not None
        with _Replay(request.harmless), rewrites():
            yield

    shapes = tuple(
        {index: torch.export.Dim.AUTO for index, dim in enumerate(shape) if isinstance(dim, str)}
        for shape in request.plan.declared_shapes()
    )
    program.around = None if strict else around
    with ExitStack() as stack:
        stack.callback(setattr, program, "around", rewrites)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("default"))
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        if any(shapes):  # or recurrent layers are unrolled at the traced length
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        return set_onnx_exporting_flag(torch.export.export)(
            program, tuple(map(to_tensor, request.feed)), dynamic_shapes=(shapes,), strict=strict
        )


class _Replay(TorchFunctionMode):
    """Answers checks and logging with the values that they really saw, so they stop no capture."""

    def __init__(self, values: Mapping[tuple[str, int, str], Any]) -> None:
        super().__init__()
        self.values = values
        self.calls = {call for _, _, call in values}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := call_name(func)) in self.calls and (frames := model_frames()):
            key = (frames[0].f_code.co_filename, frames[0].f_lineno, name)
            if key in self.values:
                return copy.copy(self.values[key])
        return func(*args, **(kwargs or {}))


def _plain(model: Any) -> onnx.ModelProto:
    from onnxscript import ir, optimizer

    optimizer.inline(model)
    optimizer.remove_unused_nodes(model)
    for node in model.graph.all_nodes():
        node.doc_string = node.metadata_props.get("pkg.torch.onnx.stack_trace")
    return ir.to_proto(model)


def _translated(error: Exception) -> ExportError:
    cause: BaseException = error
    while True:
        if found := re.search(
            r"No ONNX function found for <\w+\(op='\w+\.(\w+)", str(cause)[:3000]
        ):
            return Unsupported(found[1])
        if cause.__cause__ is None:
            return ExportError(brief(cause))
        cause = cause.__cause__
