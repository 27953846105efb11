"""`--pixels` and `--input-format`: which input is an image, and in what form the file takes it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from onnxport.building.inputs.plan import InputChoices, Plan, size_of
from onnxport.building.inputs.syntax import parse_pixels
from onnxport.errors import InputError
from onnxport.spec import Array, Input, Pixels

PIXELS_ADVICE = "Say how the model expects them, as in --pixels imagenet or --pixels 0..1"
_BY_RANGE: dict[tuple[float, ...], str] = {(0, 255): "0..255", (0, 1): "0..1", (-1, 1): "-1..1"}


def with_image_options(plan: Plan, choices: InputChoices) -> Plan:
    """Apply `--pixels` and `--input-format`."""
    if choices.pixels:
        plan = _with_pixels(plan, parse_pixels(choices.pixels))
        plan = replace(plan, described=replace(plan.described, read_sample=None))
    elif (index := _image_index(plan)) is not None:
        # A range such as 0..1 implies the scale of the pixels. That is not assumed for a plugin
        # that reads images itself, because it may preprocess them in other ways too.
        spec = plan.specs[index]
        if not spec.pixels and not plan.described.read_sample and (fields := _from_range(spec)):
            plan = _with_pixels(plan, fields)
    return _taking_bytes(plan) if choices.input_format == "uint8-nhwc" else plan


def _from_range(spec: Input) -> dict[str, Any]:
    """Return the fields of `Pixels` that an input's value range implies, if it is a common one."""
    word = _BY_RANGE.get(tuple(spec.range or ()))
    return parse_pixels([word]) if word else {}


def _image_index(plan: Plan) -> int | None:
    """Return the first input that is marked as an image, or else that is shaped like one."""
    marked = [index for index, spec in enumerate(plan.specs) if spec.pixels]
    likely = [index for index, spec in enumerate(plan.specs) if _channel_axis(spec)]
    # A model that takes a list of images has no batch axis in them.
    in_list = [
        index
        for index, (name, spec) in enumerate(plan.described.inputs.items())
        if name.endswith(".0") and len(spec.shape) == 3 and spec.shape[0] in (1, 3)
    ]
    return next(iter(marked or likely or in_list), None)


def _channel_axis(spec: Input) -> int | None:
    axes = (1, 3) if len(spec.shape) == 4 else ()
    return next((axis for axis in axes if size_of(spec.shape[axis]) in (1, 3)), None)


def _with_pixels(plan: Plan, fields: dict[str, Any]) -> Plan:
    if (index := _image_index(plan)) is None:
        raise InputError("--pixels needs an input with four axes, and one or three channels.")
    specs = plan.specs
    spec = specs[index]
    if spec.pixels is None:
        fields = _from_range(spec) | fields
        if "std" not in fields:
            raise InputError("--pixels does not give the scale of the values.", PIXELS_ADVICE)
    pixels = replace(spec.pixels or Pixels(channel_axis=_channel_axis(spec) or 0), **fields)
    channels = size_of(spec.shape[pixels.channel_axis])
    if {len(pixels.mean), len(pixels.std)} - {1, channels}:
        raise InputError(f"--pixels gives three channels, and the input has {channels}.")
    if pixels.bgr and channels != 3:
        raise InputError(f"--pixels bgr needs three channels, and the input has {channels}.")
    specs[index] = replace(spec, pixels=pixels)
    return plan.with_specs(specs)


def _taking_bytes(plan: Plan) -> Plan:
    """Replace each image input with one of uint8 RGB values, with the channels last."""
    converted = {name: spec for name, spec in plan.described.inputs.items() if spec.pixels}
    if _image_index(plan) is None:
        raise InputError("--input-format is for images, and no input is one.", "Drop it.")
    if not converted:
        raise InputError("--input-format needs to know how images are prepared.", PIXELS_ADVICE)
    plan = plan.with_specs([_as_bytes(spec) if spec.pixels else spec for spec in plan.specs])
    plugin_sampler = plan.described.sampler

    def sampler(drawn: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Call the plugin's sampler with the images in the model's own form.

        The plugin's sampler expects preprocessed images, and may change only other inputs.
        """
        assert plugin_sampler is not None
        images = {name: prepared(drawn[name], spec) for name, spec in converted.items()}
        changed = plugin_sampler(drawn | images, rng)
        return {name: values for name, values in changed.items() if name not in images}

    # The plugin's own samples are in the model's form, which the file no longer takes.
    described = replace(
        plan.described, sampler=sampler if plugin_sampler else None, read_sample=None
    )
    return replace(plan, described=described, converted=converted)


def _as_bytes(spec: Input) -> Input:
    assert spec.pixels is not None
    shape = list(spec.shape)
    shape.append(shape.pop(spec.pixels.channel_axis))
    pixels = replace(spec.pixels, mean=(0.0,), std=(1.0,), bgr=False, channel_axis=len(shape) - 1)
    return Input(shape, "uint8", range=(0, 255), pixels=pixels)


def prepared(images: Array, spec: Input) -> Array:
    """Preprocess uint8 RGB images, with the channels last, into what `spec` describes."""
    pixels = spec.pixels
    assert pixels is not None
    ordered = images[..., ::-1] if pixels.bgr else images
    mean, std = (np.asarray(values, np.float32) for values in (pixels.mean, pixels.std))
    return np.moveaxis((ordered.astype(np.float32) - mean) / std, -1, pixels.channel_axis)


def metadata(plan: Plan, has_own_pixels: bool) -> dict[str, Any]:
    """Return what the options change in the metadata for consumers."""
    spec = next((spec for spec in plan.specs if spec.pixels), None)
    if spec is None or spec.pixels is None or not (plan.converted or has_own_pixels):
        return {}
    pixels = spec.pixels
    if len(spec.shape) == 4:
        layout = "NCHW" if pixels.channel_axis == 1 else "NHWC"
    elif len(spec.shape) == 3 and pixels.channel_axis in (0, 2):
        layout = "CHW" if pixels.channel_axis == 0 else "HWC"
    else:
        layout = "channels last" if plan.converted else "channels first"
    color_order = "BGR" if pixels.bgr else "RGB"
    if size_of(spec.shape[pixels.channel_axis]) == 1:
        color_order = "grey"
    metadata: dict[str, Any] = {"layout": layout, "color_order": color_order}
    if plan.converted:
        return metadata | {"value_range": [0, 255], "normalization_inside": True}
    return metadata | {"mean": list(pixels.mean), "std": list(pixels.std)}
