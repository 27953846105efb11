"""The `torch.export` exporter: slower, and from opset 18, but it never freezes a value."""

from __future__ import annotations

import copy
import operator
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxport._torch import capture, dynamo_exporter
from onnxport._torch.control_flow import control_flow_as_operators
from onnxport._torch.guards import Guard, size_guards
from onnxport._torch.tracer import Tracer
from onnxport.building.model.location import model_frames
from onnxport.building.model.program import Program, to_tensor
from onnxport.errors import ExportError, brief
from onnxport.exporting import primitives
from onnxport.exporting.protocol import (
    MODULE_LINE,
    Exporter,
    ExportStrategy,
    FailedExport,
    HarmlessValues,
    Request,
    UnsupportedOperator,
)
from onnxport.exporting.rewrites.calls import call_name
from onnxport.graph import store

OLDEST_OPSET = 18
"""It builds every graph at this opset or a newer one. Few graphs can be converted to an older."""
_NEWEST_OPSET = 23
_RECORDED_AS: dict[str, tuple[str, Any]] = {
    "__int__": ("item", int),
    "__float__": ("item", float),
    "__format__": ("item", str),
    "__len__": ("size", int),
}
"""For the calls that the analysis replaces in order to follow their result, those that it makes."""
_TRACER = capture.CaptureTracer()


@dataclass(frozen=True)
class DynamoExporter(Exporter):
    name: str = "dynamo"
    title: str = "torch.export"
    oldest_opset: int = OLDEST_OPSET
    tracer: Tracer = _TRACER
    freezes_values: bool = False
    runs_in_child: bool = False
    """Its imports take seconds, and a child process would pay for them on every attempt."""

    def is_available(self) -> bool:
        return True

    def strategies(self, opset: int, is_required: bool) -> list[ExportStrategy]:
        native = max(opset, OLDEST_OPSET)
        opsets = dict.fromkeys([opset, native] if is_required else [native])
        # The strict capture is slower, but it also follows NumPy, `len()` and `float()`.
        return [
            ExportStrategy(self, number, strict) for number in opsets for strict in (False, True)
        ]

    def retries(self, failure: FailedExport, avoids_operators: bool) -> list[ExportStrategy]:
        # It writes some operators even at opsets that lack them, which the checker then reports.
        is_too_old = failure.error is not None and "No Op registered" in failure.error.message
        return [replace(failure.strategy, opset=_NEWEST_OPSET)] if is_too_old else []

    def export(self, request: Request, strategy: ExportStrategy, path: Path) -> list[Guard] | None:
        try:
            program = captured(request, strategy.strict)
            guards = size_guards(program, request.plan.declared_shapes())
            _remove_unused_checks(program)
            with (
                control_flow_as_operators(),  # An LSTM is decomposed into a while_loop.
                dynamo_exporter.counting_outputs(),
                dynamo_exporter.listing_operators_once(),
                dynamo_exporter.reusing_translations(),
            ):
                converted = torch.onnx.export(
                    program,
                    dynamo=True,
                    opset_version=strategy.opset,
                    input_names=list(request.plan.names),
                    output_names=request.program.output_names,
                    custom_translation_table={
                        operator.floordiv: _floor_divide_sizes,
                        **primitives.TRANSLATIONS,
                    },
                    optimize=False,
                    verbose=False,
                )
            assert converted is not None
            model = converted.model
            _inline(model)
            store.save_ir(model, path)
        except OSError:
            raise
        except Exception as error:
            raise _translated(error) from error
        return guards


def captured(request: Request, strict: bool) -> torch.export.ExportedProgram:
    """Capture the model with `torch.export`.

    That is not left to `torch.onnx.export`, which accepts even a capture with a frozen axis.
    """
    program = request.program
    if strict:
        # The bytecode capture cannot enter function modes, so it gets no rewrites and no replay.
        program = Program(program.model, program.signature)
    else:
        program = program.inside(partial(_Replay, request.harmless_values))
    shapes = tuple(
        {index: torch.export.Dim.AUTO for index, dim in enumerate(shape) if isinstance(dim, str)}
        for shape in request.plan.declared_shapes()
    )
    inputs = tuple(map(to_tensor, request.example))
    with torch.no_grad(), torch.compiler.set_stance("default"), capture.for_onnx(any(shapes)):
        return torch.export.export(program, inputs, dynamic_shapes=(shapes,), strict=strict)


class _Replay(TorchFunctionMode):
    """Gives checks and log calls their values from a real run, so that they stop no capture."""

    def __init__(self, values: HarmlessValues) -> None:
        super().__init__()
        self.values = values
        calls = {call for _, _, call in values}
        self.calls = calls | {name for name, (call, _) in _RECORDED_AS.items() if call in calls}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := call_name(func)) in self.calls and (frames := model_frames()):
            line = frames[0].f_code.co_filename, frames[0].f_lineno
            for call, convert in [(name, copy.copy), *filter(None, [_RECORDED_AS.get(name)])]:
                if (*line, call) in self.values:
                    return convert(self.values[*line, call])
        if name == "tolist" and any(isinstance(size, torch.SymInt) for size in args[0].shape):
            # The capture would go on making items until the memory is full.
            raise ExportError("tolist() is called on a tensor whose length is not fixed.")
        return func(*args, **(kwargs or {}))


def _floor_divide_sizes(dividend: Any, divisor: Any) -> Any:
    """Round down, as `-(-size // 8)` needs. The exporter's own translation rounds towards zero."""
    from onnxscript import opset18

    return opset18.Div(opset18.Sub(dividend, opset18.Mod(dividend, divisor)), divisor)


def _remove_unused_checks(program: torch.export.ExportedProgram) -> None:
    """Remove the checks of torch.distributions, whose operator has no translation.

    Each check's answer was replayed, so nothing uses the operator's result.
    """
    for node in list(program.graph.nodes):
        if "_is_all_true" in str(node.target) and not node.users:
            program.graph.erase_node(node)
    program.graph_module.recompile()


def _inline(model: Any) -> None:
    """Inline the local functions, and put each node's stack trace in its doc string."""
    from onnxscript import optimizer

    optimizer.inline(model)
    optimizer.remove_unused_nodes(model)
    for node in model.graph.all_nodes():
        stack = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
        # The scopes are the program, the model, each module in it, and last the node itself.
        scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        module = scopes[-2].partition(".")[2] if len(scopes) > 2 else ""
        node.doc_string = f"{stack}\n{MODULE_LINE}{module}"


def _translated(error: BaseException) -> ExportError:
    """Return the error that matters, which the exporter wraps in several of its own."""
    missing = re.search(r"No ONNX function found for <\w+\(op='\w+\.(\w+)", str(error)[:3000])
    if missing:
        return UnsupportedOperator(missing[1])
    return _translated(error.__cause__) if error.__cause__ else ExportError(brief(error))
