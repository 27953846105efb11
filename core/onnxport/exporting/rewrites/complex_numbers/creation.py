"""Calls that make a complex tensor, take one apart, or change a dtype."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts, lowers
from onnxport.exporting.rewrites.table import Target

FACTORIES = {
    *("zeros", "ones", "empty", "full", "eye"),
    *("zeros_like", "ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}


def made(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of the `FACTORIES` for the real part, and add the imaginary part."""

    def real_part(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        return value.real if isinstance(value, Parts) else value

    real = func(*map(real_part, args), **{key: real_part(value) for key, value in kwargs.items()})
    if kwargs.get("dtype") is not None and not kwargs["dtype"].is_complex:
        return real
    fill = kwargs.get("fill_value", args[-1]) if "full" in name else 0.0
    return Parts(real, torch.zeros_like(real) + as_parts(fill).imag)


@lowers("tensor", "as_tensor")
def _tensor(target: Target, data: Any, dtype: Any = None, **placement: Any) -> Any:
    if isinstance(data, Tensor) or (isinstance(data, Parts) and isinstance(data.real, Tensor)):
        return _converted(data, dtype) if dtype else data

    def numbers(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(numbers, value))
        return complex(value.real, value.imag) if isinstance(value, Parts) else value

    array, dtype = np.array(numbers(data)), (dtype or torch.get_default_dtype()).to_real()
    return Parts(torch.tensor(array.real, dtype=dtype), torch.tensor(array.imag, dtype=dtype))


@lowers("complex", takes_real=True)
def _complex(target: Target, real: Tensor, imag: Tensor) -> Any:
    return Parts(*torch.broadcast_tensors(real, imag)).map(torch.clone)


@lowers("polar", takes_real=True)
def _polar(target: Target, abs: Tensor, angle: Tensor) -> Any:
    return Parts(abs * angle.cos(), abs * angle.sin())


@lowers("view_as_complex", takes_real=True)
def _view_as_complex(target: Target, input: Tensor) -> Any:
    return Parts(input[..., 0], input[..., 1])


@lowers("view_as_real")
def _view_as_real(target: Target, input: Parts) -> Any:
    return torch.stack([input.real, input.imag], input.real.ndim)


@lowers("real")
def _real(target: Target, input: Parts) -> Any:
    return input.real


@lowers("imag")
def _imag(target: Target, input: Parts) -> Any:
    return input.imag


@lowers("to", "type", "type_as")
def _to(target: Target, input: Any, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Parts):
            return _converted(input, value.real.dtype.to_complex())
        if isinstance(value, Tensor | torch.dtype):
            return _converted(input, value.dtype if isinstance(value, Tensor) else value)
    # What is left is a move to the device that the tensor is on, or a type given by its name.
    names_a_type = any(isinstance(value, str | type) and "Tensor" in str(value) for value in args)
    return input if (args or kwargs) and not names_a_type else NotImplemented


def _cast(dtype: torch.dtype, target: Target, input: Any, memory_format: Any = None) -> Any:
    return _converted(input, dtype)


for _name in ("chalf", "cfloat", "cdouble", "half", "float", "double"):
    _dtype = getattr(torch, _name)
    lowers(_name, takes_real=_dtype.is_complex)(partial(_cast, _dtype))


def _converted(input: Any, dtype: torch.dtype) -> Any:
    if not dtype.is_complex:
        return input.real.to(dtype).clone()
    if isinstance(input, Parts):
        return input.map(lambda part: part.to(dtype.to_real()))
    return as_parts(input.to(dtype.to_real()).clone())
