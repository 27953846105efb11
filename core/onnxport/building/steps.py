"""Assembles the steps of a file from the plugin's, the input's `Pixels` and the labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import errors, network, pipeline, vocabulary
from onnxport._support import context
from onnxport._support.arrays import numpy_dtype
from onnxport._support.files.labels import for_classes
from onnxport.building.inputs.plan import Plan, size_of
from onnxport.errors import InputError, listing
from onnxport.spec import Array, Feed, Input

_CALLS = ("run", "sliding_window", "generate")
_TRIAL_IMAGES = ((90, 200, 3), (200, 90, 3))
_OUTPUTS_OF_BOXES = {
    "queries": {"boxes_output": 1},
    "lists": {"boxes_output": 1, "classes_output": 2},
}
_OPTIONAL_OUTPUTS = ("keypoints_output", "masks_output")
_LETTERBOX_GREY = 114.0
Entry = dict[str, Any]


@dataclass(frozen=True)
class FileSteps:
    """The steps that go into the file's metadata."""

    pipeline: pipeline.Pipeline
    unlike_framework: str = ""
    """Why they are not meant to give the framework's own answer, if they are not."""

    @property
    def text(self) -> str:
        return vocabulary.to_text(self.pipeline.steps)


def assemble(
    given: Sequence[Mapping[str, Any]],
    plan: Plan,
    kept_outputs: Sequence[int],
    labels: Sequence[str],
    has_own_pixels: bool,
) -> FileSteps | None:
    """Join the plugin's steps with those that follow from the options. None if there are none.

    `has_own_pixels` tells that the user has said with `--pixels` how an image is prepared.
    """
    entries = [dict(entry) for entry in given]
    call = next((i for i, entry in enumerate(entries) if entry.get("kind") in _CALLS), None)
    if call is None:
        raise InputError("The plugin's steps never call the network.", "Add a step of kind run.")
    before, rest = entries[:call], _fitted(entries[call:], kept_outputs, labels)
    spec, reason = plan.specs[0], ""
    if has_own_pixels:
        reason = "--pixels replaces the framework's way to prepare an image"
    elif not _reads_only(kept_outputs, entries[call:]):
        reason = "--outputs leaves out an output that the answer is made from"

    steps = None
    if before or rest[0]["kind"] == "generate":
        scaling = _scaling_steps(spec) if spec.pixels else []
        steps = FileSteps(_parsed([*before, *scaling, *rest]), reason)
    is_image = spec.pixels is not None and takes_one_image(plan)
    if is_image and (steps is None or has_own_pixels):
        steps = _from_pixels(plan, rest, reason)
    elif is_image and steps and _has_other_size(steps, plan):
        context.notice("The file's steps resize to its fixed size, where the config has others.")
        reason = "the file has a fixed size, and the framework's preparation gives others"
        steps = _from_pixels(plan, rest, reason)
    if steps and (missing := steps.pipeline.missing):
        names = listing(dict.fromkeys(step.name for step in missing))
        context.notice(f"No step can express {names}, so the file's consumer must supply that.")
    return steps


def _from_pixels(plan: Plan, rest: list[Entry], reason: str) -> FileSteps | None:
    """Return the steps that follow from the input's `Pixels`, and then those of `rest`.

    The image is brought to the input's typical size, and so needs no sliding window.
    """
    spec, (call, *after) = plan.specs[0], rest
    inputs = call.get("inputs", ["values"])
    if len(inputs) != len(plan.specs):
        return None
    votes = [{"kind": "one_hot", "classes": call["classes"]}] if call.get("classes") else []
    entries = [*image_steps(spec, inputs=inputs, output=call["output"]), *votes, *after]
    return FileSteps(_parsed(entries), reason)


def _fitted(rest: list[Entry], kept_outputs: Sequence[int], labels: Sequence[str]) -> list[Entry]:
    """Point the steps at the file's own outputs, and give the labels to the answer.

    `rest` starts with the call. A plugin counts all outputs, and the file may keep fewer.
    """
    if not _reads_only(kept_outputs, rest):
        context.notice("--outputs leaves out an output that the answer is made from.")
        return [rest[0] | {"output": 0}]
    fitted = [
        entry | {key: kept_outputs.index(output) for key, output in _outputs_of(entry).items()}
        for entry in rest
    ]
    return [
        {"labels": list(labels)} | entry if entry.get("kind") in ("classify", "boxes") else entry
        for entry in fitted
    ]


