"""The runner's steps on images and arrays, as nodes that take a whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxport._runner import pipeline, step
from onnxport._runner.steps import arrays, detection, images
from onnxport.end_to_end import resizing, sizes
from onnxport.end_to_end.writer import PREFIX, merged, padded, writer_of
from onnxport.graph.builder import END, Expr


@dataclass
class Batch:
    """The runner's `Data`, for images of one size. Each pair holds x and then y."""

    values: Expr
    original_size: Expr
    input_size: Expr
    scale: Expr
    offset: Expr
    rank: int = 4
    views: int = 1
    """How many rows in turn belong to one image."""

    @classmethod
    def of(cls, pixels: Expr) -> Batch:
        size, graph = _size_of(pixels), pixels.builder
        return cls(pixels, size, size, graph.constant([1, 1], "f4"), graph.constant([0, 0], "f4"))


def resized_name(position: int) -> str:
    """Return the name of what the resizing step at this position gives."""
    return f"{PREFIX}/resized_{position}"


def apply(steps: Sequence[step.Step], positions: range, batch: Batch) -> None:
    for position in positions:
        _LOWERINGS[steps[position].kind](steps[position], batch)
        if isinstance(steps[position], images.Resizing):
            batch.values = writer_of(batch.values).named(batch.values, resized_name(position))


def obstacle(steps: pipeline.Pipeline) -> str | None:
    """Name the first step that cannot be put in a graph, if there is one."""
    is_bytes, views = True, 1
    for position, each in enumerate(steps.steps):
        settings, is_before = each.to_dict(), position < steps.call
        if each.kind == "missing":
            return str(settings["name"])
        is_known = each.kind in (*_LOWERINGS, "decode_image", "run", *ANSWERS)
        is_misplaced = each.kind in (_AFTER_THE_NETWORK if is_before else _ON_IMAGES)
        is_resizing_floats = isinstance(each, images.Resizing) and not is_bytes
        if not is_known or is_misplaced or is_resizing_floats or not _has_usual_settings(each):
            return steps.name_of(position)
        is_byte_pad = each.kind == "pad" and _are_bytes(settings["value"])
        is_bytes &= is_byte_pad or each.kind not in (
            "pad",
            "normalize",
            "softmax",
            "sigmoid",
            "log",
        )
        views = {"mirror": views * 2, "average_rows": 1}.get(each.kind, views)
    is_one_row = views == 1 and (steps.steps[-1].kind in _ROWS or not _has(steps, "mirror"))
    return None if is_one_row else "the mirrored copy of each image"


def _has(steps: pipeline.Pipeline, kind: str) -> bool:
    return any(each.kind == kind for each in steps.steps)


def _has_usual_settings(each: step.Step) -> bool:
    settings = each.to_dict()
    if isinstance(each, images.Resizing):
        return resizing.can_resize(each)
    if isinstance(each, images.CropShare):
        return all(map(sizes.as_fraction, (each.height, each.width)))
    crosses_rows = 0 in (settings.get("axis"), settings.get("to"))
    takes_more = settings.get("inputs", ["values"]) != ["values"]
    return not (crosses_rows or takes_more or settings.get("views", 1) != 1)


def _size_of(pixels: Expr) -> Expr:
    return pixels.shape().taken(0, pixels.builder.constant([2, 1]))


def _are_bytes(values: Sequence[float]) -> bool:
    return all(value in range(256) for value in values)


def _resize(each: images.Resize | detection.ResizeShortSide, batch: Batch) -> None:
    old = batch.values.size(1), batch.values.size(2)
    is_to_box = isinstance(each, images.Resize)
    size_for: Any = sizes.of_resize if is_to_box else sizes.of_short_side
    height, width = size_for(each, *old)
    batch.input_size = height.builder.joined([width, height])
    change = batch.input_size.to("f4") / _size_of(batch.values).to("f4")
    batch.values = resizing.resized(batch.values, each, height, width)
    batch.scale, batch.offset = batch.scale * change, batch.offset * change


def _crop(each: images.Crop, batch: Batch) -> None:
    size = batch.values.builder.constant([each.width, each.height])
    _cut(batch, size, each.rounding == "half_even", each.odd_padding == "before")


def _crop_share(each: images.CropShare, batch: Batch) -> None:
    short = batch.values.size(1).at_most(batch.values.size(2))
    sides = [sizes.share_of(short, share) for share in (each.width, each.height)]
    _cut(batch, short.builder.joined(sides), to_even=False, pads_before=True)


