"""Reduces the many ways of writing one torch call to a single name and one set of keywords."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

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
_RESHAPING = {"squeeze_"}
"""These change a shape in place, which copying a rewrite's result into the input cannot do."""


@dataclass(frozen=True)
class Spelling:
    """How a call relates to the plain function, as `x.add_(y)` or `2 + x` do to `torch.add`."""

    name: str
    """That of the plain function."""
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
