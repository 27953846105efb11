"""The TorchScript-based ONNX exporter, which torch is in the course of removing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from onnxport._torch import tracer
from onnxport._torch.lookup import optional, required


def is_available() -> bool:
    return (
        "dynamo" in inspect.signature(torch.onnx.export).parameters
        and hasattr(_utils(), "_model_to_graph")
        and tracer.is_available()
    )


def export(
    model: nn.Module, inputs: tuple[torch.Tensor, ...], path: Path, **settings: Any
) -> dict[str, torch.Tensor]:
    """Write the graph with its weights as inputs, and return those weights after folding.

    Left to write the weights itself, the exporter would hold three more copies of them.
    """
    weights: dict[str, torch.Tensor] = {}
    utils = _utils()
    to_graph = utils._model_to_graph

    def keeping_weights(*args: Any, **kwargs: Any) -> Any:
        result = to_graph(*args, **kwargs)
        weights.update(result[1])
        return result

    if any(map(tracer.is_scripted, model.modules())):
        # The exporter's own tracing cannot enter a scripted submodule, and `jit.trace` can.
        trace = required("torch.jit._trace:trace", "torch.jit:trace")
        model = trace(model, inputs, check_trace=False)
    with patch.object(utils, "_model_to_graph", keeping_weights):
        torch.onnx.export(model, inputs, str(path), dynamo=False, export_params=False, **settings)
    return weights


@contextmanager
def translating(symbolics: Mapping[str, Callable[..., Any]], opset: int) -> Iterator[None]:
    """Inside, the exporter translates each named operator with its symbolic function."""
    utils = _utils()
    with ExitStack() as stack:
        for name, symbolic in symbolics.items():
            utils.register_custom_op_symbolic(name, symbolic, opset)
            stack.callback(utils.unregister_custom_op_symbolic, name, opset)
        yield


def constant_int(value: Any) -> int:
    """Inside a symbolic function, the number that a graph value holds."""
    parse = required(
        "torch.onnx._internal.torchscript_exporter.symbolic_helper:_parse_arg",
        "torch.onnx.symbolic_helper:_parse_arg",
    )
    return parse(value, "i")


def constant_text(value: Any) -> str:
    """Inside a symbolic function, the string that a graph value holds."""
    return value.node().s("value")


def _utils() -> Any:
    # The exporter moved to its private package in torch 2.9.
    return optional("torch.onnx._internal.torchscript_exporter.utils:", "torch.onnx.utils:")
