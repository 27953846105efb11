"""The switches that `torch.onnx.export` sets around `torch.export`, where this torch has them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from onnxport._torch import tracer
from onnxport._torch.control_flow import codes_replaced, control_flow_as_operators
from onnxport._torch.lookup import optional

_ONNX_FLAGS = [("torch.onnx._internal.exporter._flags:", "_is_onnx_exporting")]
_COMPILER_FLAGS = [
    ("torch.compiler:", "_is_compiling_flag"),
    ("torch.compiler:", "_is_exporting_flag"),
]
_QUESTIONS = [
    "torch.jit:is_tracing",
    "torch.onnx:is_in_onnx_export",
    "torch.compiler:is_compiling",
    "torch.compiler:is_exporting",
]
_RECURRENT_LOOPS = [
    "torch.export._patches:register_lstm_while_loop_decomposition",
    "torch.export._patches:register_gru_while_loop_decomposition",
]


@contextmanager
def for_onnx(has_dynamic_axes: bool) -> Iterator[None]:
    """The settings under which `torch.export` captures a model for ONNX."""
    with ExitStack() as stack:
        stack.enter_context(_flags_set(_ONNX_FLAGS))
        stack.enter_context(control_flow_as_operators())
        config = optional("torch.fx.experimental._config:")
        if hasattr(config, "backed_size_oblivious"):
            # Otherwise the captured graph assumes that no dynamic axis has the size 0 or 1.
            stack.enter_context(config.patch(backed_size_oblivious=True))
        if has_dynamic_axes:
            # Otherwise an LSTM or a GRU is unrolled at the length of the example.
            for register in filter(None, map(optional, _RECURRENT_LOOPS)):
                stack.enter_context(register())
        yield


@contextmanager
def surviving_errors() -> Iterator[None]:
    """Inside, an operator that raises is taken out of the trace or the capture that is running.

    A capture would otherwise keep its node and raise again when it replays the graph.
    """
    try:
        with tracer.current().surviving_errors():
            yield
    except Exception:
        current_mode = optional("torch.fx.experimental.proxy_tensor:get_proxy_mode")
        if current_mode and (mode := current_mode()):
            last = next(reversed(mode.tracer.graph.nodes))
            if last.op == "call_function" and "val" not in last.meta:
                mode.tracer.graph.erase_node(last)
        raise


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Inside, the model runs eagerly, but is told that it is being exported if it asks."""
    with _flags_set(_ONNX_FLAGS + _COMPILER_FLAGS):
        yield


@contextmanager
def export_hidden() -> Iterator[None]:
    """Inside, a model that asks whether it is being traced or exported is told that it is not."""
    questions = filter(None, map(optional, _QUESTIONS))
    with codes_replaced(dict.fromkeys(questions, (lambda: False).__code__)):
        yield


class CaptureTracer(tracer.Tracer):
    """Runs the model eagerly, down the paths that it takes under `torch.export`."""

    def trace(
        self,
        function: Callable[..., object],
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
    ) -> None:
        with as_if_capturing():
            function(*inputs)


@contextmanager
def input_checks_hidden() -> Iterator[None]:
    """Inside, an exported program checks its inputs out of sight of traces and function modes.

    An older torch compares the inputs with the fake tensors of the capture, and those must not be
    taken for tensors that the model computes with.
    """
    module, name = sys.modules.get("torch.export._unlift"), "_check_input_constraints_for_graph"
    check = getattr(module, name, None)
    if check is None:
        yield
        return

    def hidden(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), tracer.untraced():
            return check(*args, **kwargs)

    with patch.object(module, name, hidden):
        yield


def keyword_names(module: nn.Module) -> list[str] | None:
    """The keywords that an exported program was captured with, or None for any other module."""
    spec: Any = getattr(module, "_in_spec", None)
    return None if spec is None else list(spec.unflatten([0] * spec.num_leaves)[1])


@contextmanager
def _flags_set(flags: list[tuple[str, str]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module_name, flag in flags:
            if hasattr(module := optional(module_name), flag):
                stack.enter_context(patch.object(module, flag, True))
        yield
