"""The TorchScript exporter: fast, and true to old opsets, but it freezes whatever Python sees."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from onnx.numpy_helper import from_array

from onnxport.building.model.arrays import to_array, to_tensor
from onnxport.errors import ExportError, brief
from onnxport.exporting import symbolics
from onnxport.exporting.base import Request, Unsupported
from onnxport.graph import store

NEWEST_OPSET = 20


def export(request: Request, path: Path) -> None:
    if request.opset > NEWEST_OPSET:
        raise ExportError(f"It writes no opset above {NEWEST_OPSET}.")
    plan = request.plan
    axes = {
        name: {index: dim for index, dim in enumerate(shape) if isinstance(dim, str)}
        for name, shape in zip(plan.names, plan.declared_shapes(), strict=True)
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), symbolics.registered(request.opset), _weights_caught() as weights:
        try:
            torch.onnx.export(
                _exportable(request),
                tuple(map(to_tensor, request.feed)),
                str(path),
                dynamo=False,
                export_params=False,
                opset_version=request.opset,
                input_names=list(plan.names),
                output_names=list(request.program.signature.outputs.values()),
                dynamic_axes=axes,
                verbose=request.with_sources,
            )
        except OSError:
            raise
        except Exception as error:
            raise _translated(error) from error
    model = store.load(path)
    inputs = list(model.graph.input)
    del model.graph.input[:]
    model.graph.input.extend(value for value in inputs if value.name not in weights)
    names = [value.name for value in inputs if value.name in weights]
    store.save(model, path, (from_array(to_array(weights.pop(name)), name) for name in names))


@contextmanager
def _weights_caught() -> Iterator[dict[str, torch.Tensor]]:
    """The weights as the exporter has folded them. To write them, it would make three copies."""
    from torch.onnx._internal.torchscript_exporter import utils

    weights: dict[str, torch.Tensor] = {}
    to_graph = utils._model_to_graph

    def catching(*args: Any, **kwargs: Any) -> Any:
        result = to_graph(*args, **kwargs)
        weights.update(result[1])
        return result

    with patch.object(utils, "_model_to_graph", catching):
        yield weights


def _exportable(request: Request) -> torch.nn.Module:
    """The exporter's own tracing cannot enter a scripted part, and `jit.trace` can."""
    program = request.program
    if not any(isinstance(module, torch.jit.ScriptModule) for module in program.modules()):
        return program
    # torch 2.16 has it under this name alone.
    return torch.jit._trace.trace(program, tuple(map(to_tensor, request.feed)), check_trace=False)


def _translated(error: Exception) -> ExportError:
    if isinstance(error, Unsupported):
        return Unsupported(error.operator, error.first_opset)
    text = str(error)[:3000]
    operator = re.search(r"operator '?(?:\w+::)?(\w+)", text)
    if operator and re.search("not supported|Unsupported|unrecognized", text):
        added = re.search(r"(?:added in version|try opset version) (\d+)", text)
        return Unsupported(operator[1], int(added[1]) if added else None)
    return ExportError(brief(error))


def trace(
    function: Callable[..., object], tensors: tuple[torch.Tensor, ...], model: torch.nn.Module
) -> None:
    """Run a function as `export` would, without building an ONNX graph."""
    from torch.onnx._internal.torchscript_exporter._globals import GLOBALS

    before, GLOBALS.in_onnx_export = GLOBALS.in_onnx_export, True
    try:
        torch._C._create_graph_by_tracing(
            lambda *values: (function(*values[: len(tensors)]), values[0])[1],
            (*tensors, *model.parameters()),  # a tensor that needs a gradient cannot be a constant
            lambda _: "",
            False,
            False,
        )
    finally:
        GLOBALS.in_onnx_export = before


def follows(result: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether the trace records that one call's `result` was computed from `source`."""
    value_of = torch._C._get_value_trace  # type: ignore[attr-defined]
    try:
        wanted, frontier = value_of(source).unique(), [value_of(result)]
    except RuntimeError:
        return False
    for _ in range(12):
        if any(value.unique() == wanted for value in frontier):
            return True
        parents = {v.unique(): v for value in frontier for v in value.node().inputs()}
        frontier = list(parents.values())
    return False
