"""MONAI's transforms as steps. Each function gives None for settings that no step can express."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.transforms.utils import is_positive

Steps = list[dict[str, Any]]

_MAX_LOOKED_UP_CHANNELS = 8
_FILTERS = {
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    **{"area": "area", "nearest": "nearest", "nearest-exact": "nearest_centre"},
}


def name_of(transform: Any) -> str:
    """The dictionary forms end in d. A class of the bundle's own keeps its module in its name."""
    kind = type(transform)
    return (
        kind.__name__
        if kind.__module__.startswith("monai.")
        else f"{kind.__module__}.{kind.__name__}"
    )


def setting(transform: Any, name: str, key: str) -> Any:
    """A dictionary transform holds such a setting once for each of its keys."""
    value = getattr(transform, name)[transform.keys.index(key)]
    return getattr(value, "value", value)  # Some are members of an enum.


def _orientation(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.ornt_transform
    if inner.labels not in (None, (("L", "R"), ("P", "A"), ("I", "S"))):
        return None
    return [
        {"kind": "orient", "directions": "RAS" if inner.as_closest_canonical else inner.axcodes}
    ]


def _spacing(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.spacing_transform
    names = ("mode", "padding_mode", "align_corners", "scale_extent")
    mode, *others = (setting(transform, name, key) for name in names)
    has_limits = not np.isnan([*inner.min_pixdim, *inner.max_pixdim]).all()
    if _FILTERS.get(mode) != "linear" or others != ["border", False, False]:
        return None
    if inner.diagonal or inner.recompute_affine or has_limits:
        return None
    spacing = [*inner.pixdim.tolist(), *[inner.pixdim[-1]] * rank][:rank]
    return [{"kind": "resample", "spacing": [each if each > 0 else None for each in spacing]}]


def _resize(transform: Any, key: str, rank: int) -> Steps | None:
    inner, method = transform.resizer, _FILTERS.get(setting(transform, "mode", key))
    size = [max(length or 0, 0) for length in np.atleast_1d(inner.spatial_size).tolist()]
    if not method or inner.size_mode != "all" or len(size) != rank:
        return None
    if setting(transform, "anti_aliasing", key):
        return None
    corners = bool(setting(transform, "align_corners", key))
    return [{"kind": "resize_grid", "size": size, "filter": method, "align_corners": corners}]


def _crop_foreground(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.cropper
    is_plain = inner.select_fn is is_positive and inner.channel_indices is None
    pads = np.any(inner.margin) or np.any(np.greater(inner.k_divisible, 1))
    pads_zeros = setting(transform, "mode", key) == "constant" and not inner.padder.kwargs
    if transform.source_key != key or not is_plain or not isinstance(inner.margin, int):
        return None
    if pads and not pads_zeros:
        return None
    settings = {"margin": inner.margin, "stay_inside": bool(inner.allow_smaller)}
    return [{"kind": "crop_foreground", "multiple": np.atleast_1d(inner.k_divisible), **settings}]


def _target(scaler: Any) -> dict[str, Any] | None:
    if scaler.b_min is None or scaler.b_max is None:
        return None if scaler.clip else {}
    return {"to_low": scaler.b_min, "to_high": scaler.b_max, "clip": bool(scaler.clip)}


def _scale_range(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.scaler
    if (target := _target(inner)) is None:
        return None
    return [{"kind": "scale_range", "from_low": inner.a_min, "from_high": inner.a_max, **target}]


def _scale_percentiles(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.scaler
    if (target := _target(inner)) is None or inner.relative:
        return None
    settings = {"lower": inner.lower, "upper": inner.upper, "per_channel": bool(inner.channel_wise)}
    return [{"kind": "scale_percentiles", **settings, **target}]


def _scale_extremes(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.scaler
    if inner.minv is None or inner.maxv is None:
        return None
    settings = {
        "to_low": inner.minv,
        "to_high": inner.maxv,
        "per_channel": bool(inner.channel_wise),
    }
    return [{"kind": "scale_extremes", **settings}]


def _normalize(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.normalizer
    if inner.subtrahend is None and inner.divisor is None:
        return [
            {
                "kind": "standardize",
                "nonzero": bool(inner.nonzero),
                "per_channel": bool(inner.channel_wise),
            }
        ]
    if inner.subtrahend is None or inner.divisor is None or inner.nonzero:
        return None
    mean, std = np.atleast_1d(inner.subtrahend), np.atleast_1d(inner.divisor)
    if not inner.channel_wise and max(mean.size, std.size) > 1:
        return None
    return [{"kind": "normalize", "mean": mean, "std": std}]


def _as_float32(transform: Any, key: str, rank: int) -> Steps | None:
    """Grids are float32 from the start, so a cast to that changes nothing."""
    dtype = setting(transform, "dtype", key) if hasattr(transform, "dtype") else None
    dtype = dtype or getattr(getattr(transform, "converter", None), "dtype", None)
    return [] if dtype is None or "float32" in str(dtype) or dtype is torch.float else None


def _nothing(transform: Any, key: str, rank: int) -> Steps:
    return []


def _activations(transform: Any, key: str, rank: int) -> Steps | None:
    if setting(transform, "other", key) or transform.converter.kwargs.get("dim", 0):
        return None
    return [{"kind": kind} for kind in ("sigmoid", "softmax") if setting(transform, kind, key)]


def _as_discrete(transform: Any, key: str, rank: int) -> Steps | None:
    if setting(transform, "rounding", key) or transform.converter.kwargs.keys() - {"dtype"}:
        return None
    steps: Steps = [{"kind": "argmax"}] if setting(transform, "argmax", key) else []
    if classes := setting(transform, "to_onehot", key):
        steps.append({"kind": "one_hot", "classes": classes})
    if (threshold := setting(transform, "threshold", key)) is not None:
        steps.append({"kind": "threshold", "value": threshold})
    return steps


def _invert(transform: Any, key: str, rank: int) -> Steps | None:
    if callable(setting(transform, "post_func", key)):
        return None
    is_nearest = setting(transform, "nearest_interp", key)
    return [{"kind": "restore", "filter": "nearest" if is_nearest else "same"}]


def _keep_largest(transform: Any, key: str, rank: int) -> Steps | None:
    inner = transform.converter
    if not inner.independent:
        return None
    settings = {"parts": inner.num_components, "connectivity": inner.connectivity or rank}
    return [{"kind": "keep_largest", "labels": inner.applied_labels, **settings}]


def looked_up(function: Callable[[Any], Any], channels: int, rank: int) -> Steps | None:
    """Code that works voxel by voxel on channels of 0 and 1 is the same as a table."""
    if channels > _MAX_LOOKED_UP_CHANNELS:
        return None
    combinations = torch.tensor(list(itertools.product((0.0, 1.0), repeat=channels))).flip(1).T
    columns = torch.randint(2**channels, (9,) * rank, generator=torch.Generator().manual_seed(0))
    try:
        table = torch.as_tensor(
            function(combinations.reshape(channels, -1, *[1] * (rank - 1)))
        ).flatten(1)
        is_same = torch.equal(
            torch.as_tensor(function(combinations[:, columns])), table[:, columns]
        )
    except Exception:
        return None
    return [{"kind": "look_up", "table": table.float().tolist()}] if is_same else None


_ANYWHERE = {
    **dict.fromkeys(("EnsureTyped", "CastToTyped", "ToTensord", "ToNumpyd"), _as_float32),
    **dict.fromkeys(("ToDeviced", "FromMetaTensord", "Identityd"), _nothing),
}
BEFORE = {
    **_ANYWHERE,
    "EnsureChannelFirstd": _nothing,
    "Orientationd": _orientation,
    "Spacingd": _spacing,
    "Resized": _resize,
    "CropForegroundd": _crop_foreground,
    "ScaleIntensityRanged": _scale_range,
    "ScaleIntensityRangePercentilesd": _scale_percentiles,
    "ScaleIntensityd": _scale_extremes,
    "NormalizeIntensityd": _normalize,
}
AFTER = {
    **_ANYWHERE,
    "Activationsd": _activations,
    "AsDiscreted": _as_discrete,
    "Invertd": _invert,
    "KeepLargestConnectedComponentd": _keep_largest,
}
