"""Describes the model to the core: by the user's options, and then by what its library says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

import onnxport
from onnxport import Input, InputError, Inputs, Model
from onnxport_generic import timm_models, torchvision_models
from onnxport_generic.detectors import (
    JoinedDetections,
    is_detector,
    is_one_stage_detector,
    second_stages,
)
from onnxport_generic.loading import Loaded
from onnxport_generic.options import Options
from onnxport_generic.presets import NotRead, Preset, Size

_ASSUMED = "The weights are not the library's, and are taken to expect its preparation of images."


@dataclass(frozen=True)
class Context:
    example: Any
    preset: Preset | None = None

    def reference(self, model: nn.Module, path: Path) -> onnxport.Reference | None:
        if not self.preset or not (found := self.preset.reference(model, path)):
            return None
        return replace(found, caveat=_ASSUMED) if self.preset.is_assumed else found


def describe(loaded: Loaded, options: Options, inputs: dict[str, Input]) -> Model:
    """Return the model for the core. `inputs` are those that the user described, if any."""
    constants = onnxport.parse_assignments(options.call_arg)
    preset, why_not = None, ""
    try:
        preset = _preset_for(loaded, options, inputs)
    except NotRead as reason:
        why_not = f"Its library's preparation of images is not used: {reason}."
        if inputs and not _has_own_pixels(options, inputs):
            onnxport.notice(why_not)
    # Given --pixels, the core makes the steps from those words alone.
    prepares = preset is not None and not _has_own_pixels(options, inputs, preset)

    example: Any
    if options.example:
        example = onnxport.read_example(options.example, loaded.code)
    elif inputs:
        if preset and prepares:
            inputs = {name: replace(spec, pixels=preset.pixels) for name, spec in inputs.items()}
        # A constant such as features.scale goes into the same dict as features.ids.
        inner = {name: constants.pop(name) for name in list(constants) if "." in name}
        is_new_form = not options.input_shape and not options.keep_batch
        example = Inputs(inputs | inner, find_batch=is_new_form)
    elif preset:
        example = Inputs({"images": preset.input if prepares else Input(preset.shape)})
    elif (example := loaded.inputs or getattr(loaded.module, "example_input_array", None)) is None:
        raise _not_described(loaded, why_not)
    elif not loaded.inputs:
        onnxport.notice(f"Read from example_input_array: the inputs. {why_not}".strip())

    has_free_input = [len(spec.shape) for spec in inputs.values()] == [4] and not options.static
    has_free_batch = has_free_input or (preset is not None and options.frees_batch)
    is_joined = has_free_batch and is_one_stage_detector(loaded.module)
    is_checked = prepares and preset is not None and preset.task.reference is not None
    count = options.output_num or (1 if options.input_shape else 0)
    model = Model(
        JoinedDetections(loaded.module) if is_joined else loaded.module,
        outputs=[f"output_{index}" for index in range(count)],
        constants=constants,
        context=Context(example, preset if is_checked else None),
        generates_samples=is_checked,
        untrained=loaded.untrained,
        unused_hooks=_unused_hooks(loaded.module, is_checked),
    )
    if preset is None or (preset.task.reference is None and options.labels):
        model = replace(
            model, labels=onnxport.read_labels(options.labels) if options.labels else ()
        )
    if preset is None:
        return model
    _notice_what_was_read(preset, options, prepares)
    return _with_preset(model, preset, options, prepares)


def _preset_for(loaded: Loaded, options: Options, inputs: Mapping[str, Input]) -> Preset | None:
    """Return what the model's library says, if the options leave it one batch of images."""
    is_old_form = options.input_shape or options.keep_batch is not None
    if options.example or options.call_arg or is_old_form or loaded.inputs or len(inputs) > 1:
        return None
    # A LightningModule's own example shows the size that it was trained at.
    own: Any = getattr(getattr(loaded.module, "example_input_array", None), "shape", ())
    size: Size | None = (own[2], own[3]) if len(own) == 4 else None
    for name, spec in inputs.items():
        if "." in name or spec.dtype != "float32" or len(spec.shape) != 4 or spec.shape[1] != 3:
            return None
        height, width = spec.shape[2:]
        assert isinstance(height, int) and isinstance(width, int)
        size = (height, width)
    found = torchvision_models.preset_for(loaded, options, size)
    return found or timm_models.preset_for(loaded, options, size)


def _has_own_pixels(
    options: Options, inputs: Mapping[str, Input], preset: Preset | None = None
) -> bool:
    """Tell whether the user gave the scale. A range of 0..1 only repeats what a detector says."""
    is_plain = preset is not None and preset.pixels == onnxport.Pixels(std=(255.0,))
    agreeing = (None, (0, 1)) if is_plain else (None,)
    return bool(options.pixels) or any(spec.range not in agreeing for spec in inputs.values())


def _with_preset(model: Model, preset: Preset, options: Options, prepares: bool) -> Model:
    task = preset.task
    model = replace(
        model,
        outputs=model.outputs or (() if options.input else task.outputs),
        labels=task.labels or model.labels,
        metadata=task.metadata,
    )
    if not prepares:
        # The core classifies with the labels. Boxes and masks it cannot know about.
        keeps_steps = task.steps[-1]["kind"] in ("boxes", "mask")
        return replace(model, steps=task.steps if keeps_steps else ())
    return replace(model, steps=preset.steps)


def _unused_hooks(module: nn.Module, is_checked: bool) -> list[str]:
    is_used = {"infer_with_framework": is_checked, "patch_for_export": second_stages(module)}
    return [hook for hook in is_used if not is_used[hook]]


def _notice_what_was_read(preset: Preset, options: Options, prepares: bool) -> None:
    has_names = bool(preset.task.labels or preset.task.metadata) and not options.labels
    parts = {"the input": not options.input, "the preprocessing": prepares, "the labels": has_names}
    if not (read := [part for part, is_read in parts.items() if is_read]):
        return
    text = f"Read from {preset.source}: {', '.join(read)}."
    if prepares and preset.is_assumed and not options.random_weights:
        text += " If your training prepared images in another way, give --pixels."
        if preset.task.steps[-1]["kind"] == "classify" and not options.labels:
            text += " Do so too if its outputs are no classes, since the steps apply a softmax."
    onnxport.notice(text)


def _not_described(loaded: Loaded, why_not: str) -> InputError:
    fix = "Add one --input for each, like images:1x3x224x224, or give --example FILE."
    if inner := [
        name for name, part in loaded.module.named_modules() if name and is_detector(part)
    ]:
        fix += f" To export just the detector that it holds, give --submodule {inner[0]}"
    return InputError(f"The inputs are not described. {why_not}".strip(), fix)
