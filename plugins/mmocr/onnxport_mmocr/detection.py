"""Text detectors, which take images and return the maps that MMOCR's post-processor reads."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import onnxport
from onnxport import Axis, InputError, Inputs
from onnxport_mmocr import images, steps
from onnxport_mmocr._openmmlab import pipelines
from onnxport_mmocr.building import Built
from onnxport_mmocr.options import Options


class Detector(images.ImageTask):
    def forward(self, images: Tensor) -> dict[str, Any]:
        features = self.model.extract_feat(self.preprocess(images))
        return {"maps": self.model.det_head(features, None)}


def wrap(built: Built, options: Options) -> onnxport.Model:
    head = getattr(built.model, "det_head", None)
    if head is None or type(head).__name__ == "DRRGHead":
        raise InputError(
            f"The plugin does not export {type(built.model).__name__}, which needs code outside "
            "the network between its stages.",
            "It takes DBNet, DBNet++, PSENet, PANet, FCENet and TextSnake.",
        )
    image = images.image_input(built, options, Axis("batch"), *images.spatial_axes(built, options))
    json_types = (int, float, str, tuple, list)
    settings = {k: v for k, v in vars(head.postprocessor).items() if isinstance(v, json_types)}
    postprocessor = pipelines.public({"type": type(head.postprocessor).__name__, **settings})
    return onnxport.Model(
        Detector(built, options),
        metadata={**images.metadata(built, options), "postprocessor": postprocessor},
        context=Inputs({"images": image}),
        steps=[
            *steps.before_the_network(built, images.pixels_of(built, options)),
            {"kind": "run", "source": "network"},
            steps.text_regions(head.postprocessor),
        ],
    )
