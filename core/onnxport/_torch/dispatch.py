"""Small tools for looking at the operators that a model runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Sees every operator, also those inside scripted code and C++ extensions."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.operator(func, args, kwargs or {})

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def address(tensor: torch.Tensor) -> int:
    """The same for all views of one piece of memory."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


@contextmanager
def untraced() -> Iterator[None]:
    """Inside a TorchScript trace, read real sizes and values without recording that."""
    if not (state := torch._C._get_tracing_state()):
        yield
        return
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


def _set_tracing_state(state: Any) -> None:
    internals: Any = torch._C
    # Inside an operator the tracer's key is excluded, and then its state may not change.
    with internals._SetExcludeDispatchKeyGuard(internals._dispatch_key_parse("Tracer"), False):
        internals._set_tracing_state(state)
