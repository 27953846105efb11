"""The steps from a NIfTI file or an image to a mask or a label."""

from __future__ import annotations

from typing import Any

import numpy as np

import onnxport
from onnxport_monai import transforms
from onnxport_monai.options import Options
from onnxport_monai.source import Source
from onnxport_monai.transforms import Steps, name_of

_PADDINGS = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}
_PLAIN_READERS = (
    "NibabelReader",
    "PILReader",
    "ITKReader",
    "NumpyReader",
    "NrrdReader",
    "PydicomReader",
)


def steps_of(source: Source, options: Options) -> Steps:
    """Without a preprocessing the list starts at the call, and `--pixels` may supply the rest."""
    if len(source.inputs) > 1 or not (options.pixels or _before(source)):
        return []
    call = _call(source, options)
    return [*_before(source), *call, *_after(source, options, call[-1]["kind"])]


def grid_rank(source: Source) -> int:
    is_sliced = type(source.workflow.inferer).__name__ == "SliceInferer"
    return len(source.signal.size) + is_sliced


def _missing(name: str) -> dict[str, Any]:
    return {"kind": "missing", "name": name}


def _unbuilt(source: Source, part: str) -> Steps:
    if not (reason := source.workflow.unbuilt.get(part)):
        return []
    # The reason may quote a path, so it stays out of the file.
    onnxport.notice(f"The bundle's {part} cannot be built: {reason}")
    return [_missing(f"the bundle's {part}")]


def _before(source: Source) -> Steps:
    workflow, rank = source.workflow, grid_rank(source)
    if not workflow.before:
        return _unbuilt(source, "preprocessing")
    steps: Steps = []
    for transform, name in zip(workflow.before, workflow.sources(workflow.before), strict=True):
        found = None
        if name_of(transform) == "LoadImaged" and not steps:
            found = _decoding(transform, source.signal.channels, rank)
        elif translate := transforms.BEFORE.get(name_of(transform)):
            found = translate(transform, workflow.image_key, rank)
        steps += [_missing(name)] if found is None else [s | {"source": name} for s in found]
    is_loaded = steps and steps[0]["kind"] in ("decode_grid", "missing")
    return steps if is_loaded else [_missing("the loading of the image"), *steps]


def _decoding(transform: Any, channels: int | None, rank: int) -> Steps | None:
    for reader in transform._loader.readers:
        name = type(reader).__name__
        turns = getattr(reader, "as_closest_canonical", False)
        turns |= getattr(reader, "reverse_indexing", name == "PILReader") != (name == "PILReader")
        if name not in _PLAIN_READERS or turns:
            return None
    return (
        [{"kind": "decode_grid", "channels": channels, "rank": rank}]
        if channels and rank in (2, 3)
        else None
    )


def _call(source: Source, options: Options) -> Steps:
    inferer, rank = source.workflow.inferer, len(source.signal.size)
    name = name_of(inferer)
    run = {"kind": "run", "source": name}
    if unbuilt := _unbuilt(source, "inferer"):
        return [*unbuilt, run]
    if name == "SimpleInferer":
        return [run]
    if name not in ("SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer"):
        return [_missing(name), run]
    size = [max(length or 0, 0) for length in np.broadcast_to(inferer.roi_size, rank).tolist()]
    window = {
        "overlap": np.atleast_1d(inferer.overlap),
        "blend": inferer.mode.value,
        "sigma": np.atleast_1d(inferer.sigma_scale),
        "padding": _PADDINGS[str(inferer.padding_mode).lower()],
        "pad_value": inferer.cval,
        "classes": source.output_shape[0] if options.argmax else None,
    }
    if name == "SliceInferer":
        size.insert(inferer.spatial_dim, 1)
        window["slice_axis"] = inferer.spatial_dim
    return [run | {"kind": "sliding_window", "size": size, **window}]


def _after(source: Source, options: Options, call: str) -> Steps:
    workflow, rank = source.workflow, grid_rank(source)
    steps, threshold = _unbuilt(source, "postprocessing"), None
    if options.argmax and call == "run":
        steps.append({"kind": "one_hot", "classes": source.output_shape[0]})
    if options.activation and workflow.activation not in (None, options.activation):
        return [_missing(f"the bundle's {workflow.activation}, in place of {options.activation}")]
    if options.activation and not workflow.activation and workflow.has_overlapping_masks:
        return [_missing("the bundle's threshold, which is on logits")]
    for transform, name in zip(workflow.after, workflow.sources(workflow.after), strict=True):
        found: Steps | None = None
        if is_done_in_the_file(transform, options):
            found = []
        elif name_of(transform) == "AsDiscreted" and not source.gives_masks:
            if not transforms.setting(transform, "argmax", workflow.prediction_key):
                threshold = transforms.setting(transform, "threshold", workflow.prediction_key)
            break  # The answer holds the label.
        elif name_of(transform) == "Lambdad" and _is_binary(steps):
            function = transforms.setting(transform, "func", workflow.prediction_key)
            found = transforms.looked_up(function, source.output_shape[0], rank)
        elif translate := transforms.AFTER.get(name_of(transform)):
            found = translate(transform, workflow.prediction_key, rank)
        steps += [_missing(name)] if found is None else [s | {"source": name} for s in found]
    if not source.gives_masks:
        return [*steps, {"kind": "classify", "threshold": threshold, "labels": source.labels}]
    return [
        *steps,
        *({"source": "onnxport", **step} for step in to_mask(source, options)),
        {"kind": "mask"},
    ]


def is_done_in_the_file(transform: Any, options: Options) -> bool:
    return name_of(transform) == "Activationsd" and bool(options.activation or options.argmax)


def to_mask(source: Source, options: Options) -> Steps:
    """What a bundle leaves out on the way to a mask on the original grid."""
    names, steps = list(map(name_of, source.workflow.after)), []
    if "Invertd" not in names:
        steps.append({"kind": "restore", "filter": "nearest" if "AsDiscreted" in names else "same"})
    if "AsDiscreted" in names or not source.is_segmentation:
        return steps
    activation = options.activation or source.workflow.activation
    if source.output_shape[0] > 1 and (options.argmax or activation != "sigmoid"):
        return [*steps, {"kind": "argmax"}]
    return [*steps, {"kind": "threshold", "value": 0.5 if activation else 0.0}]


def _is_binary(steps: Steps) -> bool:
    """Whether there is a channel of 0 and 1 for each of the network's."""
    kinds = [step["kind"] for step in steps if step["kind"] != "keep_largest"]
    return kinds[-1:] == ["one_hot"] or (kinds[-1:] == ["threshold"] and "argmax" not in kinds)
