"""Writes the models, configs and photographs that the benchmarks export."""

import json
from pathlib import Path

FASTREID_R50 = """\
MODEL:
  DEVICE: cpu
  BACKBONE: {NAME: build_resnet_backbone, DEPTH: 50x, LAST_STRIDE: 1, FEAT_DIM: 2048}
  HEADS: {WITH_BNNECK: true, NECK_FEAT: after, POOL_LAYER: GlobalAvgPool}
INPUT:
  SIZE_TRAIN: [256, 128]
  SIZE_TEST: [256, 128]
"""
SPLEEN_UNET = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 2,
    "channels": [16, 32, 64, 128, 256],
    "strides": [2, 2, 2, 2],
    "num_res_units": 2,
    "norm": "batch",
}
# scikit-image ships these. No photograph is in both groups.
CALIBRATION_PHOTOS = ("astronaut", "rocket", "immunohistochemistry", "brick", "coins")
HELD_OUT_PHOTOS = ("chelsea", "coffee", "hubble_deep_field", "camera", "grass", "stereo_motorcycle")


def fastreid_r50(folder: Path) -> None:
    """r50.yml and r50.pth, whose backbone was trained on ImageNet."""
    import timm
    import torch
    from fastreid.config import get_cfg
    from fastreid.modeling import build_model

    (folder / "r50.yml").write_text(FASTREID_R50)
    config = get_cfg()
    config.merge_from_file(str(folder / "r50.yml"))
    model = build_model(config)
    trained = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0)
    model.backbone.load_state_dict(trained.state_dict())
    torch.save({"model": model.state_dict()}, folder / "r50.pth")


def swin_t(folder: Path) -> None:
    import torch
    import torchvision

    torch.save(torchvision.models.swin_t().state_dict(), folder / "swin.pt")


def spleen_bundle(folder: Path) -> None:
    """The network of MONAI's spleen_ct_segmentation bundle, untrained."""
    import torch

    from onnxport_monai.framework import import_monai

    import_monai()
    from monai.networks.nets import UNet

    def signal(channels: int) -> dict[str, object]:
        shape = {"num_channels": channels, "spatial_shape": [96, 96, 96]}
        return shape | {"dtype": "float32", "value_range": [0, 1]}

    configs, models = folder / "spleen" / "configs", folder / "spleen" / "models"
    configs.mkdir(parents=True)
    models.mkdir()
    formats = {"inputs": {"image": signal(1)}, "outputs": {"pred": signal(2)}}
    (configs / "metadata.json").write_text(json.dumps({"network_data_format": formats}))
    network = {"network_def": {"_target_": "UNet", **SPLEEN_UNET}}
    (configs / "inference.json").write_text(json.dumps(network))
    torch.save(UNet(**SPLEEN_UNET).state_dict(), models / "model.pt")


def wide_resnet(folder: Path, width: int) -> Path:
    """ResNet-50 has 100 MB of weights at width 64, 1 GB at 272 and 2.3 GB at 424."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50(width_per_group=width)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # or the exporter would store them once
            module.running_mean.normal_(0, 0.1)
            module.weight.data.uniform_(0.5, 1)
    torch.save(model.state_dict(), folder / f"resnet{width}.pt")
    return folder / f"resnet{width}.pt"


def crops(folder: Path, photos: tuple[str, ...], count: int, size: tuple[int, int]) -> Path:
    """Seeded crops of real photographs, each resized to `size`: height, width."""
    import numpy as np
    import skimage.data
    from PIL import Image

    folder.mkdir(parents=True)
    loaded = [getattr(skimage.data, name)() for name in photos]
    images = [Image.fromarray(item[0] if isinstance(item, tuple) else item) for item in loaded]
    rng = np.random.default_rng(0)
    for index in range(count):
        image = images[index % len(images)].convert("RGB")
        scale = rng.uniform(0.5, 1) * min(image.height / size[0], image.width / size[1])
        height, width = size[0] * scale, size[1] * scale
        top, left = rng.uniform(0, image.height - height), rng.uniform(0, image.width - width)
        crop = image.resize(size[::-1], box=(left, top, left + width, top + height))
        crop.save(folder / f"{index:03}.png")
    return folder
