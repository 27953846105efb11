"""Replaces calls to torch functions while a model is exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Rewrite = Callable[..., Any]
COMPARISONS = frozenset(
    spelling for name in ("gt", "ge", "lt", "le", "eq", "ne") for spelling in (name, f"__{name}__")
)
"""By `call_name`."""


def rewrite_calls(
    replacements: Mapping[Callable[..., Any], Rewrite],
) -> AbstractContextManager[Any]:
    """Send each call of these torch functions to its replacement, however it was imported.

    A replacement takes the same arguments, and returns `NotImplemented` to leave the call alone.
    Enter this on the `stack` of `patch_for_export`.
    """

    def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        replacement = replacements.get(func)
        result = replacement(*args, **kwargs) if replacement else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    return Intercepting(call)


class Intercepting(TorchFunctionMode):
    """Hands each call of torch's Python API to `call`, with its arguments and keywords."""

    def __init__(self, call: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.multi_head_attention_forward:
            # A mode sees this function as one call, but what needs rewriting is inside it.
            with self, replaced(torch.nn.functional, "has_torch_function", lambda _: False):
                return func(*args, **kwargs)
        return self.call(func, args, kwargs)


def call_name(func: Any) -> str:
    """Return the name of a function that a torch function mode was given.

    For a property such as `.shape`, that is its name, or "set shape" when it is assigned.
    """
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return attribute if name == "__get__" else f"set {attribute}"
    return name


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute while the block runs."""
    original = getattr(owner, name)
    was_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original) if was_own else delattr(owner, name)