def _outputs_of(entry: Entry) -> dict[str, int]:
    """Return the settings of a step that name an output of the network by its position."""
    defaults = {"output": 0} if entry.get("kind") in _CALLS else {}
    if entry.get("kind") == "boxes":
        defaults = _OUTPUTS_OF_BOXES.get(entry.get("layout", "queries"), {})
    named = [key for key in _OPTIONAL_OUTPUTS if entry.get(key) is not None]
    return {key: (defaults | entry)[key] for key in (*defaults, *named)}


def _reads_only(kept_outputs: Sequence[int], entries: Sequence[Entry]) -> bool:
    return all(output in kept_outputs for e in entries for output in _outputs_of(e).values())


def _parsed(entries: Sequence[Entry]) -> pipeline.Pipeline:
    """Parse the steps into a pipeline.

    A step with settings that the runner refuses counts as missing, and stops no export.
    """
    steps = []
    for number, entry in enumerate(entries, 1):
        try:
            steps.append(vocabulary.parse_step(_as_json(entry), number))
        except errors.BadModel as error:
            name = f"{entry.get('source') or entry.get('kind')} ({str(error).removesuffix('.')})"
            steps += vocabulary.parse([{"kind": "missing", "name": name}])
            steps += vocabulary.parse([{"kind": "run"}] if entry.get("kind") in _CALLS else [])
    try:
        return pipeline.Pipeline(steps)
    except errors.BadModel as error:
        raise InputError(f"The plugin's steps cannot be used. {error}") from error


def _as_json(value: Any) -> Any:
    """Turn the tuples and NumPy values that a plugin may give into lists and plain numbers."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _has_other_size(steps: FileSteps, plan: Plan) -> bool:
    """Return whether some images come out of the steps at a size that a fixed axis rules out."""
    if not steps.pipeline.can_prepare or steps.pipeline.steps[0].kind != "decode_image":
        return False
    declared = plan.declared_shapes()[0][1:]
    return any(
        isinstance(dim, int) and dim != size
        for shape in _trial_shapes(steps.pipeline)
        for dim, size in zip(declared, shape[1:], strict=False)
    )


def _trial_shapes(steps: pipeline.Pipeline) -> Iterator[tuple[int, ...]]:
    for shape in _TRIAL_IMAGES:
        try:
            yield steps.prepare(np.zeros(shape, np.uint8)).values.shape
        except errors.RunnerError:
            continue  # The export itself needs no codec, so a missing one must not stop it.


def network_for(plan: Plan, output_names: Sequence[str] = ()) -> network.Network:
    """Describe the file's inputs and outputs to the runner. Replace its `infer` to run it."""
    inputs = [
        network.Tensor(name, numpy_dtype(spec.dtype).name, shape)
        for name, spec, shape in zip(plan.names, plan.specs, plan.declared_shapes(), strict=True)
    ]
    ranges = {n: network.AxisRange(a.min, a.max, a.multiple) for n, a in plan.axes.items()}
    outputs = [network.Tensor(name, "", ()) for name in output_names]
    return network.Network(inputs, outputs, _nothing, ranges)


def _nothing(feed: Feed) -> Feed:
    """Stand in for `infer`. A lambda could not be sent to a child process."""
    return []


def takes_one_image(plan: Plan) -> bool:
    shape = plan.specs[0].shape
    is_in_list = len(shape) == 3 and next(iter(plan.described.inputs)).endswith(".0")
    return len(shape) == 4 or is_in_list


def image_steps(spec: Input, **run_settings: Any) -> list[Entry]:
    """Return the steps that bring an image file to the input's typical size and run the network."""
    run = {"kind": "run", "has_batch_axis": len(spec.shape) > 3, **run_settings}
    return [*_geometry_steps(spec), *_scaling_steps(spec), run]


