"""Gets at the plain modules behind `torch.compile`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


def original_of(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped to make this one, if it did."""
    children = vars(module).get("_modules")
    return children.get("_orig_mod") if isinstance(children, dict) else None


def undo_compile_in_place(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    if getattr(module, "_compiled_call_impl", None) is not None:
        module._compiled_call_impl = None


def replace_children(module: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> None:
    """Unlike `named_children`, this also reaches a child that is registered under two names."""
    for name, child in list(module._modules.items()):
        if child is not None:
            module._modules[name] = replacement(child)


@contextmanager
def compiled_functions_run_eagerly() -> Iterator[None]:
    with ExitStack() as stack:
        # Until dynamo is imported nothing can have been compiled, and importing it takes seconds.
        if dynamo := sys.modules.get("torch._dynamo"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if hasattr(dynamo.config, "error_on_nested_jit_trace"):
                stack.enter_context(dynamo.config.patch(error_on_nested_jit_trace=False))
        yield
