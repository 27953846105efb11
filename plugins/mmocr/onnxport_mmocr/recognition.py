"""Text recognizers, which take images of lines and return character probabilities by step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from mmocr.structures import TextRecogDataSample
from torch import Tensor

import onnxport
from onnxport import Axis, Input, InputError, Inputs
from onnxport_mmocr import images, steps
from onnxport_mmocr.building import Built
from onnxport_mmocr.options import Options

_READS_VALID_WIDTHS = ("SAR", "SATRN", "NRTR", "RobustScanner")


def make_data_samples(valid_widths: Tensor, width: int) -> Any:
    """MMOCR reads the unpadded share of each image's width from its data sample."""
    ratios = (min(valid / width, 1.0) for valid in valid_widths.tolist())
    return [TextRecogDataSample(metainfo={"valid_ratio": ratio}) for ratio in ratios]


class Recognizer(images.ImageTask):
    def __init__(self, built: Built, options: Options) -> None:
        super().__init__(built, options)
        self.make_data_samples: Callable[[Tensor, int], Any] = make_data_samples

    def forward(self, images: Tensor, valid_widths: Tensor | None = None) -> Tensor:
        samples = None
        if valid_widths is not None:
            samples = self.make_data_samples(valid_widths, images.shape[3])
        return self.model._forward(self.preprocess(images), samples)


def wrap(built: Built, options: Options) -> onnxport.Model:
    height, width, is_free = _size(built.inference_pipeline, options)
    axes = Axis("height", height, dynamic=False), Axis("width", width, min=height, dynamic=is_free)
    inputs = {"images": images.image_input(built, options, Axis("batch"), *axes)}
    parts = [type(part).__name__ for part in built.model.children()]
    if any(family in part for part in parts for family in _READS_VALID_WIDTHS):
        inputs["valid_widths"] = Input((Axis("batch"),), "int64", range=(1, width))
    return onnxport.Model(
        Recognizer(built, options),
        outputs={"probabilities": {1: "steps"}},
        metadata={**images.metadata(built, options), **_decoding(built.model.decoder)},
        measure="top1",
        context=Inputs(inputs, sampler=_widths_inside_the_images if len(inputs) > 1 else None),
        steps=[
            *steps.before_the_network(built, images.pixels_of(built, options)),
            {
                "kind": "run",
                "source": "network",
                "inputs": ["values", "valid_width"][: len(inputs)],
            },
            steps.text_decoding(built.model.decoder),
        ],
    )


def _size(pipeline: list[dict[str, Any]], options: Options) -> tuple[int, int, bool]:
    """The height, a width, and whether the pipeline leaves the width free."""
    height = width = None
    for step in pipeline:
        if "scale" in step:
            width, height = step["scale"]
        elif "height" in step:
            height, width = step["height"], step.get("max_width")
        elif step["type"] == "PadToWidth":
            width = step["width"]
    if options.size:
        return options.size[0], options.size[1], height is not None and width is None
    if height is None:
        raise InputError("The config's test pipeline gives no size.", "Pass --size HEIGHT WIDTH.")
    return height, width or 3 * height, width is None


def _widths_inside_the_images(drawn: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    count, *_, width = drawn["images"].shape
    # Drawing beyond the width and clipping leaves some images without any padding.
    return {"valid_widths": np.minimum(rng.integers(1, width * 1.2, count), width)}


def _decoding(decoder: Any) -> dict[str, Any]:
    dictionary, postprocessor = decoder.dictionary, decoder.postprocessor
    is_ctc = "CTC" in type(postprocessor).__name__
    return {
        "softmax_inside": True,
        "dictionary": list(dictionary.dict),
        "decoding": {
            "method": "ctc" if is_ctc else "attention",
            "ignore": [index for index in postprocessor.ignore_indexes if index is not None],
            "end": None if is_ctc else dictionary.end_idx,
        },
    }
