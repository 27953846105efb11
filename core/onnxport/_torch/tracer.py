"""How a model runs while an exporter records it, and how to run models that are scripted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onnxport._torch.lookup import optional


@dataclass(frozen=True)
class Tracer:
    """Runs a model as an exporter does. This base class runs it eagerly, and records nothing."""

    sizes_are_tensors: bool = False
    """Whether a size that the model reads stays in the graph, so that its conditions show."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the tracer that `current` returns."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def trace(
        self,
        function: Callable[..., object],
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
    ) -> None:
        """Call `function(*inputs)`, and discard any graph."""
        function(*inputs)

    def follows(self, result: torch.Tensor, source: torch.Tensor) -> bool:
        """Return whether the graph shows that the last call computed `result` from `source`."""
        return True

    def take_for_input(self, tensor: torch.Tensor) -> None:
        """Have the graph take a constant for an input, so that nothing made of it is folded."""

    def paused(self) -> AbstractContextManager[None]:
        """Inside, sizes and values are real, and nothing is recorded."""
        return nullcontext()

    def surviving_errors(self) -> AbstractContextManager[None]:
        """Inside, an operator may raise, and the caller may catch the error and go on."""
        return nullcontext()


_current: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def current() -> Tracer:
    return _current.get() or Tracer()


def untraced() -> AbstractContextManager[None]:
    """Inside, read real sizes and values without leaving that in the exported graph."""
    return current().paused()


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, optional("torch.jit:ScriptModule") or ())


def scripted_parameter_names(module: nn.Module) -> list[str]:
    """Return the parameters of a scripted module's `forward`, which `inspect` cannot read."""
    forward: Any = module.forward
    return [argument.name for argument in forward.schema.arguments[1:]]


def scripts_unoptimized() -> AbstractContextManager[Any]:
    """Inside, scripted code runs operator by operator, without fusion or profiling runs."""
    switch = optional("torch.jit:optimized_execution")
    return switch(False) if switch else nullcontext()
