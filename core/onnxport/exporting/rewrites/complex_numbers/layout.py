"""Calls that make, convert or only move complex values, and so treat each part by itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts, lowers
from onnxport.exporting.rewrites.table import ExportInfo

FACTORIES = {
    *("zeros", "ones", "empty", "full", "eye"),
    *("zeros_like", "ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}
_READ_SIZES = {"shape", "size", "numel", "nelement", "__len__", "ndim", "dim", "ndimension"}
_ONE_OPERAND = {
    *("__getitem__", "select", "narrow", "index_select", "gather", "take", "take_along_dim"),
    *("masked_select", "chunk", "split", "split_with_sizes", "tensor_split", "unbind"),
    *("reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "unfold"),
    *("flip", "fliplr", "flipud", "roll", "rot90", "tril", "triu"),
    *("diag", "diagonal", "diag_embed", "trace", "sum", "mean", "cumsum", "diff", "neg", "zero"),
    *("clone", "contiguous", "detach", "data", "cpu", "resolve_conj", "resolve_neg"),
    *("hsplit", "vsplit", "dsplit", "linalg_diagonal", "pixel_shuffle", "pixel_unshuffle"),
    *("negative", "positive", "nan_to_num"),
}
_SEVERAL_OPERANDS = {
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), ((0, "tensors"),)),
    **dict.fromkeys(("hstack", "vstack", "dstack"), ((0, "tensors"),)),
    "copy": ((0, "input"), (1, "src")),
    "fill": ((0, "input"), (1, "value")),
    "masked_fill": ((0, "input"), (2, "value")),
    "index_fill": ((0, "input"), (3, "value")),
    "masked_scatter": ((0, "input"), (2, "source")),
    "__setitem__": ((0, "input"), (2, "value")),
    "index_put": ((0, "input"), (2, "values")),
    **dict.fromkeys(("index_add", "index_copy"), ((0, "input"), (3, "source"))),
    **dict.fromkeys(("scatter", "scatter_add"), ((0, "input"), (3, "src"))),
}
"""The position and the keyword of each operand. Some may be real, and are then made complex."""


def call_factory(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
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
def _tensor(export: ExportInfo, data: Any, dtype: Any = None, **placement: Any) -> Any:
    if isinstance(data, Tensor) or (isinstance(data, Parts) and isinstance(data.real, Tensor)):
        return _converted(data, dtype) if dtype else data

    def numbers(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(numbers, value))
        return complex(value.real, value.imag) if isinstance(value, Parts) else value

    array, dtype = np.array(numbers(data)), (dtype or torch.get_default_dtype()).to_real()
    return Parts(torch.tensor(array.real, dtype=dtype), torch.tensor(array.imag, dtype=dtype))


@lowers("complex", takes_real=True)
def _complex(export: ExportInfo, real: Tensor, imag: Tensor) -> Any:
    return Parts(*torch.broadcast_tensors(real, imag)).map(torch.clone)


@lowers("polar", takes_real=True)
def _polar(export: ExportInfo, abs: Tensor, angle: Tensor) -> Any:
    return Parts(abs * angle.cos(), abs * angle.sin())


@lowers("view_as_complex", takes_real=True)
def _view_as_complex(export: ExportInfo, input: Tensor) -> Any:
    return Parts(input[..., 0], input[..., 1])


@lowers("view_as_real")
def _view_as_real(export: ExportInfo, input: Parts) -> Any:
    return torch.stack([input.real, input.imag], input.real.ndim)


@lowers("real")
def _real(export: ExportInfo, input: Parts) -> Any:
    return input.real


@lowers("imag")
def _imag(export: ExportInfo, input: Parts) -> Any:
    return input.imag


@lowers("to", "type", "type_as")
def _to(export: ExportInfo, input: Any, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Parts):
            return _converted(input, value.real.dtype.to_complex())
        if isinstance(value, Tensor | torch.dtype):
            return _converted(input, value.dtype if isinstance(value, Tensor) else value)
    # What is left is a move to the device that the tensor is on, or a type given by its name.
    names_a_type = any(isinstance(value, str | type) and "Tensor" in str(value) for value in args)
    return input if (args or kwargs) and not names_a_type else NotImplemented


def _cast(dtype: torch.dtype, export: ExportInfo, input: Any, memory_format: Any = None) -> Any:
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


def on_each_part(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply a call that only moves or adds values to each part. Others give `NotImplemented`."""
    if name in _READ_SIZES:
        return func(*_part("real", args), **kwargs)
    if name in _SEVERAL_OPERANDS and "reduce" not in kwargs:
        args, kwargs = list(args), dict(kwargs)
        for position, keyword in _SEVERAL_OPERANDS[name]:
            if position < len(args):
                args[position] = _made_complex(args[position])
            elif keyword in kwargs:
                kwargs[keyword] = _made_complex(kwargs[keyword])
    elif name not in _ONE_OPERAND or kwargs.get("dtype") is not None:
        return NotImplemented
    elif name.endswith("_as") and not isinstance(args[0], Parts):
        return func(*_part("real", args))
    real, imag = (
        func(*_part(part, args), **{key: _part(part, value) for key, value in kwargs.items()})
        for part in ("real", "imag")
    )
    if isinstance(real, tuple | list):
        return tuple(map(Parts, real, imag))
    return None if real is None else Parts(real, imag)


def _made_complex(value: Any) -> Any:
    return list(map(as_parts, value)) if isinstance(value, list | tuple) else as_parts(value)


def _part(name: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_part(name, item) for item in value)
    return getattr(value, name) if isinstance(value, Parts) else value


@lowers("view")
def _view(export: ExportInfo, input: Parts, *shape: Any, **keywords: Any) -> Any:
    """Reshape, since the parts may lie otherwise in memory than the complex tensor would."""
    if keywords or isinstance(shape[0], torch.dtype):
        return NotImplemented
    return input.map(lambda part: part.reshape(*shape))


@lowers("mT")
def _transposed(export: ExportInfo, input: Parts) -> Any:
    return input.map(lambda part: part.transpose(-2, -1))


@lowers("view_as")
def _view_as(export: ExportInfo, input: Any, other: Any) -> Any:
    shape = _part("real", other).shape
    return _view(export, input, shape) if isinstance(input, Parts) else input.view(shape)


@lowers("pad")
def _pad(
    export: ExportInfo, input: Parts, pad: Any, mode: str = "constant", value: Any = None
) -> Any:
    return Parts(
        functional.pad(input.real, pad, mode, value), functional.pad(input.imag, pad, mode)
    )


@lowers("broadcast_tensors")
def _broadcast_tensors(export: ExportInfo, *tensors: Any) -> Any:
    real, imag = (torch.broadcast_tensors(*_part(part, tensors)) for part in ("real", "imag"))
    return tuple(
        Parts(*parts) if isinstance(given, Parts) else parts[0]
        for given, *parts in zip(tensors, real, imag, strict=True)
    )


@lowers("dropout", "dropout1d", "dropout2d", "dropout3d")
def _dropout(
    export: ExportInfo, input: Parts, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    return NotImplemented if training and p else input


@lowers("where")
def _where(export: ExportInfo, condition: Any, input: Any, other: Any) -> Any:
    if isinstance(condition, Parts) or condition.dtype != torch.bool:
        # The method is spelled `input.where(condition, other)`.
        condition, input = input, condition
    input, other = as_parts(input), as_parts(other)
    return Parts(
        torch.where(condition, input.real, other.real),
        torch.where(condition, input.imag, other.imag),
    )
