"""What `.item()` returns while a model is steered: a number that still knows its tensor.

Comparisons, arithmetic, torch functions and the common functions of `math` and NumPy use the
tensor, so the value stays in the graph. Anything else gets the plain number, and the analysis of
the path finds that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport.following.numbers import (
    SYMBOLS,
    Followed,
    Follower,
    Function,
    Method,
    apply,
    followed,
    followed_in,
    map_items,
    unwrapped,
)

Decide = Callable[[Tensor, list[Any], bool], bool]
"""Takes a condition, its operands and whether they are sizes. Returns what the model is to see."""


@dataclass(frozen=True)
class _InGraph:
    tensor: Tensor
    is_size: bool


class SymbolicNumbers(Follower):
    level = 2

    def __init__(self, decide: Decide) -> None:
        self.has_met_a_library = False
        """Whether `math` or NumPy was applied to a number. No exporter follows those by itself."""
        self._decide = decide

    def of(self, number: Any, tensor: Tensor, is_size: bool) -> Any:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        # The copy keeps the value, even if the model goes on to change the tensor in place.
        copy = tensor.reshape(()).to(wide if tensor.is_floating_point() else torch.int64).clone()
        return followed(number, self, _InGraph(copy, is_size))

    def holds(self, value: Any) -> bool:
        return isinstance(value, Followed) and value.follower is self

    def as_operand(self, value: Any, dtype: torch.dtype = torch.float32) -> Any:
        """Return arguments for a torch function, which a mere number must not make float64."""
        if not self.holds(value):
            return map_items(partial(self.as_operand, dtype=dtype), value)
        tensor = value.trail.tensor
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def apply(self, function: Function, operands: Sequence[Any]) -> Any:
        is_size = all(n.trail.is_size for n in followed_in(operands) if self.holds(n))
        values = [n.trail.tensor if self.holds(n) else n for n in operands]
        if function in _TESTS:
            # Python compares in float64, in which a float32 0.1 is larger than 0.1.
            is_whole = all(isinstance(n, int) for n in operands)
            wide = values if is_whole else _in_float64(values, is_size)
            return self._decide(_TESTS[function](*wide), wide, is_size)
        try:
            number = apply(function, *unwrapped(operands, self))
        except (ValueError, OverflowError):
            if function not in _ON_TENSORS:
                raise
            # A path may be forced with a value that it never sees, as a negative one for a root.
            number = 0 if function in _ROUNDINGS else math.nan
        if function not in _ON_TENSORS or (function is round and len(operands) > 1):
            return number
        number = math.nan if isinstance(number, complex) else number
        self.has_met_a_library |= function in _OF_LIBRARIES
        # Python computes in float64, and its last digits may decide how a size is rounded.
        is_float = isinstance(number, float) or function in _OF_LIBRARIES or function is round
        tensor = _ON_TENSORS[function](*(_in_float64(values, is_size) if is_float else values))
        tensor = tensor.reshape(()) if tensor.dim() else tensor
        is_whole = not isinstance(number, float) and tensor.is_floating_point()
        return followed(
            number, self, _InGraph(tensor.to(torch.int64) if is_whole else tensor, is_size)
        )


def _in_float64(values: Sequence[Any], is_size: bool) -> list[Any]:
    """Widen the tensors. TorchScript computes on those without axes in float32 in any case.

    For sizes that is left so, since they are widened later, and only where it changes a result.
    """
    wide = [v.to(torch.float64) if isinstance(v, Tensor) else v for v in values]
    return wide if is_size else [v.reshape(1) if isinstance(v, Tensor) else v for v in wide]


def _log(value: Any, base: Any = None) -> Tensor:
    logarithm = value.log() if isinstance(value, Tensor) else _float64(math.log(value))
    if base is None:
        return logarithm
    return logarithm / (base.log() if isinstance(base, Tensor) else _float64(math.log(base)))


def _log_with_exact_powers(base: int, value: Tensor) -> Tensor:
    # A quotient of logarithms can miss a whole number, and `ceil` would then add one.
    quotient = _log(value, base)
    whole = (quotient + 0.5).floor()
    return torch.where(_float64(base) ** whole == value, whole, quotient)


def _float64(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _truncated(value: Tensor) -> Tensor:
    return value.to(torch.int64) if value.is_floating_point() else value


def _unchanged(value: Tensor) -> Tensor:
    return value


def _by_name(functions: dict[str, Function]) -> dict[Function, Function]:
    """Return the table for the functions of these names in `math` and in NumPy."""
    return {
        getattr(module, name): function
        for module in (math, np)
        for name, function in functions.items()
        if hasattr(module, name)
    }


_ROUNDINGS = (int, round, math.floor, math.ceil, math.trunc)
_OPERATORS: Sequence[Function] = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.pow, operator.neg, operator.pos, abs),
)
_TESTS: dict[Function, Function] = {
    **{function: function for function in SYMBOLS},
    **_by_name({"isnan": torch.isnan, "isinf": torch.isinf, "isfinite": torch.isfinite}),
}
_OF_LIBRARIES = _by_name(
    {
        "sqrt": torch.sqrt,
        "exp": torch.exp,
        "log": _log,
        "log2": partial(_log_with_exact_powers, 2),
        "log10": partial(_log_with_exact_powers, 10),
        "ceil": torch.ceil,
        "floor": torch.floor,
        "trunc": _truncated,
        "pow": operator.pow,
        "power": operator.pow,
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
    }
)
_ON_TENSORS: dict[Function, Function] = {
    **{function: function for function in _OPERATORS},
    **dict.fromkeys((float, operator.index, Method("item"), Method("tolist")), _unchanged),
    int: _truncated,
    round: torch.round,
    **_OF_LIBRARIES,
}
