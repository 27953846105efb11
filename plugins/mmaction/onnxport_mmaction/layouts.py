"""The shape of each kind of model's input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from onnxport import Axis, InputError
from onnxport_mmaction.options import Options
from onnxport_mmaction.pipeline import Clips

_AUDIO_BINS = 80


@dataclass(frozen=True)
class Layout:
    names: list[str]
    shape: list[int | Axis]

    @property
    def sizes(self) -> dict[str, int]:
        dims = zip(self.names, self.shape, strict=True)
        return {name: dim.size if isinstance(dim, Axis) else dim for name, dim in dims}

    def __str__(self) -> str:
        return f"[{', '.join(self.names)}]"


def input_layout(model: Any, kind: str, clips: Clips, options: Options) -> Layout:
    sizes = _sizes(model, kind, clips)
    names = ["batch", *sizes]
    if options.shape:
        return _from_shape_option(options.shape, names, sizes)

    def axis(name: str, size: int) -> int | Axis:
        if name == "channels":
            return size
        if kind == "detector" and name in ("height", "width"):
            return Axis(name, size, min=32)
        step = getattr(model.backbone, "num_segments", 1) if name == "segments" else 1
        is_free = options.average_clips and name in ("views", "segments")
        return Axis(name, size, multiple=step, dynamic=is_free)

    return Layout(names, [Axis("batch"), *(axis(name, size) for name, size in sizes.items())])


def _sizes(model: Any, kind: str, clips: Clips) -> dict[str, int]:
    """The size of each axis after the batch, for one crop and one view of a video."""
    frame = {"height": clips.height, "width": clips.width}
    if kind == "localizer":
        first = next(m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Linear))
        if isinstance(first, nn.Linear):
            return {"channels": first.in_features}
        return {
            "channels": first.in_channels,
            "time": getattr(model, "tscale", None) or model.temporal_dim,
        }
    if kind == "skeleton":
        persons = clips.steps.get("FormatGCNInput", {}).get("num_person", 2)
        joints = model.backbone.graph.num_node
        # The input's BatchNorm has a channel for each value of each joint. Its "MVC" type repeats
        # those channels for each person.
        values = model.backbone.data_bn.num_features // joints
        values //= persons if model.backbone.data_bn_type == "MVC" else 1
        return {
            "views": 1,
            "persons": persons,
            "frames": clips.length,
            "joints": joints,
            "channels": values,
        }
    channels = next(
        m for m in model.backbone.modules() if isinstance(m, nn.modules.conv._ConvNd)
    ).in_channels
    if kind == "audio":
        length = clips.steps.get("AudioFeatureSelector", {}).get("fixed_length", 128)
        return {"views": 1, "channels": channels, "time": length, "bins": _AUDIO_BINS}
    if kind == "2d":
        # A model of optical flow stacks the frames of a clip as channels, not as segments.
        return {
            "segments": clips.count * (clips.length if channels == 3 else 1),
            "channels": channels,
            **frame,
        }
    clip = {"channels": channels, "frames": clips.length, **frame}
    return clip if kind == "detector" else {"views": 1, **clip}


def _from_shape_option(shape: list[int], names: list[str], sizes: dict[str, int]) -> Layout:
    usual = " ".join(map(str, [1, *sizes.values()]))
    without_views = [name for name in names if name != "views"]
    for candidate in (names, without_views):
        if len(shape) == len(candidate) and shape[candidate.index("channels")] == sizes["channels"]:
            axes = zip(candidate, shape, strict=True)
            return Layout(candidate, [Axis(name, size, dynamic=False) for name, size in axes])
    raise InputError(
        f"--shape {' '.join(map(str, shape))} is not in this model's layout, [{', '.join(names)}].",
        f"Leave it out, or pass --shape {usual}",
    )