def _cut(batch: Batch, size: Expr, to_even: bool, pads_before: bool) -> None:
    own, graph = _size_of(batch.values), size.builder
    lack, spare = (size - own).at_least(0), (own - size).at_least(0)
    before = (lack + int(pads_before)) / 2
    corner = sizes.halved_to_even(spare) if to_even else spare / 2
    inside = batch.values.op("Slice", corner, corner + size, graph.constant([2, 1]))
    batch.values = padded(inside, _on_each_axis(before), _on_each_axis(lack - before))
    batch.input_size, batch.offset = size, batch.offset + (before - corner).to("f4")


def _on_each_axis(pair: Expr) -> list[Expr | int]:
    return [0, pair.taken(0, pair.builder.constant([1, 0])), 0]


def _pad(each: images.Pad, batch: Batch) -> None:
    own, graph = _size_of(batch.values), batch.values.builder
    size = own.at_least(graph.constant([each.width, each.height]))
    size = (size + (each.multiple - 1)) / each.multiple * each.multiple
    before = (size - own) / 2 * int(each.centred)
    borders = graph.joined([*_on_each_axis(before), *_on_each_axis(size - own - before)])
    values = batch.values if _are_bytes(each.value) else batch.values.to("f4")
    if len(set(each.value)) == 1:
        batch.values = values.op("Pad", borders, each.value[0])
    else:
        planes = (
            values.sliced(3, n, n + 1).op("Pad", borders, v) for n, v in enumerate(each.value)
        )
        batch.values = graph.joined(list(planes), axis=3)
    batch.input_size, batch.offset = size, batch.offset + before.to("f4")


def _flipped(values: Expr, axis: int) -> Expr:
    return values.op("Slice", *(values.builder.constant([n]) for n in (-1, -END, axis, -1)))


def _mirror(each: images.Mirror, batch: Batch) -> None:
    pair = [view.unsqueezed(1) for view in (batch.values, _flipped(batch.values, 2))]
    batch.values, batch.views = merged(batch.values.builder.joined(pair, axis=1)), batch.views * 2


def _move_axis(each: arrays.MoveAxis, batch: Batch) -> None:
    order = list(range(batch.rank))
    order.insert(each.to % batch.rank, order.pop(each.axis))
    batch.values = batch.values.transposed(*order)


def _normalize(each: arrays.Normalize, batch: Batch) -> None:
    shape = [-1, *[1] * (batch.rank - 1 - each.axis % batch.rank)]
    mean, std = (
        batch.values.builder.constant(np.reshape(numbers, shape), "f4")
        for numbers in (each.mean, each.std)
    )
    batch.values = (batch.values.to("f4") - mean) / std


def _average_rows(each: arrays.AverageRows, batch: Batch) -> None:
    views = batch.values.to("f4").reshaped(-1, batch.views, batch.values.shape().sliced(0, 1, END))
    batch.values, batch.views = views.averaged(1).squeezed(1), 1


def _of_values(function: Callable[[Any, Expr], Expr]) -> Callable[[Any, Batch], None]:
    def lowering(each: step.Step, batch: Batch) -> None:
        batch.values = function(each, batch.values)

    return lowering


def _unit_length(each: arrays.UnitLength, values: Expr) -> Expr:
    values = values.to("f4")
    return values / (values * values).summed(1).op("Sqrt").at_least(1e-12)


def _sigmoid(each: arrays.Sigmoid, values: Expr) -> Expr:
    # ONNX Runtime's Sigmoid is an approximation, which loses small probabilities.
    return ((values.to("f4") * -1).op("Exp") + 1).op("Reciprocal")


_LOWERINGS: dict[str, Callable[[Any, Batch], None]] = {
    "resize": _resize,
    "resize_short_side": _resize,
    "crop": _crop,
    "crop_share": _crop_share,
    "pad": _pad,
    "mirror": _mirror,
    "move_axis": _move_axis,
    "normalize": _normalize,
    "average_rows": _average_rows,
    "unit_length": _of_values(_unit_length),
    "sigmoid": _of_values(_sigmoid),
    "reverse": _of_values(lambda each, values: _flipped(values, each.axis)),
    "softmax": _of_values(lambda each, values: values.to("f4").op("Softmax", axis=each.axis)),
    "log": _of_values(lambda _, v: v.to("f4").at_least(float(np.finfo("f4").tiny)).op("Log")),
    "left_out": _of_values(lambda _, values: values),
}
_ON_IMAGES = ("resize", "resize_short_side", "crop", "crop_share", "pad", "mirror")
_AFTER_THE_NETWORK = ("average_rows", "unit_length")
_ROWS = {"classify": "scores", "embedding": "embedding"}
ANSWERS = {**_ROWS, "boxes": "boxes"}
"""The output that each kind of answer is read from."""
