"""The TorchScript tracer and scripted modules, which torch is in the course of removing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from onnxport._torch.lookup import optional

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


def is_available() -> bool:
    """Tried for real, since a removed function may live on as a stub that raises."""
    if not all(hasattr(_C, name) for name in _NEEDED):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            trace(lambda tensor: tensor + 1, [torch.zeros(1)], [])
    except Exception:
        return False
    return True


def trace(
    function: Callable[..., object], inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> None:
    """Call `function(*inputs)` as the TorchScript exporter would, and discard the graph."""

    def call(*tensors: torch.Tensor) -> None:
        function(*tensors[: len(inputs)])
        raise _Finished

    exporter_state = optional(
        "torch.onnx._internal.torchscript_exporter._globals:GLOBALS", "torch.onnx._globals:GLOBALS"
    )
    with suppress(_Finished), ExitStack() as stack:
        if exporter_state is not None:
            # This is what `torch.onnx.is_in_onnx_export()` reads.
            stack.callback(setattr, exporter_state, "in_onnx_export", exporter_state.in_onnx_export)
            exporter_state.in_onnx_export = True
        # The weights are inputs too, because a tensor that needs a gradient cannot be a constant.
        _C._create_graph_by_tracing(call, (*inputs, *weights), lambda _: "", False, False)


def follows(result: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether the running trace records that the last call computed `result` from `source`."""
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


@contextmanager
def untraced() -> Iterator[None]:
    """Inside a trace, read real sizes and values without recording that. Elsewhere, do nothing."""
    state = _C._get_tracing_state() if hasattr(_C, "_get_tracing_state") else None
    if not state:
        yield
        return
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


@contextmanager
def surviving_errors() -> Iterator[None]:
    """An operator that raises leaves a trace switched off and with half a node, and torch crashes
    on that later. This repairs both, so that the caller may catch the error and go on."""
    state = _C._get_tracing_state() if hasattr(_C, "_get_tracing_state") else None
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


def script_available() -> AbstractContextManager[Any]:
    """Some libraries call `torch.jit.script` only while they are traced, and torch 2.16 lacks it.

    Inside, such a call returns the function, which is then traced like the rest of the model.
    """
    if hasattr(torch.jit, "script"):
        return nullcontext()
    return patch.object(torch.jit, "script", lambda function: function, create=True)


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, optional("torch.jit:ScriptModule") or ())


def scripted_parameter_names(module: nn.Module) -> list[str]:
    """The parameters of a scripted module's `forward`, which `inspect` cannot read."""
    forward: Any = module.forward
    return [argument.name for argument in forward.schema.arguments[1:]]


def scripts_unoptimized() -> AbstractContextManager[Any]:
    """Inside, scripted code runs operator by operator, without fusion or profiling runs."""
    switch = optional("torch.jit:optimized_execution")
    return switch(False) if switch else nullcontext()
