"""The TorchScript exporter: fast, and good for old opsets, but it freezes what Python reads."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from onnxport._torch.lookup import optional, required
from onnxport._torch.tracer import is_scripted
from onnxport.building.model.program import as_array, to_tensor
from onnxport.errors import ExportError, brief
from onnxport.exporting.protocol import (
    Exporter,
    ExportStrategy,
    FailedExport,
    Request,
    UnsupportedOperator,
)
from onnxport.exporting.torchscript.aliasing import writes_through_views_kept
from onnxport.exporting.torchscript.symbolics import SYMBOLICS
from onnxport.exporting.torchscript.tracer import TorchScriptTracer
from onnxport.graph import store
from onnxport.options import DEFAULT_OPSET

_NEWEST_OPSET = 20
_TRACER = TorchScriptTracer()


@dataclass(frozen=True)
class TorchScriptExporter(Exporter):
    name: str = "torchscript"
    title: str = "TorchScript"
    oldest_opset: int = 7
    tracer: TorchScriptTracer = _TRACER
    freezes_values: bool = True
    runs_in_child: bool = True
    """Its C++ passes crash on some large graphs, such as that of torchvision's MViT."""

    def is_available(self) -> bool:
        return (
            "dynamo" in inspect.signature(torch.onnx.export).parameters
            and hasattr(_utils(), "_model_to_graph")
            and self.tracer.is_available()
        )

    def strategies(self, opset: int, is_required: bool) -> list[ExportStrategy]:
        return [ExportStrategy(self, opset)]

    def retries(self, failure: FailedExport, avoids_operators: bool) -> list[ExportStrategy]:
        failed, error = failure.strategy, failure.error
        if isinstance(error, UnsupportedOperator) and error.first_opset:
            opset = error.first_opset
        else:
            # Old opsets lack more than whole operators: dtypes, attributes, sizes as inputs. And a
            # forbidden operator may be one that only the older opsets need.
            opset = max(failed.opset, _NEWEST_OPSET if avoids_operators else DEFAULT_OPSET)
        return [
            replace(failed, opset=opset),
            *([replace(failed, rewrites=False)] if failure.used_rewrites else []),
        ]

    def export(self, request: Request, strategy: ExportStrategy, path: Path) -> None:
        if strategy.opset > _NEWEST_OPSET:
            raise ExportError(f"It writes no opset above {_NEWEST_OPSET}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            weights = _export_without_weights(request, strategy.opset, path)
        except OSError:
            raise
        except Exception as error:
            raise _translated(error) from error
        # The weights are inputs of that graph. They become initializers, one at a time.
        model = store.load(path)
        inputs = list(model.graph.input)
        del model.graph.input[:]
        model.graph.input.extend(value for value in inputs if value.name not in weights)
        names = [value.name for value in inputs if value.name in weights]
        arrays = ((name, as_array(weights.pop(name).contiguous())) for name in names)
        store.save_with_arrays(model, path, arrays)


def _export_without_weights(request: Request, opset: int, path: Path) -> dict[str, torch.Tensor]:
    """Write the graph with its weights as inputs, and return those weights after folding.

    Left to write the weights itself, the exporter would hold three more copies of them.
    """
    program, plan = request.program.inside(writes_through_views_kept), request.plan
    dynamic_axes = {
        name: {index: dim for index, dim in enumerate(shape) if isinstance(dim, str)}
        for name, shape in zip(plan.names, plan.declared_shapes(), strict=True)
    }
    inputs = tuple(map(to_tensor, request.example))
    with torch.no_grad(), _TRACER.running(), _with_symbolics(opset), _keeping_weights() as weights:
        model: nn.Module = program
        if any(map(is_scripted, program.modules())):
            # The exporter's own tracing cannot enter a scripted submodule, and `jit.trace` can.
            trace = required("torch.jit._trace:trace", "torch.jit:trace")
            model = trace(program, inputs, check_trace=False)
        torch.onnx.export(
            model,
            inputs,
            str(path),
            dynamo=False,
            export_params=False,
            opset_version=opset,
            input_names=list(plan.names),
            output_names=program.output_names,
            dynamic_axes=dynamic_axes,
            verbose=request.with_sources,
        )
    return weights


@contextmanager
def _keeping_weights() -> Iterator[dict[str, torch.Tensor]]:
    """Yield a dict that the exporter fills with the folded weights of its graph."""
    weights: dict[str, torch.Tensor] = {}
    to_graph = _utils()._model_to_graph

    def keeping(*args: Any, **kwargs: Any) -> Any:
        result = to_graph(*args, **kwargs)
        weights.update(result[1])
        return result

    with patch.object(_utils(), "_model_to_graph", keeping):
        yield weights


@contextmanager
def _with_symbolics(opset: int) -> Iterator[None]:
    utils = _utils()
    with ExitStack() as stack:
        for name, symbolic in SYMBOLICS.items():
            utils.register_custom_op_symbolic(name, symbolic, opset)
            stack.callback(utils.unregister_custom_op_symbolic, name, opset)
        yield


def _utils() -> Any:
    # The exporter moved to its private package in torch 2.9.
    return optional("torch.onnx._internal.torchscript_exporter.utils:", "torch.onnx.utils:")


def _translated(error: Exception) -> ExportError:
    if isinstance(error, UnsupportedOperator):
        return UnsupportedOperator(error.operator, error.first_opset)
    text = str(error)[:3000]
    operator = re.search(r"operator '?(?:\w+::)?(\w+)", text)
    if operator and re.search("not supported|Unsupported|unrecognized", text):
        added = re.search(r"(?:added in version|try opset version) (\d+)", text)
        return UnsupportedOperator(operator[1], int(added[1]) if added else None)
    return ExportError(brief(error))
