"""Reads the transforms and the class names of the torchvision weights that the user names."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from onnxport import Axis
from onnxport_generic import detectors, tasks
from onnxport_generic.loading import Loaded
from onnxport_generic.options import Options
from onnxport_generic.presets import (
    BATCH,
    NotRead,
    Preset,
    Size,
    Step,
    is_from,
    noise,
    pixels_of,
    trial_copy,
    try_on,
)


def preset_for(loaded: Loaded, options: Options, size: Size | None) -> Preset | None:
    choices = None if options.submodule else _weights_enum(loaded)
    named = choices and loaded.factory and loaded.factory.arguments.get("weights")
    weights = choices.verify(named) if choices and named else None
    known = weights.meta.get("categories", ()) if weights and not options.weights else ()
    if detectors.is_detector(loaded.module):
        return detectors.preset_for(loaded.module, options, size, known)
    if not choices:
        return None
    if weights is None:
        raise NotRead(_without_named_weights(choices.DEFAULT))

    own = weights.transforms()
    if type(own).__name__ not in ("ImageClassification", "SemanticSegmentation"):
        raise NotRead(f"no steps express torchvision's {type(own).__name__}")
    trial = trial_copy(loaded.module)
    shape: list[int | Axis]
    if hasattr(own, "crop_size"):
        own = _at_size(weights, size)
        side = own.crop_size[0]
        crop = {"kind": "crop", "height": side, "width": side, "rounding": "half_even"}
        shape, geometry, batch = [side, side], [_resize(own), crop], own(noise((side, side)))[None]
        scores = try_on(trial, batch)
        if not (width := tasks.width_of(scores)):
            raise NotRead("the model does not return a score for each class")
        labels = tasks.labels_for(width, options.labels, known)
        task = tasks.classification(trial, batch, scores, labels)
    else:
        if not options.has_free_sides:
            raise NotRead("torchvision keeps the aspect of an image, and the file's size is fixed")
        side = own.resize_size[0]
        shape = [Axis(name, side, min=side) for name in ("height", "width")]
        geometry = [_resize(own)]
        classes = try_on(trial, own(noise((side, side)))[None])["out"].shape[1]
        task = tasks.segmentation(tasks.labels_for(classes, options.labels, known))
    return Preset(
        f"torchvision's {weights!r}",
        (BATCH, 3, *shape),
        pixels_of(own.mean, own.std),
        geometry,
        own,
        task,
        is_assumed=options.weights is not None,
    )


def _weights_enum(loaded: Loaded) -> Any:
    """Return the enum of the weights that torchvision has for the factory, if that is its own."""
    if loaded.factory is None or not is_from("torchvision.models", loaded.factory.function):
        return None
    from torchvision import models

    function, arguments = loaded.factory.function, loaded.factory.arguments
    with suppress(ValueError):  # A class, such as ResNet, has none.
        return models.get_model_weights(
            arguments["name"] if function is models.get_model else function
        )
    return None


def _without_named_weights(usual: Any) -> str:
    """Say why nothing is read. A model's weights differ in their transforms, so none is assumed."""
    reason, own = "nothing says which of torchvision's weights these are", usual.transforms()
    if type(own).__name__ != "ImageClassification":
        return reason
    side, larger = own.crop_size[0], own.resize_size[0]
    mean, std = (",".join(f"{255 * n:g}" for n in values) for values in (own.mean, own.std))
    scale = "imagenet" if own.mean == [0.485, 0.456, 0.406] else f"mean={mean} std={std}"
    # Rounded down, since the side is divided by it and then rounded down.
    share = min(side * 10**4 // larger / 10**4, 1)
    flags = f"--input images:1x3x{side}x{side} --pixels {scale} crop={share:g}"
    return f"{reason}. Those of {usual!r} take {flags} {own.interpolation.value}"


def _at_size(weights: Any, size: Size | None) -> Any:
    """Return the transform of a classifier at another size, with the same share cut out."""
    own = weights.transforms()
    if size is None:
        return own
    if size[0] != size[1]:
        raise NotRead("torchvision cuts out a square, and the input is none")
    larger = own.resize_size[0] * size[0] // own.crop_size[0]
    return weights.transforms(crop_size=size[0], resize_size=larger)


def _resize(transform: Any) -> Step:
    sides = dict.fromkeys(("height", "width"), transform.resize_size[0])
    filter = transform.interpolation.value
    return {"kind": "resize", "filter": filter, "fit": "cover", "rounding": "down", **sides}
