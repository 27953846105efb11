"""`--pixels` and `--input-format`: which input is an image, and in what form the file takes it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from onnxport.building.inputs.plan import Plan, size_of
from onnxport.building.inputs.syntax import parse_pixels
from onnxport.errors import InputError
from onnxport.options import Options
from onnxport.spec import Array, Input, Pixels

HOW_TO_SAY = "Say how the model expects them, as in --pixels imagenet or --pixels 0..1"
_BY_RANGE = {(0, 255): "0..255", (0, 1): "0..1", (-1, 1): "-1..1"}


def apply_options(plan: Plan, options: Options) -> Plan:
    if options.pixels:
        plan = _described(plan, parse_pixels(options.pixels))
        plan = replace(plan, described=replace(plan.described, read_sample=None))
    # A plugin that reads images itself may prepare them in ways that no range shows.
    elif (index := _image_index(plan)) is not None and not (
        plan.specs[index].pixels or plan.described.read_sample
    ):
        word = _BY_RANGE.get(tuple(plan.specs[index].range or ()))  # type: ignore[arg-type]
        plan = _described(plan, parse_pixels([word])) if word else plan
    return _taking_bytes(plan) if options.input_format == "uint8-nhwc" else plan


def _image_index(plan: Plan) -> int | None:
    marked = [index for index, spec in enumerate(plan.specs) if spec.pixels]
    likely = [index for index, spec in enumerate(plan.specs) if _channel_axis(spec)]
    return next(iter(marked or likely), None)


def _channel_axis(spec: Input) -> int | None:
    axes = (1, 3) if len(spec.shape) == 4 else ()
    return next((axis for axis in axes if size_of(spec.shape[axis]) in (1, 3)), None)


def _described(plan: Plan, fields: dict[str, Any]) -> Plan:
    if (index := _image_index(plan)) is None:
        raise InputError("--pixels needs an input with four axes, and one or three channels.")
    specs = plan.specs
    spec = specs[index]
    if spec.pixels is None:
        fields = parse_pixels([_BY_RANGE.get(tuple(spec.range or ()), "")]) | fields  # type: ignore[arg-type]
        if "std" not in fields:
            raise InputError("--pixels does not give the scale of the values.", HOW_TO_SAY)
    pixels = replace(spec.pixels or Pixels(channel_axis=_channel_axis(spec) or 1), **fields)
    channels = size_of(spec.shape[pixels.channel_axis])
    if {len(pixels.mean), len(pixels.std)} - {1, channels}:
        raise InputError(f"--pixels gives three channels, and the input has {channels}.")
    if pixels.bgr and channels != 3:
        raise InputError(f"--pixels bgr needs three channels, and the input has {channels}.")
    specs[index] = replace(spec, pixels=pixels)
    return plan.with_specs(specs)


def _taking_bytes(plan: Plan) -> Plan:
    converted = {name: spec for name, spec in plan.described.inputs.items() if spec.pixels}
    if _image_index(plan) is None:
        raise InputError("--input-format is for images, and no input is one.", "Drop it.")
    if not converted:
        raise InputError("--input-format needs to know how images are prepared.", HOW_TO_SAY)
    plan = plan.with_specs([_as_bytes(spec) if spec.pixels else spec for spec in plan.specs])
    own = plan.described.sampler

    def sampler(drawn: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        assert own is not None
        usual = {name: prepared(drawn[name], spec) for name, spec in converted.items()}
        return {name: new for name, new in own(drawn | usual, rng).items() if name not in usual}

    # The plugin's own samples are in the model's form, which the file no longer takes.
    described = replace(plan.described, sampler=own and sampler, read_sample=None)
    return replace(plan, described=described, example=None, converted=converted)


def _as_bytes(spec: Input) -> Input:
    assert spec.pixels is not None
    shape = list(spec.shape)
    shape.append(shape.pop(spec.pixels.channel_axis))
    pixels = replace(spec.pixels, mean=(0.0,), std=(1.0,), bgr=False, channel_axis=len(shape) - 1)
    return Input(shape, "uint8", range=(0, 255), pixels=pixels)


def prepared(images: Array, spec: Input) -> Array:
    """From RGB bytes with the channels last to the form of `spec`."""
    pixels = spec.pixels
    assert pixels is not None
    ordered = images[..., ::-1] if pixels.bgr else images
    mean, std = (np.asarray(values, np.float32) for values in (pixels.mean, pixels.std))
    return np.moveaxis((ordered.astype(np.float32) - mean) / std, -1, pixels.channel_axis)


def facts(plan: Plan, options: Options) -> dict[str, Any]:
    """What the options change in the metadata for consumers."""
    spec = next((spec for spec in plan.specs if spec.pixels), None)
    if spec is None or spec.pixels is None or not (plan.converted or options.pixels):
        return {}
    pixels, rank = spec.pixels, len(spec.shape)
    is_grey = size_of(spec.shape[pixels.channel_axis]) == 1
    layout = "NCHW" if pixels.channel_axis == 1 else "NHWC"
    told: dict[str, Any] = {
        "layout": layout if rank == 4 else "channels last" if plan.converted else "channels first",
        "color_order": "grey" if is_grey else "BGR" if pixels.bgr else "RGB",
    }
    if plan.converted:
        return told | {"value_range": [0, 255], "normalization_inside": True}
    return told | {"mean": list(pixels.mean), "std": list(pixels.std)}
