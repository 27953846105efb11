"""The TorchScript tracer, inside which sizes are tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch

from onnxport._torch.lookup import optional
from onnxport._torch.tracer import Tracer

_C: Any = torch._C
_NEEDED = (
    "_create_graph_by_tracing",
    "_get_tracing_state",
    "_set_tracing_state",
    "_get_value_trace",
    "_SetExcludeDispatchKeyGuard",
    "_dispatch_key_parse",
)
_MAX_NODES_PER_CALL = 12
"""How many graph nodes deep one Python call can be."""


class _Finished(Exception):
    """Ends a trace before torch's passes over the graph, which crash on some and take time."""


@dataclass(frozen=True)
class TorchScriptTracer(Tracer):
    sizes_are_tensors: bool = True

    def is_available(self) -> bool:
        """Try a trace, since a removed function may live on as a stub that raises."""
        if not all(hasattr(_C, name) for name in _NEEDED):
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                self.trace(lambda tensor: tensor + 1, [torch.zeros(1)], [])
        except Exception:
            return False
        return True

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), ExitStack() as stack:
            if not hasattr(torch.jit, "script"):
                # Some libraries call it only while they are traced, and torch 2.16 lacks it. Their
                # function is then traced like the rest of the model.
                unchanged = patch.object(
                    torch.jit, "script", lambda function: function, create=True
                )
                stack.enter_context(unchanged)
            yield

    def trace(
        self,
        function: Callable[..., object],
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
    ) -> None:
        def call(*tensors: torch.Tensor) -> None:
            function(*tensors[: len(inputs)])
            raise _Finished

        exporter_state = optional(
            "torch.onnx._internal.torchscript_exporter._globals:GLOBALS",
            "torch.onnx._globals:GLOBALS",
        )
        with self.running(), suppress(_Finished), ExitStack() as stack:
            if exporter_state is not None:
                # This is what `torch.onnx.is_in_onnx_export()` reads.
                stack.callback(
                    setattr, exporter_state, "in_onnx_export", exporter_state.in_onnx_export
                )
                exporter_state.in_onnx_export = True
            # The weights are inputs too, since a tensor that needs a gradient is no constant.
            _C._create_graph_by_tracing(call, (*inputs, *weights), lambda _: "", False, False)

    def follows(self, result: torch.Tensor, source: torch.Tensor) -> bool:
        try:
            wanted, frontier = _C._get_value_trace(source).unique(), [_C._get_value_trace(result)]
        except RuntimeError:
            return False
        for _ in range(_MAX_NODES_PER_CALL):
            if any(value.unique() == wanted for value in frontier):
                return True
            parents = {v.unique(): v for value in frontier for v in value.node().inputs()}
            frontier = list(parents.values())
        return False

    def take_for_input(self, tensor: torch.Tensor) -> None:
        if state := _C._get_tracing_state():
            inputs = (v for v in state.graph().inputs() if v.type().kind() == "TensorType")
            _C._set_value_trace(tensor, next(inputs))

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not (state := _C._get_tracing_state()):
            yield
            return
        _set_tracing_state(None)
        try:
            yield
        finally:
            _set_tracing_state(state)

    @contextmanager
    def surviving_errors(self) -> Iterator[None]:
        # An operator that raises leaves the trace switched off and with half a node, and torch
        # crashes on that later.
        state = _C._get_tracing_state()
        try:
            yield
        except Exception:
            if state and not _C._get_tracing_state():
                _set_tracing_state(state)
                *_, last = state.graph().insertPoint().owningBlock().nodes()
                if not last.outputsSize():
                    last.destroy()
            raise


def _set_tracing_state(state: Any) -> None:
    # Inside an operator the tracer's dispatch key is excluded, and then its state may not change.
    with _C._SetExcludeDispatchKeyGuard(_tracer_key(), False):
        _C._set_tracing_state(state)


@cache
def _tracer_key() -> Any:
    return _C._dispatch_key_parse("Tracer")
