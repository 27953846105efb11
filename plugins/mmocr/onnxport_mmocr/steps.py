"""The steps from an image file to what a model takes, and from its output to the answer."""

from __future__ import annotations

from typing import Any

from onnxport import Pixels
from onnxport_mmocr._openmmlab import models, pipelines
from onnxport_mmocr.building import Built

Steps = list[dict[str, Any]]


def before_the_network(built: Built, pixels: Pixels) -> Steps:
    steps = pipelines.translated(built.inference_pipeline, _TRANSLATORS)
    if not steps or steps[0]["kind"] not in ("decode_image", "missing"):
        return [pipelines.missing("the loading of the image"), *steps]
    preprocessor = built.model.data_preprocessor
    if (multiple := getattr(preprocessor, "pad_size_divisor", 1)) > 1:
        # MMOCR pads after it normalizes.
        mean, std = (models.normalization(built.model) or {"mean": [0.0], "std": [1.0]}).values()
        value = [m + preprocessor.pad_value * s for m, s in zip(mean, std, strict=True)]
        value = value[::-1] if pixels.bgr else value
        steps.append({"kind": "pad", "multiple": multiple, "value": value})
    return steps


def text_decoding(decoder: Any) -> dict[str, Any]:
    dictionary, postprocessor = decoder.dictionary, decoder.postprocessor
    name = type(postprocessor).__name__
    methods = {
        "CTCPostProcessor": {"method": "ctc", "blank": dictionary.padding_idx},
        "AttentionPostprocessor": {"method": "attention", "end": dictionary.end_idx},
    }
    if name not in methods:
        return pipelines.missing(name)
    ignore = [index for index in postprocessor.ignore_indexes if index is not None]
    settings = {"ignore": ignore, "dictionary": list(dictionary.dict), **methods[name]}
    return {"kind": "decode_text", "source": name, **settings}


def text_regions(postprocessor: Any) -> dict[str, Any]:
    name = type(postprocessor).__name__
    if name != "DBPostprocessor" or postprocessor.rescale_fields != ["polygons"]:
        return pipelines.missing(name)
    return {
        "kind": "text_regions",
        "source": name,
        "shape": "rectangle" if postprocessor.text_repr_type == "quad" else "polygon",
        "threshold": postprocessor.mask_thr,
        "min_score": postprocessor.min_text_score,
        "min_side": postprocessor.min_text_width,
        "widen": postprocessor.unclip_ratio,
        "simplify": postprocessor.epsilon_ratio,
        "max_outlines": postprocessor.max_candidates + 1,  # MMOCR stops one late.
    }


def _load(
    color_type: str = "color",
    imdecode_backend: str = "cv2",
    to_float32: bool = False,
    min_size: int = 0,
    ignore_empty: bool = False,
    file_client_args: Any = None,
    backend_args: Any = None,
) -> Steps | None:
    color = {"color": "rgb", "grayscale": "grey"}.get(
        color_type.removesuffix("_ignore_orientation")
    )
    library = {"cv2": "opencv", "pillow": "pillow"}.get(imdecode_backend)
    if to_float32 or not (color and library):
        return None
    upright = not color_type.endswith("_ignore_orientation")
    settings = {
        "color": color,
        "upright": upright,
        "depth": "clip" if library == "pillow" else "scale",
    }
    return [{"kind": "decode_image", "library": library, **settings}]


def _resize(
    scale: Any,
    keep_ratio: bool = False,
    clip_object_border: bool = True,
    backend: str = "cv2",
    interpolation: str = "bilinear",
) -> Steps | None:
    scale = (scale, scale) if isinstance(scale, int) else scale
    return pipelines.resize(scale, keep_ratio, interpolation, backend)


def _rescale_to_height(
    height: int,
    min_width: int | None = None,
    max_width: int | None = None,
    width_divisor: int = 1,
    backend: str = "cv2",
    interpolation: str = "bilinear",
) -> Steps | None:
    if not (plain := pipelines.resize((1, 1), False, interpolation, backend)):
        return None
    widths = {"min_width": min_width or 0, "max_width": max_width or 0, "multiple": width_divisor}
    method = {key: plain[0][key] for key in ("library", "filter")}
    return [{"kind": "resize_to_height", "height": height, **widths, **method}]


def _scale_short_side(
    short_size: int, ratio_range: Any, aspect_ratio_range: Any, scale_divisor: int = 1
) -> Steps | None:
    if {*ratio_range, *aspect_ratio_range, scale_divisor} != {1}:
        return None
    steps = pipelines.resize((-1, short_size), True, "bilinear")
    return steps and [steps[0] | {"rounding": "half_even"}]


_TRANSLATORS: dict[str, Any] = {
    "LoadImageFromFile": _load,
    "LoadImageFromNDArray": _load,
    "Resize": _resize,
    "RescaleToHeight": _rescale_to_height,
    "ShortScaleAspectJitter": _scale_short_side,
    "PadToWidth": lambda width: [{"kind": "pad", "width": width}],
    "FixInvalidPolygon": pipelines.no_step,
    "PackTextRecogInputs": pipelines.no_step,
    "PackTextDetInputs": pipelines.no_step,
}
