"""Resizes [images, height, width, channels] of bytes to the very bytes of OpenCV or Pillow.

Both compute in fixed point, which ONNX's Resize does not. Here the weights are computed in the
graph, and all sums are whole numbers that float32 holds exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from onnxport._runner.steps.images import Resizing
from onnxport.end_to_end.writer import writer_of
from onnxport.graph.builder import Expr

_OPENCV_ONE = 2048
_PILLOW_ONE = 2**22
_HALF_OF_THE_BITS = 2048
_GROUP = 8
"""So many neighbouring new pixels share one window of old ones, and one product of matrices."""


def can_resize(step: Resizing) -> bool:
    return step.library == "pillow" or step.filter in ("nearest", "bilinear", "bicubic")


def resized(images: Expr, step: Resizing, height: Expr, width: Expr) -> Expr:
    if step.filter == "nearest":
        for axis, new in ((1, height), (2, width)):
            images = images.taken(axis, _nearest(images.size(axis), new, step.library))
        return images
    if step.library == "opencv":
        return (_opencv_linear if step.filter == "bilinear" else _opencv_cubic)(
            images, height, width
        )
    down, across = (
        _pillow_weights(images.size(axis), new, step.filter)
        for axis, new in ((1, height), (2, width))
    )

    def across_first() -> Expr:
        narrow = _pillow_pass(images.transposed(2, 0, 1, 3), width, *across)
        return _pillow_pass(narrow.transposed(2, 1, 0, 3), height, *down).transposed(1, 0, 2, 3)

    def down_first() -> Expr:
        low = _pillow_pass(images.transposed(1, 0, 2, 3), height, *down)
        return _pillow_pass(low.transposed(2, 1, 0, 3), width, *across).transposed(1, 2, 0, 3)

    # Pillow rounds between its passes, and its releases differ in which comes first.
    lost_rows, lost_columns = images.size(1) - height, images.size(2) - width
    if _starts_downwards(90, 20):
        is_tall = lost_rows > lost_columns * 2
    elif _starts_downwards(2100, 20):
        is_tall = images.size(1) > images.size(2) * 100
    else:
        return across_first()
    return writer_of(images).choice(is_tall & (lost_rows > 0), down_first, across_first)


def _starts_downwards(height: int, width: int) -> bool:
    """Return whether the installed Pillow shrinks the height of such an image before its width."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width), np.uint8))
    return image.resize((15, 30)).tobytes() != image.resize((15, height)).resize((15, 30)).tobytes()


def _wide(number: Expr) -> Expr:
    """Convert to float64, in which both libraries place their pixels, if the file may have it."""
    return number.to(writer_of(number).widest_float)


def _nearest(old: Expr, new: Expr, library: str) -> Expr:
    cells, graph = _wide(old.builder.counting(new)), old.builder
    if library == "opencv":
        places = cells * (_wide(new) / _wide(old)).op("Reciprocal")
    else:  # Pillow adds up its steps, and their rounding decides a tie.
        step = _wide(old) / _wide(new)
        places = step.where(cells > 0, step / 2).op("CumSum", graph.constant(0))
    return places.to(np.int64).at_most(old - 1)


def _opencv_places(old: Expr, new: Expr) -> tuple[Expr, Expr]:
    """Return for each new cell the old one before it, and how far beyond that it lies."""
    twice = (old.builder.counting(new) * 2 + 1) * old - new
    # The whole part is taken first, for a runtime that divides loosely or lacks float64.
    whole = twice / (new * 2)
    places = (_wide(whole) + _wide(twice - whole * new * 2) / _wide(new * 2)).to("f4")
    return places.op("Floor").to(np.int64), places - places.op("Floor")


def _taps(images: Expr, axis: int, cells: Expr) -> Expr:
    return images.taken(axis, cells.at_least(0).at_most(images.size(axis) - 1))


