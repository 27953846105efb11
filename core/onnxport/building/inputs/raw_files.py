"""Reads an image, a video or a volume as samples, by the steps that the file will record."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxport._runner import data, errors, network, pipeline, vocabulary
from onnxport._runner.steps import generation
from onnxport._support import context
from onnxport.building.inputs.pixels import PIXELS_ADVICE
from onnxport.building.inputs.plan import Plan
from onnxport.building.steps.assembly import network_for
from onnxport.building.steps.pixel_steps import (
    call_of,
    geometry_steps,
    scaling_steps,
    takes_one_image,
)
from onnxport.errors import InputError
from onnxport.spec import Feed

_ROWS_PER_FILE = 3
"""A video has dozens of views and a volume hundreds of windows, and they resemble each other."""
_ANY_IMAGE = pipeline.Pipeline(vocabulary.parse([{"kind": "decode_image"}, {"kind": "run"}]))


def read(path: Path, plan: Plan, steps: pipeline.Pipeline | None, label: str) -> Feed | None:
    """Turn an image, a video or a volume into inputs, by the steps that the file will record.

    Returns None for a kind of file that is no sample.
    """
    is_image = _ANY_IMAGE.takes(path) and not (steps and steps.takes_text)
    if steps and steps.can_prepare and steps.takes(path):
        try:
            # An image of another size is still of use, so no limit must stop its decoding.
            takes = None if is_image else network_for(plan)
            return _fitted(_rows(path, steps, label, takes), steps, plan)
        except errors.BadFile as error:
            if not (is_image and plan.specs[0].pixels and len(plan.specs) == 1):
                raise InputError(
                    f"The sample {label} does not fit: {error}.",
                    "Remove it, or allow its size with --dynamic.",
                ) from error
            context.notice(
                f"Some samples were resized to fit, and the runner refuses them: {error}."
            )
    return _at_the_typical_size(path, plan) if is_image else None


def require_readable(path: Path, steps: pipeline.Pipeline | None) -> None:
    """Raise if the runner's decoder refuses a sample that the plugin has read."""
    if steps and steps.can_prepare and steps.takes(path) and not steps.takes_text:
        state = data.Data(path)
        with _as_input_error(str(path)), steps.blaming(0):
            steps.steps[0].apply(state)
        _pass_on_notes(state, str(path))


def _at_the_typical_size(path: Path, plan: Plan) -> Feed:
    spec = plan.specs[0]
    if len(plan.specs) > 1 or not takes_one_image(plan):
        raise InputError(
            f"The sample {path} is an image, and the model takes more than one image.",
            "Give --samples as .npy files, or .npz files with an array for each input.",
        )
    if spec.pixels is None:
        raise InputError(f"The sample {path} is an image, which must be prepared.", PIXELS_ADVICE)
    entries = [*geometry_steps(spec), *scaling_steps(spec), call_of(spec)]
    steps = pipeline.Pipeline(vocabulary.parse(entries))
    return _fitted(_rows(path, steps, str(path)), steps, plan)


def _fitted(rows: Feed, steps: pipeline.Pipeline, plan: Plan) -> Feed:
    """Give the rows the dtypes and ranks of the inputs.

    Raises `BadFile` for a size out of range.
    """
    takes = network_for(plan)
    if isinstance(steps.inference, generation.Generate):
        cache = generation.empty_cache(takes, rows=1)
        rows = [*rows, *(cache[name] for name in plan.names if name in cache)]
    steps.inference.adapted(takes).require_fit(rows)
    return [
        network.cast(array if array.ndim == len(tensor.shape) else array[0], tensor)
        for array, tensor in zip(rows, takes.inputs, strict=True)
    ]


def _rows(
    path: Path, steps: pipeline.Pipeline, label: str, takes: network.Network | None = None
) -> Feed:
    with _as_input_error(label):
        state = steps.prepare(path, network=takes)
        _pass_on_notes(state, label)
        with steps.blaming(steps.call):
            return steps.inference.some_rows(state, _ROWS_PER_FILE)


def _pass_on_notes(state: data.Data, label: str) -> None:
    """Make a notice of each kind of note, for the first sample that has it."""
    run = context.current()
    for note in state.notes:
        if run and not any(_kind_of(told).endswith(_kind_of(note)) for told in run.notices):
            context.notice(f"The sample {label}, and perhaps others: {note}")


def _kind_of(note: str) -> str:
    return re.sub(r"[-\d]", "", note)


@contextmanager
def _as_input_error(label: str) -> Iterator[None]:
    try:
        yield
    except errors.BadFile as error:
        cure = "Save it again" if "cannot be read" in str(error) else "Change it"
        raise InputError(
            f"The sample {label} {str(error).removeprefix('It ')}", f"{cure}, or remove it."
        ) from error
    except errors.BadModel as error:
        raise InputError(str(error)) from error
