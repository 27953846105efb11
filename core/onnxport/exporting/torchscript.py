"""The TorchScript exporter: fast, and good for old opsets, but it freezes what Python reads."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from onnxport._torch import legacy_exporter
from onnxport.building.model.arrays import as_array, to_tensor
from onnxport.errors import ExportError, brief
from onnxport.exporting import primitives
from onnxport.exporting.protocol import ExportStrategy, Failure, Request, UnsupportedOperator
from onnxport.exporting.symbolics import SYMBOLICS
from onnxport.graph import store
from onnxport.options import DEFAULT_OPSET, Options

_NEWEST_OPSET = 20


@dataclass(frozen=True)
class TorchScriptExporter:
    name: str = "torchscript"
    traces: bool = True
    runs_in_child: bool = True
    """Its C++ passes crash on some large graphs, such as that of torchvision's MViT."""

    def is_available(self) -> bool:
        return legacy_exporter.is_available()

    def strategies(self, opset: int, is_required: bool) -> list[ExportStrategy]:
        return [ExportStrategy(self, opset)]

    def retries(self, failure: Failure, options: Options) -> list[ExportStrategy]:
        failed, error = failure.strategy, failure.error
        if isinstance(error, UnsupportedOperator) and error.first_opset:
            opset = error.first_opset
        else:
            # Old opsets lack more than whole operators: dtypes, attributes, sizes as inputs. And a
            # forbidden operator may be one that only the older opsets need.
            opset = max(failed.opset, _NEWEST_OPSET if options.forbid_op else DEFAULT_OPSET)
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
    program, plan = request.program, request.plan
    dynamic_axes = {
        name: {index: dim for index, dim in enumerate(shape) if isinstance(dim, str)}
        for name, shape in zip(plan.names, plan.declared_shapes(), strict=True)
    }
    with torch.no_grad(), legacy_exporter.translating(SYMBOLICS | primitives.SYMBOLICS, opset):
        return legacy_exporter.export(
            program,
            tuple(map(to_tensor, request.example)),
            path,
            opset_version=opset,
            input_names=list(plan.names),
            output_names=program.output_names,
            dynamic_axes=dynamic_axes,
            verbose=request.with_sources,
        )


def _translated(error: Exception) -> ExportError:
    if isinstance(error, UnsupportedOperator):
        return UnsupportedOperator(error.operator, error.first_opset)
    text = str(error)[:3000]
    operator = re.search(r"operator '?(?:\w+::)?(\w+)", text)
    if operator and re.search("not supported|Unsupported|unrecognized", text):
        added = re.search(r"(?:added in version|try opset version) (\d+)", text)
        return UnsupportedOperator(operator[1], int(added[1]) if added else None)
    return ExportError(brief(error))
