"""ONNX operators that rewrites need and torch has no call for, as torch operators of our own.

Each has a form that computes it, one that gives its shapes to `torch.export`, and a translation.
 Its arguments are laid out as ONNX has them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DFT_OPSET = 17

_library = torch.library.Library("onnxport", "DEF")
_library.define("dft(Tensor pairs) -> Tensor")
_library.define(
    "recurrent(Tensor x, Tensor w, Tensor r, Tensor b, Tensor lengths, Tensor hidden, Tensor cell, "
    "str mode, int size, int directions) -> (Tensor, Tensor, Tensor)"
)
_library.define("quantized(Tensor x, Tensor scale, Tensor zero_point, int axis) -> Tensor")
dft = torch.ops.onnxport.dft.default
"""The Fourier transform of [rows, length, 2]."""
recurrent = torch.ops.onnxport.recurrent.default
"""One layer of an LSTM, GRU or RNN. `mode` is as in `nn.RNNBase`."""
quantized = torch.ops.onnxport.quantized.default
"""QuantizeLinear and then DequantizeLinear. A scale that is a vector lies along `axis`."""


def _dft(pairs: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.fft(torch.view_as_complex(pairs.contiguous())))


def _quantized(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    limits = torch.iinfo(zero_point.dtype)
    shape = [-1] + [1] * (x.ndim - 1 - axis) if scale.ndim else []
    step, zero = scale.reshape(shape), zero_point.reshape(shape)
    return (((x / step).round() + zero).clamp(limits.min, limits.max) - zero) * step


def _recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor,
    lengths: Tensor,
    hidden: Tensor,
    cell: Tensor,
    mode: str,
    size: int,
    directions: int,
) -> tuple[Tensor, Tensor, Tensor]:
    output = x.new_zeros(len(x), directions, x.shape[1], size)
    hidden, cell = hidden.clone(), cell.clone()
    for side in range(directions):
        input_bias, state_bias = b[side].chunk(2)
        from_inputs = x @ w[side].T + input_bias
        for time in range(len(x))[:: -1 if side else 1]:
            from_state = hidden[side] @ r[side].T + state_bias
            new = _step(mode, from_inputs[time], from_state, hidden[side], cell[side])
            is_real = (time < lengths)[:, None]
            hidden[side] = new[0].where(is_real, hidden[side])
            cell[side] = new[1].where(is_real, cell[side])
            output[time, side] = new[0].where(is_real, 0.0)
    return output, hidden, cell


def _step(
    mode: str, from_input: Tensor, from_state: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    total = from_input + from_state
    if mode == "LSTM":
        let_in, let_out, keep, new = total.chunk(4, 1)
        cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
        return let_out.sigmoid() * cell.tanh(), cell
    if mode == "GRU":
        keep, reset, _ = total.sigmoid().chunk(3, 1)
        new = (from_input.chunk(3, 1)[2] + reset * from_state.chunk(3, 1)[2]).tanh()
        return new + keep * (hidden - new), cell
    return total.tanh() if mode == "RNN_TANH" else total.relu(), cell


def _recurrent_shapes(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, size, directions = rest
    state = directions, x.shape[1], size
    return x.new_empty(x.shape[0], *state), x.new_empty(state), x.new_empty(state)


_library.impl("dft", _dft, "CPU")
_library.impl("recurrent", _recurrent, "CPU")
_library.impl("quantized", _quantized, "CPU")
torch.library.register_fake(quantized, lambda x, *grid: x.new_empty(x.shape), lib=_library)
torch.library.register_fake(dft, lambda pairs: pairs.new_empty(pairs.shape), lib=_library)
torch.library.register_fake(recurrent, _recurrent_shapes, lib=_library)


def recurrent_node(mode: str, size: int, directions: int) -> tuple[str, dict[str, Any]]:
    """Return the ONNX operator of a recurrent layer, and its attributes."""
    operator, _, activation = mode.partition("_")
    direction = "forward" if directions == 1 else "bidirectional"
    attributes: dict[str, Any] = {"hidden_size": size, "direction": direction}
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    if activation:
        attributes["activations"] = [activation.title()] * directions
    return operator, attributes


def _recurrent_translation(
    x: Any,
    w: Any,
    r: Any,
    b: Any,
    lengths: Any,
    hidden: Any,
    cell: Any,
    mode: str,
    size: int,
    directions: int,
) -> Any:
    from onnxscript import opset18

    operator, attributes = recurrent_node(mode, size, directions)
    if operator == "LSTM":
        return opset18.LSTM(x, w, r, b, lengths, hidden, cell, **attributes)
    output, hidden = getattr(opset18, operator)(x, w, r, b, lengths, hidden, **attributes)
    return output, hidden, opset18.Identity(cell)


def _dft_translation(pairs: Any) -> Any:
    from onnxscript import opset18

    return opset18.DFT(pairs, axis=1)


def _quantized_translation(x: Any, scale: Any, zero_point: Any, axis: int) -> Any:
    from onnxscript import opset18

    integers = opset18.QuantizeLinear(x, scale, zero_point, axis=axis)
    return opset18.DequantizeLinear(integers, scale, zero_point, axis=axis)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    dft: _dft_translation,
    recurrent: _recurrent_translation,
    quantized: _quantized_translation,
}
