"""Rules that write Fourier transforms as convolutions and matrix products."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import END, Builder, Expr
from onnxport.graph.queries import Facts, attributes_of, constant, input_of
from onnxport.graph.rules import Rule, each_node

_BLOCK = 128
"""A signal is transformed in blocks of this length, so that no matrix has length**2 elements."""
_AXIS_AS_INPUT = 20

Complex = tuple[Expr, Expr]


def _has_convolution(facts: Facts, node: ir.Node) -> bool:
    """Tell whether ONNX Runtime has a Conv for the signal's dtype."""
    return facts.dtype(node.inputs[0]) != ir.DataType.DOUBLE


def _stft(builder: Builder, node: ir.Node) -> Expr | None:
    """Write each bin of each frame as the signal's convolution with one windowed wave."""
    signal, step, window, given = (input_of(node, position) for position in range(4))
    shape, window_shape = builder.facts.shape(signal), builder.facts.shape(window) or [None]
    hop, stated = constant(step), constant(given)
    length = window_shape[0] if stated is None else stated.item()
    if hop is None or not length or not shape or not (len(shape) == 2 or shape[-1]):
        return None
    bins = length // 2 + 1 if attributes_of(node).get("onesided", 1) else length
    angles = np.outer(np.arange(bins), np.arange(length)) % length * (2 * np.pi / length)
    cos, sin = np.cos(angles), np.sin(angles)
    # By bin, by part of the result, by part of the signal, and by sample.
    waves = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1, 3)
    parts = 1 if len(shape) == 2 else shape[-1]
    values = builder.input(0)
    kernels = builder.constant(waves[:, :, :parts].reshape(2 * bins, -1, length), values.dtype)
    if window is not None:
        kernels = kernels * builder.read(window)
    channels = values.unsqueezed(1) if len(shape) == 2 else values.transposed(0, 2, 1)
    frames = channels.op("Conv", kernels, kernel_shape=[length], strides=[hop.item()])
    return frames.transposed(0, 2, 1).reshaped(0, 0, bins, 2)


def _dft(builder: Builder, node: ir.Node) -> Expr | None:
    facts, settings, signal = builder.facts, attributes_of(node), builder.input(0)
    axis = settings.get("axis", -2 if facts.opset >= _AXIS_AS_INPUT else 1)
    if input_of(node, 2) is not None:
        axis = None if (given := constant(node.inputs[2])) is None else given.item()
    if axis is None or not (shape := facts.shape(signal.value)) or shape[-1] is None:
        return None
    axis %= (rank := len(shape))
    order = [*(n for n in range(rank - 1) if n != axis), rank - 1, axis]
    is_inverse, is_onesided = settings.get("inverse", 0), settings.get("onesided", 0)

    samples = signal.size(axis)
    length = (samples - 1) * 2 if is_inverse and is_onesided else samples
    if stated := builder.optional_input(1):
        length = stated.to("int64").reshaped(1)
    half = length / 2 + 1
    samples = samples.at_most(half if is_inverse and is_onesided else length)
    bins = half if is_onesided and not is_inverse else length

    # The runtimes that lack this operator lack float64 too.
    moved = signal.to("float32").transposed(*order).sliced(-1, 0, samples)
    if is_inverse and is_onesided:
        # Each term stands for its mirror image too, except for the first and the middle one.
        is_own_mirror = (builder.counting(samples) * 2).op("Mod", length) < 1
        moved = moved * (2 - is_own_mirror.to("float32"))
    rows = moved.reshaped(-1, shape[-1], samples)
    real, imag = _transform(rows, shape[-1] == 2, samples, length, bins, 1 if is_inverse else -1)
    result = real if is_inverse and is_onesided else builder.joined([real, imag], 1)
    if is_inverse:
        result = result / length.to("float32")
    result = result.reshaped(moved.shape().sliced(0, 0, rank - 2), -1, bins)
    return result.transposed(*np.argsort(order).tolist()).to(signal.dtype)


def _transform(
    rows: Expr, is_complex: bool, samples: Expr, length: Expr, bins: Expr, sign: int
) -> Complex:
    """Transform [rows, parts, samples] into a real and an imaginary part, each [rows, 1, bins].

    Each block is transformed as if it began the signal, and then turned by the phase of its start.
    """
    builder = rows.builder
    count = (samples + (_BLOCK - 1)) / _BLOCK
    padded = rows.op("Pad", builder.joined([0, 0, 0, 0, 0, count * _BLOCK - samples]))
    real = padded.sliced(1, 0, 1).reshaped(0, -1, _BLOCK)
    cos, sin = _waves(builder.constant(np.arange(_BLOCK)), length, bins, sign)
    blocks = real @ cos, real @ sin
    if is_complex:
        imag = padded.sliced(1, 1, END).reshaped(0, -1, _BLOCK)
        blocks = blocks[0] - imag @ sin, blocks[1] + imag @ cos
    cos, sin = _waves(builder.counting(count) * _BLOCK, length, bins, sign)
    turned = blocks[0] * cos - blocks[1] * sin, blocks[0] * sin + blocks[1] * cos
    return turned[0].summed(1), turned[1].summed(1)


def _waves(times: Expr, length: Expr, bins: Expr, sign: int) -> Complex:
    """Return the cosine and the sine for each time and bin.

    Whole turns are removed in integers, so that the angles keep their digits.
    """
    steps = (times.unsqueezed(1) * times.builder.counting(bins)).op("Mod", length)
    angles = steps.to("float32") / length.to("float32") * (sign * 2 * np.pi)
    return angles.op("Cos"), angles.op("Sin")


STFT_AS_CONVOLUTION = Rule(
    "wrote STFT as a convolution", {"STFT"}, each_node(_stft), _has_convolution
)
DFT_AS_PRODUCTS = Rule("wrote DFT as matrix products", {"DFT"}, each_node(_dft))
