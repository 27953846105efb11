"""The models of the census. Each case is a name, a plugin and that plugin's options."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Case = tuple[str, str, dict[str, Any]]

TORCHVISION = {
    "1x3x224x224": """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
        maxvit_t mnasnet1_0 mobilenet_v2 mobilenet_v3_large regnet_y_400mf resnet50
        resnext50_32x4d shufflenet_v2_x1_0 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32
        wide_resnet50_2""",
    "1x3x299x299": "inception_v3",
    "1x3x160x160": "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large",
    "1x3x8x112x112": "mc3_18 r2plus1d_18 r3d_18 swin3d_t",
    "1x3x16x224x224": "mvit_v2_s s3d",
}
TIMM = """beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convmixer_768_32 convnextv2_atto
    cspresnet50 deit_tiny_distilled_patch16_224 dla34 dpn68 edgenext_xx_small efficientformer_l1
    eva02_tiny_patch14_224 ghostnet_100 hrnet_w18_small levit_128s mixer_s32_224 mobilevit_xxs
    nf_regnet_b0 poolformer_s12 xcit_nano_12_p16_224"""
TOKENS = ["input_ids:1x32:int64", "attention_mask:1x32:int64"]


def torchvision() -> Iterator[Case]:
    random = {"model": "torchvision.models:get_model", "random_weights": True}
    for shape, names in TORCHVISION.items():
        for name in names.split():
            arguments = [f"name={name}"]
            arguments += ["weights_backbone=None"] if shape == "1x3x160x160" else []
            arguments += ["init_weights=False"] if name in ("googlenet", "inception_v3") else []
            yield name, "generic", random | {"arg": arguments, "input": f"images:{shape}"}
    # A detector returns a list with an entry per image, so its batch is part of its interface.
    for name in ("ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"):
        arguments = [f"name={name}", "weights_backbone=None"]
        described = {"arg": arguments, "input": "images:1x3x320x320:0..1", "static": True}
        yield name, "generic", random | described


def timm() -> Iterator[Case]:
    for name in TIMM.split():
        options = {"model": "timm:create_model", "arg": f"model_name={name}"}
        yield name, "generic", options | {"input": "images:1x3x224x224", "random_weights": True}


def transformers() -> Iterator[Case]:
    text = {"input": TOKENS, "dynamic": "1=sequence,1..512"}
    described = {
        "google-bert/bert-base-uncased": text,
        "openai-community/gpt2": text,
        "google/vit-base-patch16-224": {"input": "pixel_values:1x3x224x224"},
        "openai/whisper-tiny": {"input": "input_features:1x80x3000", "submodule": "encoder"},
    }
    for name, options in described.items():
        kind = "AutoModelForImageClassification" if "vit" in name else "AutoModel"
        source = {
            "model": f"transformers:{kind}.from_pretrained",
            "arg": f"pretrained_model_name_or_path={name}",
        }
        yield name, "generic", source | options


def monai(checkout: Path) -> Iterator[Case]:
    """Volumes are cut to what two cores can run a few dozen times. UNesT takes only its own size."""
    for bundle in sorted((checkout / "models").iterdir()):
        metadata = json.loads((bundle / "configs" / "metadata.json").read_text())
        inputs = metadata.get("network_data_format", {}).get("inputs", {})
        options: dict[str, Any] = {"bundle": bundle, "random_weights": True}
        if "UNEST" in bundle.name or "segmentation_classification" in bundle.name:
            options["static"] = True
        elif any(len(entry["spatial_shape"]) == 3 for entry in inputs.values()):
            options["size"] = [8, 12, 16] if "diffusion" in bundle.name else [32, 32, 64]
        yield bundle.name, "monai", options


def fastreid(checkout: Path) -> Iterator[Case]:
    for config in sorted((checkout / "configs").glob("*/*.yml")):
        name = f"{config.parent.name}/{config.stem}"
        yield name, "fastreid", {"config_file": config, "random_weights": True}
