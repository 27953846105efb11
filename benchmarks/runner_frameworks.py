"""Each framework's own inference, as a function from a file's path to its answer."""

from collections.abc import Callable
from typing import Any

Predict = Callable[[str], Any]


def fastreid() -> Predict:
    import collections
    import sys
    import types

    import torch

    collections.Mapping = collections.abc.Mapping
    sys.modules["torch._six"] = types.SimpleNamespace(string_classes=str)
    from fastreid.config import get_cfg
    from fastreid.data.data_utils import read_image
    from fastreid.data.transforms import build_transforms
    from fastreid.modeling import build_model

    config = get_cfg()
    config.merge_from_file("r50.yml")
    model, transforms = build_model(config).eval(), build_transforms(config, is_train=False)
    model.load_state_dict(torch.load("r50.pth")["model"])
    return torch.no_grad()(lambda path: model(transforms(read_image(path))[None]))


def _mmocr(inferencer: str, name: str) -> Predict:
    import numpy as np

    from onnxport_mmocr.workarounds import import_framework

    import_framework()
    np.sctypes = {"float": [np.float32], "int": [np.int32], "uint": [np.uint8]}
    import mmocr.apis

    predict = getattr(mmocr.apis, inferencer)(f"{name}.py", f"{name}.pth", "cpu")
    return lambda path: predict(path, progress_bar=False)


def crnn() -> Predict:
    return _mmocr("TextRecInferencer", "crnn")


def dbnet() -> Predict:
    return _mmocr("TextDetInferencer", "dbnet")


def tsm() -> Predict:
    from onnxport_mmaction.workarounds import import_framework

    import_framework()
    from mmaction.apis import inference_recognizer, init_recognizer

    model = init_recognizer("tsm.py", "tsm.pth", "cpu")
    return lambda path: inference_recognizer(model, path)


def spleen() -> Predict:
    import torch

    from onnxport_monai.framework import import_monai

    import_monai()
    from monai.bundle import ConfigParser

    parser = ConfigParser()
    parser.read_config("spleen/configs/inference.json")
    part = parser.get_parsed_content
    network = part("network_def").eval()
    network.load_state_dict(torch.load("spleen/models/model.pt"))

    @torch.no_grad()
    def predict(path: str) -> Any:
        data = part("preprocessing")({"image": path})
        data["pred"] = part("inferer")(data["image"][None], network)[0]
        return part("postprocessing")(data)

    return predict
