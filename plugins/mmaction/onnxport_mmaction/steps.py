"""The steps from a video file to the label of a 2D or 3D recognizer."""

from __future__ import annotations

from typing import Any

from mmaction.models import TSNHead

from onnxport_mmaction._openmmlab import pipelines
from onnxport_mmaction.layouts import Layout
from onnxport_mmaction.options import Options

Steps = list[dict[str, Any]]


def steps_of(model: Any, pipeline: Steps, layout: Layout, options: Options) -> Steps:
    """The file takes a few frames or one view in a row, so a video fills several rows."""
    sizes = layout.sizes
    groups = [sizes[name] for name in ("views", "segments", "frames") if name in sizes]
    takes_all_views = options.average_clips and not (options.shape or options.static)
    rows = [1, -1, *groups[1:]] if takes_all_views else [-1, *groups]
    return [
        *pipelines.translated(pipeline, _TRANSLATORS),
        {"kind": "group_rows", "sizes": rows},
        {"kind": "run"},
        *({"kind": kind} if isinstance(kind, str) else kind for kind in _averaging(model, options)),
        {"kind": "classify"},
    ]


def _averaging(model: Any, options: Options) -> list[Any]:
    """What is left to do to the rows of scores, after what the file does itself."""
    method = model.cls_head.average_clips
    # TSN averages the features of all frames, and so their logits, before any softmax.
    is_one_clip = isinstance(model.cls_head, TSNHead) and not model.with_neck
    if method is None and not is_one_clip:
        return [pipelines.missing("a way to average the clips (average_clips is None)")]
    if (model.test_cfg or {}).get("fcn_test") and not options.average_clips:
        return [pipelines.missing("fcn_test (--average-clips puts it into the file)")]
    has_softmax = options.softmax or (options.average_clips and method == "prob")
    if method == "prob" and not is_one_clip:
        return ["average_rows"] if has_softmax else ["softmax", "average_rows"]
    if has_softmax:
        return ["log", "average_rows", "softmax"]
    return ["average_rows", "softmax"] if method == "prob" else ["average_rows"]


def _sample_frames(
    clip_len: int,
    frame_interval: int = 1,
    num_clips: int = 1,
    temporal_jitter: bool = False,
    twice_sample: bool = False,
    out_of_bound_opt: str = "loop",
    test_mode: bool = False,
    keep_tail_frames: bool = False,
    target_fps: float | None = None,
) -> Steps | None:
    if temporal_jitter or not test_mode:
        return None  # It samples at random.
    settings = {"clips": num_clips, "length": clip_len, "interval": frame_interval}
    settings |= {"twice": twice_sample, "frame_rate": target_fps or 0}  # type: ignore[dict-item]
    return [{"kind": "sample_frames", "past_the_end": out_of_bound_opt, **settings}]


def _sample_densely(
    clip_len: int,
    frame_interval: int = 1,
    num_clips: int = 1,
    out_of_bound_opt: str = "loop",
    test_mode: bool = False,
    sample_range: int = 64,
    num_sample_positions: int = 10,
) -> Steps | None:
    steps = _sample_frames(
        clip_len, frame_interval, num_clips, out_of_bound_opt=out_of_bound_opt, test_mode=test_mode
    )
    dense = {"method": "dense", "dense_range": sample_range, "dense_starts": num_sample_positions}
    return steps and [steps[0] | dense]


def _sample_uniformly(clip_len: int, num_clips: int = 1, test_mode: bool = False) -> Steps | None:
    steps = _sample_frames(clip_len, num_clips=num_clips, test_mode=test_mode)
    return steps and [steps[0] | {"method": "uniform"}]


def _resize(scale: Any, keep_ratio: bool = True, interpolation: str = "bilinear") -> Steps | None:
    return pipelines.resize(scale, keep_ratio, interpolation)


def _crop(views: int, crop_size: Any) -> Steps:
    width, height = (crop_size, crop_size) if isinstance(crop_size, int) else crop_size
    return [{"kind": "crop", "views": views, "height": height, "width": width}]


_TRANSLATORS: dict[str, Any] = {
    "DecordInit": lambda: [{"kind": "decode_video"}],
    "SampleFrames": _sample_frames,
    "DenseSampleFrames": _sample_densely,
    "UniformSample": _sample_uniformly,
    "DecordDecode": lambda mode="accurate": [] if mode == "accurate" else None,
    "Resize": _resize,
    "CenterCrop": lambda crop_size: _crop(1, crop_size),
    "ThreeCrop": lambda crop_size: _crop(3, crop_size),
    "TenCrop": lambda crop_size: _crop(10, crop_size),
    "FormatShape": pipelines.no_step,
    "PackActionInputs": pipelines.no_step,
}