def _geometry_steps(spec: Input) -> list[Entry]:
    """Return the steps from an image file to RGB at the input's typical size."""
    pixels = spec.pixels
    assert pixels is not None
    sizes = list(map(size_of, spec.shape))
    channels = sizes.pop(pixels.channel_axis)
    size = {"height": sizes[-2], "width": sizes[-1]}
    # There is no framework to follow, so an odd file gives what a person sees in it.
    as_seen = {"alpha": "blend", "depth": "fit", "pages": "refuse"}
    color = "grey" if channels == 1 else "rgb"
    steps: list[Entry] = [{"kind": "decode_image", "color": color, **as_seen}]
    resize = {"kind": "resize", "filter": pixels.interpolation, **size}
    if pixels.resize == "crop":
        # This is how torchvision and timm do it. 224 / 0.875 must not come out below 256.
        larger = {name: math.floor(side / pixels.crop_share + 1e-6) for name, side in size.items()}
        steps.append(resize | larger | {"fit": "cover", "rounding": "down"})
        steps.append({"kind": "crop", "rounding": "half_even", **size})
    elif pixels.resize == "pad":
        mean = list(map(float, pixels.mean))
        steps.append(resize | {"fit": "inside"})
        steps.append({"kind": "pad", "value": mean[::-1] if pixels.bgr else mean, **size})
    elif pixels.resize == "letterbox":
        steps.append(resize | {"library": "opencv", "fit": "inside", "rounding": "half_even"})
        steps.append({"kind": "pad", "value": [_LETTERBOX_GREY], "centred": True, **size})
    else:
        steps.append(resize)
    return steps


def _scaling_steps(spec: Input) -> list[Entry]:
    """Return the steps from RGB with the channels last to the input itself."""
    pixels = spec.pixels
    assert pixels is not None
    # The steps keep an axis of rows, also for an image in a list, which has none.
    rank = max(len(spec.shape), 4)
    axis = pixels.channel_axis % len(spec.shape) + rank - len(spec.shape)
    steps: list[Entry] = [{"kind": "reverse", "axis": -1}] if pixels.bgr else []
    if axis != rank - 1:
        steps.append({"kind": "move_axis", "axis": -1, "to": axis})
    if set(pixels.mean) != {0} or set(pixels.std) != {1}:
        mean, std = list(map(float, pixels.mean)), list(map(float, pixels.std))
        steps.append({"kind": "normalize", "mean": mean, "std": std, "axis": axis})
    return steps


def labels_for_scores(
    labels: Sequence[str] | Mapping[int, str], scores: Array, name: str
) -> list[str]:
    """Return a label for each column of the scores, or raise if the two do not fit."""
    if scores.ndim < 2 or set(scores.shape[2:]) - {1} or scores.dtype.kind in "iubc":
        raise InputError(
            f"Labels name the columns of scores as [batch, classes], and {name} is "
            f"{scores.dtype} {list(scores.shape)}.",
            "Drop --labels, or choose the scores with --outputs.",
        )
    return for_classes(labels, scores.shape[1])


def classifying_steps(scores_at: Callable[[float], Array]) -> list[Entry]:
    """Return the steps that turn scores into a class, with a softmax if they are logits.

    `scores_at` runs the model on noise of some gain. Logits would not stay within 0 and 1.
    """
    # A single score says yes or no.
    is_single = scores_at(1.0).shape[1] == 1
    classify = {"kind": "classify", "threshold": 0.5 if is_single else None}
    runs = (scores_at(gain) for gain in (1.0, 100.0))
    if all(0 <= scores.min() <= scores.max() <= 1 for scores in runs):
        context.notice("The model's scores lie within 0 and 1, so its steps apply no softmax.")
        return [classify]
    return [{"kind": "sigmoid" if is_single else "softmax"}, classify]


def apply_steps(steps: Sequence[Mapping[str, Any]], raw: Path | Array) -> Array:
    """Return the values that the runner makes of a file or an array with these steps.

    They start with the one that decodes, and end before the network. Compare the result with the
    framework's to learn whether they express its preparation. Raises `InputError` if the runner
    refuses a setting or the input.
    """
    try:
        parsed = vocabulary.parse([*(_as_json(dict(step)) for step in steps), {"kind": "run"}])
        return pipeline.Pipeline(parsed).prepare(raw).values
    except errors.RunnerError as error:
        raise InputError(f"The steps cannot be applied. {error}") from error
