"""Calls that only move or add values, and so do the same to each part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts, lowers
from onnxport.exporting.rewrites.table import Target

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
def _view(target: Target, input: Parts, *shape: Any, **keywords: Any) -> Any:
    """Reshape, since the parts may lie otherwise in memory than the complex tensor would."""
    if keywords or isinstance(shape[0], torch.dtype):
        return NotImplemented
    return input.map(lambda part: part.reshape(*shape))


@lowers("mT")
def _transposed(target: Target, input: Parts) -> Any:
    return input.map(lambda part: part.transpose(-2, -1))


@lowers("view_as")
def _view_as(target: Target, input: Any, other: Any) -> Any:
    shape = _part("real", other).shape
    return _view(target, input, shape) if isinstance(input, Parts) else input.view(shape)


@lowers("pad")
def _pad(target: Target, input: Parts, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    return Parts(
        functional.pad(input.real, pad, mode, value), functional.pad(input.imag, pad, mode)
    )


@lowers("broadcast_tensors")
def _broadcast_tensors(target: Target, *tensors: Any) -> Any:
    real, imag = (torch.broadcast_tensors(*_part(part, tensors)) for part in ("real", "imag"))
    return tuple(
        Parts(*parts) if isinstance(given, Parts) else parts[0]
        for given, *parts in zip(tensors, real, imag, strict=True)
    )


@lowers("dropout", "dropout1d", "dropout2d", "dropout3d")
def _dropout(
    target: Target, input: Parts, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    return NotImplemented if training and p else input


@lowers("where")
def _where(target: Target, condition: Any, input: Any, other: Any) -> Any:
    if isinstance(condition, Parts) or condition.dtype != torch.bool:
        # The method is spelled `input.where(condition, other)`.
        condition, input = input, condition
    input, other = as_parts(input), as_parts(other)
    return Parts(
        torch.where(condition, input.real, other.real),
        torch.where(condition, input.imag, other.imag),
    )
