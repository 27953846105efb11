"""Intercepts calls of torch functions while a model is exported, however they are spelled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnxport._torch.capture import surviving_errors
from onnxport.errors import brief

Rewrite = Callable[..., Any]
COMPARISONS = frozenset(
    spelling for name in ("gt", "ge", "lt", "le", "eq", "ne") for spelling in (name, f"__{name}__")
)
"""The comparison operators, as `call_name` names them."""
_ALIASES = {
    "_threshold": "threshold",
    "arctan2": "atan2",
    "arcsinh": "asinh",
    "arctanh": "atanh",
    "divide": "div",
    "fix": "trunc",
}
_OPERATORS = {
    "floordiv": "floor_divide",
    "lshift": "bitwise_left_shift",
    "mod": "remainder",
    "pow": "pow",
    "rshift": "bitwise_right_shift",
}
"""By the `op` of the methods `__op__`, `__rop__` and `__iop__`, the function that they call."""
_KEYWORDS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "A": "input",
    "x1": "input",
    "x2": "other",
    "self": "input",
}
"""torch's argument parser takes NumPy's names too, and `torch.ops` calls the input `self`."""
_RESHAPING = {"squeeze_", "resize_", "resize_as_"}
"""These change a shape in place, which copying a rewrite's result into the input cannot do."""
_COMPOSITES: dict[Any, str] = {
    functional.multi_head_attention_forward: "has_torch_function",
    **{getattr(functional, f"lp_pool{rank}d"): "has_torch_function_unary" for rank in (1, 2, 3)},
}
"""A mode sees each of these as one call, but what needs rewriting is inside. The value is the test
by which the function hands itself to the mode."""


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
        if func in _COMPOSITES:
            with self, replaced(functional, _COMPOSITES[func], lambda _: False):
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


@dataclass(frozen=True)
class Spelling:
    """How a call relates to the plain function, as `x.add_(y)` or `2 + x` do to `torch.add`."""

    name: str
    """The name of the plain function."""
    is_in_place: bool = False
    is_reflected: bool = False

    def arguments(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments as the plain function takes them."""
        keywords = {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
        return (args[::-1] if self.is_reflected else args), keywords


@cache
def spelling_of(call: str) -> Spelling:
    """Reduce one of the many ways to write a torch call to its plain function.

    `call` is the `__name__` of a function, a method or an operator of `torch.ops`.
    """
    for operator, function in _OPERATORS.items():
        if call in (f"__{operator}__", f"__r{operator}__", f"__i{operator}__"):
            return Spelling(function, call == f"__i{operator}__", call == f"__r{operator}__")
    name = call.partition(".")[0].removeprefix("special_")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _RESHAPING
    name = name[:-1] if is_in_place else name
    return Spelling(_ALIASES.get(name, name), is_in_place)


class RewriteLog:
    """Keeps track of what was rewritten, and of the rewrites that failed."""

    def __init__(self) -> None:
        self.used: list[str] = []
        self.failures: dict[str, str] = {}
        """By the description of a rewrite, why it failed."""

    def attempt(
        self, description: str, rewritten: Callable[[], Any], original: Callable[[], Any]
    ) -> Any:
        """Call `rewritten`, and fall back to `original` if that raises or is `NotImplemented`."""
        try:
            with surviving_errors():
                result, failure = rewritten(), None
        except Exception as error:
            result, failure = NotImplemented, brief(error, 120)
        if result is not NotImplemented:
            self.used.append(description)
            return result
        result = original()
        # This is not reached if torch refuses the call too, which is no fault of the rewrite.
        if failure is not None:
            self.failures.setdefault(description, failure)
        return result