def _opencv_linear(images: Expr, height: Expr, width: Expr) -> Expr:
    def weights(shares: Expr) -> list[Expr]:
        return [(share * _OPENCV_ONE).op("Round") for share in (1 - shares, shares)]

    rows, down = _opencv_places(images.size(1), height)
    columns, across = _opencv_places(images.size(2), width)
    across *= ((columns > -1) & (columns < images.size(2) - 1)).to("f4")
    # A last axis of three channels would make each product slow.
    across = across.unsqueezed(1).op("Expand", images.builder.joined([1, images.size(3)]))
    left, right = weights(across.reshaped(-1))
    parts = []
    for tap, weight in enumerate(weights(down.unsqueezed(1))):
        line = _taps(images, 1, rows + tap)
        first, second = (_taps(line, 2, columns + n).reshaped(0, 0, -1).to("f4") for n in (0, 1))
        level = ((first * left + second * right) * (1 / 16)).op("Floor")
        # level * weight >> 16, in two parts, since the product has 26 bits.
        high = (weight * (1 / 8)).op("Floor")
        low = (level * (weight * (1 / 8) - high)).op("Floor")
        parts.append(((level * high + low) * (1 / 8192)).op("Floor"))
    result = ((parts[0] + parts[1] + 2) * (1 / 4)).op("Floor").to(np.uint8)
    return result.reshaped(0, 0, width, images.size(3))


def _opencv_cubic(images: Expr, height: Expr, width: Expr) -> Expr:
    """OpenCV's own builds differ from each other by a level, and so may this."""
    for axis, new in ((1, height), (2, width)):
        cells, shares = _opencv_places(images.size(axis), new)
        shares = shares.unsqueezed(*range(1, 4 - axis))
        first, *others = (
            _taps(images, axis, cells + tap).to("f4") * _cubic((shares - tap).op("Abs"), -0.75)
            for tap in range(-1, 3)
        )
        images = sum(others, first)
    return images.op("Round").op("Clip", 0, 255).to(np.uint8)


def _cubic(x: Expr, a: float = -0.5) -> Expr:
    near, far = (x * (a + 2) - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return near.where(x < 1, far.where(x < 2, 0))


def _sinc(x: Expr) -> Expr:
    return ((x * math.pi).op("Sin") / (x * math.pi)).where(x > 0, 1)


def _lanczos(x: Expr) -> Expr:
    return (_sinc(x) * _sinc(x / 3)).where(x < 3, 0)


_PILLOW_FILTERS: dict[str, tuple[float, Callable[[Expr], Expr]]] = {
    "area": (0.5, lambda x: ((x > -0.5) & ~(x > 0.5)).to(x.dtype)),
    "bilinear": (1, lambda x: (1 - x.op("Abs")).at_least(0)),
    "bicubic": (2, lambda x: _cubic(x.op("Abs"))),
    "lanczos": (3, lambda x: _lanczos(x.op("Abs"))),
}
"""The reach and the function of each."""


def _pillow_pass(images: Expr, new: Expr, cells: Expr, weights: Expr) -> Expr:
    """Resize the first axis."""
    windows = images.reshaped(0, -1).taken(0, cells).to("f4")
    # A sum has 30 bits, so it is made in two parts.
    high = (weights * (1 / _HALF_OF_THE_BITS)).op("Round")
    low = ((weights * (1 / _HALF_OF_THE_BITS) - high) @ windows).op("Floor")
    levels = (high @ windows + low + _HALF_OF_THE_BITS / 2) * (1 / _HALF_OF_THE_BITS)
    result = levels.op("Floor").op("Clip", 0, 255).to(np.uint8)
    return result.reshaped(-1, images.shape().sliced(0, 1, 4)).sliced(0, 0, new)


def _pillow_weights(old: Expr, new: Expr, filter: str) -> tuple[Expr, Expr]:
    """Return each group's old cells, and their weights as [groups, new cells, old cells]."""
    graph, (reach, function) = old.builder, _PILLOW_FILTERS[filter]
    scale = _wide(old) / _wide(new)
    stretch = scale.at_least(1)
    own = graph.counting((new + (_GROUP - 1)) / _GROUP * _GROUP).at_most(new - 1)
    centres = (_wide(own.reshaped(-1, _GROUP, 1)) + 0.5) * scale
    first = (centres - stretch * reach + 0.5).to(np.int64).at_least(0)
    end = (centres + stretch * reach + 0.5).to(np.int64).at_most(old)
    length = (scale * (_GROUP - 1) + stretch * (2 * reach)).to(np.int64) + 2
    cells = first.sliced(1, 0, 1) + graph.counting(length.at_most(old))
    distances = (_wide(cells) - centres + 0.5) * stretch.op("Reciprocal")
    weights = function(distances).where(~(cells < first) & (cells < end), 0)
    weights = weights / weights.summed(2) * _PILLOW_ONE
    whole = (weights + 0.5).where(weights > 0, weights - 0.5).to(np.int64)
    return cells.squeezed(1).at_most(old - 1), whole.to("f4")
