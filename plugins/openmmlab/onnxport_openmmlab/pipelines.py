"""Translates a test pipeline into steps, and runs the framework's own transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import signature
from typing import Any

import onnxport

Step = dict[str, Any]
Transform = dict[str, Any]
Translator = Callable[..., list[Step] | None]
"""Takes the settings of a transform that it knows, and gives None if it cannot express them."""

_WORDS = {
    *("type", "input_format", "color_type", "interpolation", "backend", "imdecode_backend"),
    *("decoding_backend", "mode", "padding_mode", "direction", "out_of_bound_opt", "dataset"),
    *("feats", "keys", "resize_type", "condition", "text_repr_type", "rescale_fields"),
}
"""The settings whose text is one of the framework's own words."""


def name_of(transform: Transform) -> str:
    kind = transform["type"]
    return (kind if isinstance(kind, str) else kind.__name__).rpartition(".")[2]


def source_of(pipeline: Sequence[Transform], index: int) -> str:
    """A name for one transform that no other of the pipeline has."""
    names = list(map(name_of, pipeline))
    return names[index] if names.count(names[index]) == 1 else f"{names[index]}[{index}]"


def translated(pipeline: Sequence[Transform], translators: Mapping[str, Translator]) -> list[Step]:
    """A transform with an unknown type or setting becomes a step that the consumer must supply."""
    steps = []
    for index, transform in enumerate(pipeline):
        name, found = name_of(transform), None
        settings = {
            key: value for key, value in transform.items() if key not in ("type", "_scope_")
        }
        if name in translators and _takes(translators[name], settings):
            found = translators[name](**settings)
        if found is None:
            listed = ", ".join(f"{key}={value!r}" for key, value in public(settings).items())
            steps.append(missing(f"{name}({listed})" if name in translators else name))
        steps += [step | {"source": source_of(pipeline, index)} for step in found or ()]
    return steps


def public(transform: Transform) -> dict[str, Any]:
    """Return the settings that may go into a file."""
    own = {
        key: value for key, value in transform.items() if not key.endswith(("_args", "_mapping"))
    }
    return onnxport.public_settings(own, _WORDS)


def missing(name: str) -> Step:
    return {"kind": "missing", "name": name}


def no_step(**settings: Any) -> list[Step]:
    """For a transform that leaves the pixels as they are."""
    return []


def _takes(translator: Translator, settings: Mapping[str, Any]) -> bool:
    try:
        signature(translator).bind(**settings)
    except TypeError:
        return False
    return True


def resize(
    scale: Any, keep_ratio: bool, interpolation: str, backend: str = "cv2"
) -> list[Step] | None:
    """mmcv's resizing. `scale` is a width and a height, or with `keep_ratio` the two limits."""
    is_pair = isinstance(scale, list | tuple) and all(isinstance(side, int) for side in scale)
    if not is_pair or interpolation not in ("nearest", "bilinear", "bicubic", "area", "lanczos"):
        return None
    library = "opencv" if backend == "cv2" else backend
    step = {"kind": "resize", "library": library, "filter": interpolation}
    if not keep_ratio:
        return [step | {"width": scale[0], "height": scale[1]}]
    if min(scale) == -1:
        return [step | {"width": max(scale), "height": max(scale), "fit": "cover"}]
    return [step | {"width": max(scale), "height": min(scale), "fit": "inside_either_way"}]


def watched(
    pipeline: Sequence[Transform], transforms: Sequence[Any], watch: Callable[[str, Any], None]
) -> Iterator[Callable[[Any], Any]]:
    """The built transforms of the pipeline, each of which hands `watch` its source and result."""
    for index, transform in enumerate(transforms):

        def apply(data: Any, index: int = index, transform: Any = transform) -> Any:
            result = transform(data)
            watch(source_of(pipeline, index), result)
            return result

        yield apply
