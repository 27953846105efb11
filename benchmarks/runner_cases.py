"""Writes the models and raw files on which the runner is timed. Each returns how to export it."""

import json
from pathlib import Path

import skimage.data
import subjects
import torch
from PIL import Image

from onnxport.answers.generated import write_video, write_volume

Export = tuple[str, dict[str, object]]


def fastreid(raw: Path) -> Export:
    subjects.fastreid_r50(Path())
    subjects.crops(raw, subjects.HELD_OUT_PHOTOS, 33, (128, 64))
    return "fastreid", {"config_file": "r50.yml", "weights": "r50.pth"}


def crnn(raw: Path) -> Export:
    raw.mkdir()
    for top in range(0, 130, 2):
        Image.fromarray(skimage.data.page()[top : top + 36, top:]).save(raw / f"{top}.png")
    return _openmmlab("mmocr", "crnn", "textrecog/crnn/crnn_mini-vgg_5e_mj")


def dbnet(raw: Path) -> Export:
    subjects.crops(raw, subjects.HELD_OUT_PHOTOS, 5, (720, 1280))
    return _openmmlab("mmocr", "dbnet", "textdet/dbnet/dbnet_resnet18_fpnc_1200e_icdar2015")


def tsm(raw: Path) -> Export:
    raw.mkdir()
    for number in range(5):
        write_video(raw / f"{number}.mp4", 256, 340, 250 + number)
    config = "recognition/tsm/tsm_imagenet-pretrained-r50_8xb16-1x1x8-50e_sthv2-rgb"
    return _openmmlab("mmaction", "tsm", config)


def spleen(raw: Path) -> Export:
    def on(key: str, **transforms: dict[str, object]) -> dict[str, object]:
        parts = [{"_target_": name, "keys": key, **given} for name, given in transforms.items()]
        return {"_target_": "Compose", "transforms": parts}

    subjects.spleen_bundle(Path())
    path = Path("spleen/configs/inference.json")
    config = json.loads(path.read_text())
    config["preprocessing"] = on(
        "image",
        LoadImaged={},
        EnsureChannelFirstd={},
        Orientationd={"axcodes": "RAS"},
        Spacingd={"pixdim": [1.5, 1.5, 2.0]},
        ScaleIntensityRanged={"a_min": -57, "a_max": 164, "b_min": 0, "b_max": 1, "clip": True},
    )
    config["inferer"] = {
        "_target_": "SlidingWindowInferer",
        **{"roi_size": [96, 96, 96], "sw_batch_size": 4, "overlap": 0.5},
    }
    config["postprocessing"] = on(
        "pred",
        Activationsd={"softmax": True},
        Invertd={"transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False},
        AsDiscreted={"argmax": True},
    )
    path.write_text(json.dumps(config))
    raw.mkdir()
    for number in range(4):
        write_volume(raw / f"{number}.nii.gz", (256, 256, 80 + number))
    return "monai", {"bundle": "spleen"}


def _openmmlab(plugin: str, name: str, shipped: str) -> Export:
    """Random weights, with BatchNorm statistics that keep the signal alive."""
    module = __import__(f"onnxport_{plugin}")
    Path(f"{name}.py").write_text(f"_base_ = ['{plugin}::{shipped}.py']")
    model = module.build_model(
        module.Options(config=f"{name}.py", random_weights=True)
    ).module.model
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.weight.data.uniform_(0.5, 1)
    checkpoint = {"meta": {"mmengine_version": "0.10.7"}, "state_dict": model.state_dict()}
    torch.save(checkpoint, f"{name}.pth")
    return plugin, {"config": f"{name}.py", "weights": f"{name}.pth"}
