"""Joins a plugin's steps with those that follow from the options, and holds them to the file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxport._runner import errors, network, pipeline, vocabulary
from onnxport._support import context
from onnxport._support.dtypes import numpy_dtype
from onnxport.building.inputs.plan import Plan
from onnxport.building.steps.pixel_steps import (
    Entry,
    call_of,
    geometry_steps,
    scaling_steps,
    takes_one_image,
)
from onnxport.errors import InputError, listing
from onnxport.spec import Feed

_CALLS = ("run", "sliding_window", "generate")
_TRIAL_IMAGES = ((90, 200, 3), (200, 90, 3))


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
    elif entries[call].get("output", 0) not in kept_outputs:
        reason = "--outputs leaves out the output that the answer is made from"

    steps = None
    if before or rest[0]["kind"] == "generate":
        scaling = scaling_steps(spec) if spec.pixels else []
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
    run = call_of(spec) | {"inputs": inputs, "output": call["output"]}
    votes = [{"kind": "one_hot", "classes": call["classes"]}] if call.get("classes") else []
    entries = [*geometry_steps(spec), *scaling_steps(spec), run, *votes, *after]
    return FileSteps(_parsed(entries), reason)


def _fitted(rest: list[Entry], kept_outputs: Sequence[int], labels: Sequence[str]) -> list[Entry]:
    """Point the call at the file's own output, and give the labels to `classify`.

    `rest` starts with the call. A plugin counts all outputs, and the file may keep fewer.
    """
    output = rest[0].get("output", 0)
    if output not in kept_outputs:
        context.notice("--outputs leaves out the output that the answer is made from.")
        return [rest[0] | {"output": 0}]
    after = [
        {"labels": list(labels)} | entry if entry.get("kind") == "classify" else entry
        for entry in rest[1:]
    ]
    return [rest[0] | {"output": kept_outputs.index(output)}, *after]


def _parsed(entries: Sequence[Entry]) -> pipeline.Pipeline:
    """Parse the steps into a pipeline.

    A step with settings that the runner refuses counts as missing, and stops no export.
    """
    steps = []
    for number, entry in enumerate(entries, 1):
        try:
            steps.append(vocabulary.parse_step(as_json(entry), number))
        except errors.BadModel as error:
            name = f"{entry.get('source') or entry.get('kind')} ({str(error).removesuffix('.')})"
            steps += vocabulary.parse([{"kind": "missing", "name": name}])
            steps += vocabulary.parse([{"kind": "run"}] if entry.get("kind") in _CALLS else [])
    try:
        return pipeline.Pipeline(steps)
    except errors.BadModel as error:
        raise InputError(f"The plugin's steps cannot be used. {error}") from error


def as_json(value: Any) -> Any:
    """Turn the tuples and NumPy values that a plugin may give into lists and plain numbers."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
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
