"""Reads the `pretrained_cfg` of a timm model, also of one that another module holds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from onnxport_generic import tasks
from onnxport_generic.loading import Loaded
from onnxport_generic.options import Options
from onnxport_generic.presets import (
    BATCH,
    NotRead,
    Preset,
    Size,
    Step,
    Task,
    is_from,
    noise,
    pixels_of,
    trial_copy,
    try_on,
)

_OTHER_WEIGHTS = ("checkpoint_path", "pretrained_cfg_overlay", "pretrained_cfg")
"""The arguments of `create_model` with which it may load other weights than those it names."""


def preset_for(loaded: Loaded, options: Options, size: Size | None) -> Preset | None:
    if not (held := list(_timm_models(loaded.module))):
        return None
    from timm.data import create_transform

    config, *others = (_data_config(model, size) for model in held)
    if any(other != config for other in others):
        raise NotRead("it holds timm models that prepare images in different ways")
    if config["input_size"][0] != 3 or len(config["mean"]) != 3:
        raise NotRead("timm's preparation is for three channels")
    transform, trial = create_transform(**config), trial_copy(loaded.module)
    batch = transform(noise(config["input_size"][1:]))[None]
    output = _run_watched(trial, batch)

    settings = held[0].pretrained_cfg
    name = ".".join(filter(None, (settings.get("architecture"), settings.get("tag"))))
    has_own_weights = _has_timm_s_weights(loaded, options)
    known = _class_names(held[0], loaded) if has_own_weights else []
    if not (width := tasks.width_of(output)) and held[0] is not loaded.module:
        raise NotRead("its output is no single row, and may need more than the centre of an image")
    labels = tasks.labels_for(width, options.labels, known) if width else []
    # The head of a CLIP model is a projection, which timm counts as classes.
    is_embedding = width == _feature_width(held[0]) or (has_own_weights and "clip" in name)
    # A head of the user's own may as well give an embedding, or numbers that no softmax suits.
    is_timm_s_head = width == getattr(held[0], "num_classes", None)
    if labels or (width > 1 and is_timm_s_head and not is_embedding):
        task = tasks.classification(trial, batch, output, labels)
    else:
        task = tasks.embedding() if is_embedding else Task()
    return Preset(
        f"timm's pretrained_cfg of {name}",
        (BATCH, *config["input_size"]),
        pixels_of(config["mean"], config["std"]),
        _geometry(config),
        transform,
        task,
        is_assumed=not has_own_weights,
    )


def _timm_models(module: nn.Module) -> Iterator[Any]:
    """Yield the outermost ones. One with a `forward` of the user's may do anything to its input."""
    if getattr(module, "pretrained_cfg", None) and is_from("timm", module.forward):
        yield module
    else:
        for child in module.children():
            yield from _timm_models(child)


def _data_config(model: Any, size: Size | None) -> dict[str, Any]:
    import timm

    config = timm.data.resolve_model_data_config(model)
    # `pretrained_cfg` is that of the weights, and does not follow `img_size` or `in_chans`.
    if current := getattr(timm.models, "get_model_input_config", None):
        config["input_size"] = current(model)["input_size"]
    channels, *own = config["input_size"]
    return config | {"input_size": (channels, *(size or own))}


def _run_watched(trial: nn.Module, batch: Tensor) -> Any:
    """Run the model, and require that a timm model in it gets the image as it was given.

    A wrapper that normalizes or resizes by itself expects another input than timm's. Against timm's
    transform that would go unseen, since the reference would prepare the image twice as well.
    """
    seen: list[bool] = []

    def watch(module: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(iter([*args, *kwargs.values()]), None)
        seen.append(isinstance(first, Tensor) and torch.equal(first, batch))

    # A wrapper may call `forward_features`, which runs the hooks of the layers alone.
    for model in _timm_models(trial):
        for layer in model.modules():
            layer.register_forward_pre_hook(watch, with_kwargs=True)
    output = try_on(trial, batch)
    if seen[:1] != [True]:
        raise NotRead("the model does not pass its input to its timm model as it is")
    return output


def _geometry(config: dict[str, Any]) -> list[Step]:
    size = dict(zip(("height", "width"), config["input_size"][1:], strict=True))
    larger = {name: math.floor(side / config["crop_pct"]) for name, side in size.items()}
    resize = {"kind": "resize", "filter": config["interpolation"], **larger}
    crop = {"kind": "crop", "rounding": "half_even", **size}
    if config["crop_mode"] == "squash":
        return [resize, crop]
    if config["crop_mode"] == "border":
        fill = [round(255 * share) for share in config["mean"]]
        pad = {"kind": "pad", "value": fill, "centred": True, **size}
        return [resize | {"fit": "inside", "rounding": "half_even"}, pad, crop]
    rounding = "down" if larger["height"] == larger["width"] else "half_even"
    return [resize | {"fit": "cover", "rounding": rounding}, crop]


def _feature_width(model: Any) -> int | None:
    """Return the width of the pooled features, if the model has no classifier after them."""
    if getattr(model, "num_classes", None) != 0:
        return None
    return getattr(model, "head_hidden_size", model.num_features)


def _has_timm_s_weights(loaded: Loaded, options: Options) -> bool:
    """Tell whether the weights are surely those that the `pretrained_cfg` is about."""
    factory = loaded.factory
    if factory is None or options.weights or options.random_weights or options.submodule:
        return False
    arguments = factory.arguments
    is_pretrained = is_from("timm", factory.function) and bool(arguments.get("pretrained"))
    return is_pretrained and not any(map(arguments.get, _OTHER_WEIGHTS))


def _class_names(model: Any, loaded: Loaded) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := model.pretrained_cfg.get("label_names"):
        return [str(names[key]) for key in sorted(names, key=int)] if type(names) is dict else names
    # Anyone's model of the hub may have 1,000 classes. Only of timm's does that mean ImageNet.
    assert loaded.factory is not None
    place, _, name = str(loaded.factory.arguments.get("model_name", "")).rpartition(":")
    if (place and not name.startswith("timm/")) or not (subset := infer_imagenet_subset(model)):
        return []
    try:
        return [text.partition(",")[0] for text in ImageNetInfo(subset).label_descriptions()]
    except AssertionError:  # timm knows the number of classes of some sets, and not their names.
        return []
