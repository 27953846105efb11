"""Stand-ins for the functions of `math` and NumPy that models apply to sizes.

With them, `x / math.sqrt(x.size(1))` and `int(np.prod(x.shape[1:]))` follow a free axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport.exporting.steering.carried_numbers import (
    Carried,
    as_plain,
    as_tensor,
    derived,
    from_numpy,
)


def _log(value: Tensor, base: Any = None) -> Tensor:
    if base is None:
        return value.log()
    return value.log() / (base.log() if isinstance(base, Tensor) else _float64(math.log(base)))


def _log_with_exact_powers(base: int, value: Tensor) -> Tensor:
    """A quotient of logarithms can miss a whole number, and `ceil` would then add one."""
    quotient = _log(value, base)
    whole = (quotient + 0.5).floor()
    return torch.where(_float64(base) ** whole == value, whole, quotient)


def _float64(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": _log,
    "log2": partial(_log_with_exact_powers, 2),
    "log10": partial(_log_with_exact_powers, 10),
    "ceil": torch.ceil,
    "floor": torch.floor,
    "pow": torch.pow,
    "power": torch.pow,
}


def _as_number(value: Any) -> Any:
    """Inside a trace a size is a tensor. The steering hands it out as a carried number."""
    return value.item() if isinstance(value, Tensor) and value.dim() == 0 else value


def _call(function: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    numbers = list(map(_as_number, args))
    are_numbers = not kwargs and all(isinstance(number, int | float) for number in numbers)
    if not are_numbers or not any(isinstance(number, Carried) for number in numbers):
        return function(*args, **kwargs)
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(function(*map(as_plain, numbers))).item()
    except (ValueError, OverflowError):
        # The trace analysis tries values that the model never sees, such as NaN.
        result = 0 if name in ("ceil", "floor") else math.nan
    operands = [
        n.to(torch.float64) if isinstance(n, Tensor) else n for n in map(as_tensor, numbers)
    ]
    tensor = _ON_TENSORS[name](*operands)
    tensor = tensor.to(torch.int64) if isinstance(result, int) else tensor
    number = derived(result, tensor, numbers)
    return from_numpy(number) if isinstance(function, np.ufunc) else number


def _prod(values: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(values, list | tuple) and not args and not kwargs:
        numbers = list(map(_as_number, values))
        are_numbers = all(isinstance(number, int | float) for number in numbers)
        if are_numbers and any(isinstance(number, Carried) for number in numbers):
            return from_numpy(math.prod(numbers))
    return np.prod(values, *args, **kwargs)


class _Module:
    """Stands for a module, with the stand-ins in the place of its functions."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._module, name)
        return stand_in_for(original) or original


_BY_ID: dict[int, Any] = {
    id(math): _Module(math),
    id(np): _Module(np),
    id(np.prod): _prod,
    **{
        id(function): partial(_call, function, name)
        for module in (math, np)
        for name in _ON_TENSORS
        if (function := getattr(module, name, None))
    },
}


def stand_in_for(value: Any) -> Any:
    """For one of the two modules or of their functions. None for any other value."""
    return _BY_ID.get(id(value))
