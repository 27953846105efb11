"""Reads `--input`, and the old `--input_shape` and `--model_input_type`."""

from __future__ import annotations

import re
from dataclasses import replace

from onnxport import Axis, Input, InputError, parse_shape
from onnxport_generic.options import Options

_FORM = "Write NAME:SHAPE[:DTYPE][:LOW..HIGH][:mask], like images:1x3x224x224:float32:0..1."


def described_inputs(options: Options) -> dict[str, Input]:
    pairs = _old_form(options) if options.input_shape else _new_form(options.input)
    if len(dict(pairs)) < len(pairs):
        raise InputError("Two inputs have the same name.", "Give each --input its own name.")
    if not options.input_shape and not options.keep_batch:
        return dict(pairs)  # The core finds the batch axis.
    keep_batch = bool(options.input_shape) if options.keep_batch is None else options.keep_batch
    first = next((spec.shape[0] for _, spec in pairs if spec.shape), 1)
    assert isinstance(first, int)
    batch = Axis("batch", first, dynamic=not keep_batch)
    return {
        name: replace(spec, shape=(batch, *spec.shape[1:])) if spec.shape[:1] == (first,) else spec
        for name, spec in pairs
    }


def _new_form(texts: list[str]) -> list[tuple[str, Input]]:
    pairs = []
    for index, text in enumerate(texts):
        parts = [part.strip() for part in text.split(":")]
        if re.match(r"[\d\[(]", parts[0]):
            parts.insert(0, "input" if len(texts) == 1 else f"input_{index}")
        if len(parts) < 2 or not parts[0]:
            raise InputError(f"--input {text} lacks a name or a shape.", _FORM)
        pairs.append((parts[0], _input(text, parts[0], parts[1], parts[2:])))
    return pairs


def _input(text: str, name: str, shape: str, extras: list[str]) -> Input:
    ranges = [part for part in extras if ".." in part]
    dtypes = [part for part in extras if ".." not in part and part != "mask"]
    if len(ranges) > 1 or len(dtypes) > 1:
        raise InputError(f"--input {text} has more than one range or dtype.", _FORM)
    sizes = parse_shape(shape)
    is_mask = "mask" in extras or (
        name.endswith("attention_mask") and len(sizes) == 2 and not ranges
    )
    if is_mask and not sizes:
        raise InputError(f"--input {text} is a mask without an axis.", _FORM)
    spec = Input(sizes, dtypes[0] if dtypes else "int64" if is_mask else "float32")
    if not ranges:
        return replace(spec, padding_mask=is_mask)
    try:
        low, high = (
            int(n) if re.fullmatch(r"-?\d+", n) else float(n) for n in ranges[0].split("..")
        )
    except ValueError:
        raise InputError(f"--input {text} has no readable range.", _FORM) from None
    return replace(spec, range=(low, high), padding_mask=is_mask)


def _old_form(options: Options) -> list[tuple[str, Input]]:
    shapes = [parse_shape(text) for text in (options.input_shape or "").split("/")]
    dtypes = re.split("[,/]", options.model_input_type or "float32")
    if len(dtypes) not in (1, len(shapes)):
        raise InputError(
            f"--model-input-type lists {len(dtypes)} dtypes for {len(shapes)} inputs.",
            "Give one for each input, or one for all.",
        )
    return [
        (f"input_{index}", Input(shape, dtypes[index % len(dtypes)]))
        for index, shape in enumerate(shapes)
    ]
