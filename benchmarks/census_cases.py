"""The models of the census. Each case is a name, a plugin and that plugin's options."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxport.answers.generated import write_raw_files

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
# Each config, the index of the step that samples frames, and the frames and pixels to cut it to.
MMACTION = """
tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb 1 1 32
tsm_imagenet-pretrained-r50_8xb16-1x1x8-50e_kinetics400-rgb 1 1 32
trn_imagenet-pretrained-r50_8xb16-1x1x8-50e_sthv1-rgb 0 1 32
tanet_imagenet-pretrained-r50_8xb8-1x1x8-50e_sthv1-rgb 0 1 32
tin_imagenet-pretrained-r50_8xb6-1x1x8-40e_sthv1-rgb 0 1 32
tpn-slowonly_r50_8xb8-8x8x1-150e_kinetics400-rgb 1 8 32
c2d_r50-in1k-pre_8xb32-8x8x1-100e_kinetics400-rgb 1 8 32
i3d_imagenet-pretrained-r50_8xb8-32x2x1-100e_kinetics400-rgb 1 8 64
ircsn_ig65m-pretrained-r50-bnfrozen_8xb12-32x2x1-58e_kinetics400-rgb 1 8 64
slowonly_r50_8xb16-4x16x1-256e_kinetics400-rgb 1 4 32
slowfast_r50_8xb8-4x16x1-256e_kinetics400-rgb 1 16 32
r2plus1d_r34_8xb8-8x8x1-180e_kinetics400-rgb 1 8 32
x3d_s_13x6x1_facebook-kinetics400-rgb 1 4 64
swin-tiny-p244-w877_in1k-pre_8xb8-amp-32x2x1-30e_kinetics400-rgb 1 4 64
mvit-small-p244_k400-maskfeat-pre_8xb32-16x4x1-100e_kinetics400-rgb 1 4 64
uniformer-small_imagenet1k-pre_16x4x1_kinetics400-rgb 1 4 64
timesformer_divST_8xb8-8x32x1-15e_kinetics400-rgb 1 8 32 img_size=32 num_transformer_layers=2
vit-base-p16_videomae-k400-pre_16x4x1_kinetics-400 1 16 32 img_size=32 depth=2
vit-small-p16_videomaev2-vit-g-dist-k710-pre_16x4x1_kinetics-400 1 16 32 img_size=32 depth=2
slowonly_r50_8xb16-u48-240e_ntu60-xsub-keypoint 0 8 64
stgcn_8xb16-joint-u100-80e_ntu60-xsub-keypoint-2d
stgcnpp_8xb16-joint-u100-80e_ntu60-xsub-keypoint-2d
2s-agcn_8xb16-joint-u100-80e_ntu60-xsub-keypoint-2d
tsn_r18_8xb320-64x1x1-100e_kinetics400-audio-feature
bsn_tem_1xb16-400x100-20e_activitynet-feature
bsn_pem_1xb16-400x100-20e_activitynet-feature
bmn_2xb8-400x100-9e_activitynet-feature
slowonly_kinetics400-pretrained-r50_8xb16-4x16x1-20e_ava21-rgb
c3d_sports1m-pretrained_8xb30-16x1x1-45e_ucf101-rgb
"""
# Decoders are unrolled, so they are cut to a few steps.
MMOCR = """
sdmgr_novisual_60e_wildreceipt
sdmgr_unet16_60e_wildreceipt
dbnet_resnet18_fpnc_1200e_icdar2015
dbnetpp_resnet50-dcnv2_fpnc_1200e_icdar2015
panet_resnet18_fpem-ffm_600e_icdar2015
psenet_resnet50_fpnf_600e_icdar2015
fcenet_resnet50_fpn_1500e_icdar2015
textsnake_resnet50_fpn-unet_1200e_ctw1500
crnn_mini-vgg_5e_mj
svtr-tiny_20e_st_mj
sar_resnet31_parallel-decoder_5e_st-sub_mj-sub_sa_real max_seq_len=4
satrn_shallow-small_5e_st_mj max_seq_len=4
nrtr_modality-transform_6e_st_mj max_seq_len=4
master_resnet31_12e_st_mj_sa max_seq_len=4
aster_resnet45_6e_st_mj max_seq_len=4
abinet_20e_st-an_mj
robustscanner_resnet31_5e_st-sub_mj-sub_sa_real max_seq_len=4 hybrid_decoder.max_seq_len=4 \
position_decoder.max_seq_len=4
"""
# The rank and the channels of the raw files of each bundle whose preprocessing is all steps.
# Those that read with ITK are left out, since it is not installed.
BUNDLES_WITH_STEPS = {
    "brats_mri_segmentation": (3, 4),
    "breast_density_classification": (2, 3),
    "classification_template": (2, 1),
    "endoscopic_inbody_classification": (2, 3),
    "endoscopic_tool_segmentation": (2, 3),
    "prostate_mri_anatomy": (3, 1),
    "renalStructures_UNEST_segmentation": (3, 1),
    "segmentation_template": (3, 1),
    "spleen_ct_segmentation": (3, 1),
    "ventricular_short_axis_3label": (3, 1),
    "wholeBody_ct_segmentation": (3, 1),
    "wholeBrainSeg_Large_UNEST_segmentation": (3, 1),
}
# The cases that also run on the targets.
ONE_OF_EACH_FAMILY = """
densenet121 efficientnet_b0 googlenet mobilenet_v3_large resnet50 shufflenet_v2_x1_0 swin_t
deeplabv3_mobilenet_v3_large r2plus1d_18 ssdlite320_mobilenet_v3_large
coat_lite_tiny convnextv2_atto deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224
hrnet_w18_small levit_128s mixer_s32_224 mobilevit_xxs nf_regnet_b0 xcit_nano_12_p16_224
google-bert/bert-base-uncased openai-community/gpt2 openai/whisper-tiny
Market1501/bagtricks_R50-ibn Market1501/sbs_S50
spleen_ct_segmentation brats_mri_segmentation endoscopic_tool_segmentation
tsm_imagenet-pretrained-r50_8xb16-1x1x8-50e_kinetics400-rgb
slowfast_r50_8xb8-4x16x1-256e_kinetics400-rgb timesformer_divST_8xb8-8x32x1-15e_kinetics400-rgb
stgcn_8xb16-joint-u100-80e_ntu60-xsub-keypoint-2d bsn_tem_1xb16-400x100-20e_activitynet-feature
sdmgr_novisual_60e_wildreceipt dbnet_resnet18_fpnc_1200e_icdar2015 crnn_mini-vgg_5e_mj
dbnetpp_resnet50-dcnv2_fpnc_1200e_icdar2015 svtr-tiny_20e_st_mj satrn_shallow-small_5e_st_mj
aster_resnet45_6e_st_mj
""".split()  # noqa: SIM905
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
    """Volumes are cut to what two cores can run a few dozen times. UNesT takes only one size."""
    for bundle in sorted(path.parent for path in checkout.glob("models/*/configs")):
        metadata = json.loads((bundle / "configs" / "metadata.json").read_text())
        inputs = metadata.get("network_data_format", {}).get("inputs", {})
        options: dict[str, Any] = {"bundle": bundle, "random_weights": True}
        if "UNEST" in bundle.name or "segmentation_classification" in bundle.name:
            options["static"] = True
        elif any(len(entry["spatial_shape"]) == 3 for entry in inputs.values()):
            options["size"] = [8, 12, 16] if "diffusion" in bundle.name else [32, 32, 64]
        yield bundle.name, "monai", options


def mmaction() -> Iterator[Case]:
    """Clips are cut to what two cores can run a few dozen times, where a model allows that."""
    for config, *cut in map(str.split, MMACTION.strip().splitlines()):
        overrides = [f"model.backbone.{setting}" for setting in cut[3:]]
        if cut:
            steps, crop = (
                "test_dataloader.dataset.pipeline",
                4 if "keypoint" in config else int(cut[0]) + 3,
            )
            overrides += [
                f"{steps}.{cut[0]}.clip_len={cut[1]}",
                f"{steps}.{crop}.crop_size={cut[2]}",
            ]
            overrides += [] if "keypoint" in config else [f"{steps}.{crop - 1}.scale=(-1,{cut[2]})"]
        if "ava21" in config:
            overrides = ["test_dataloader.dataset.pipeline.2.scale=(-1,64)"]
        yield (
            config,
            "mmaction",
            {"config": config, "random_weights": True, "cfg_options": overrides},
        )


def mmocr() -> Iterator[Case]:
    for config, *cut in map(str.split, MMOCR.strip().splitlines()):
        overrides = [f"model.decoder.{setting}" for setting in cut]
        if name := re.match("dbnet|psenet|fcenet|textsnake|panet", config):
            size = "short_size=128" if name[0] == "panet" else "scale=(320,160)"
            overrides.append(f"test_dataloader.dataset.pipeline.1.{size}")
        yield config, "mmocr", {"config": config, "random_weights": True, "cfg_options": overrides}


def fastreid(checkout: Path) -> Iterator[Case]:
    for config in sorted((checkout / "configs").glob("*/*.yml")):
        name = f"{config.parent.name}/{config.stem}"
        yield name, "fastreid", {"config_file": config, "random_weights": True}


def raw_samples(model: dict[str, Any], folder: Path) -> dict[str, Path]:
    """Generated files for each case whose steps can read some, so that its answers are checked."""
    name = model["name"].partition("/")[2]
    decoder: dict[str, Any] | None = None
    if model["plugin"] == "fastreid" or (model["plugin"] == "mmocr" and "sdmgr" not in name):
        decoder = {"kind": "decode_image"}
    elif model["plugin"] == "mmaction" and re.search("kinetics|sthv|ucf", name):
        decoder = None if re.search("audio|ava21", name) else {"kind": "decode_video"}
    elif name in BUNDLES_WITH_STEPS:
        rank, channels = BUNDLES_WITH_STEPS[name]
        decoder = {"kind": "decode_grid", "rank": rank, "channels": channels}
    if decoder is None:
        return {}
    files = folder / "-".join(map(str, decoder.values()))
    if not files.exists():
        write_raw_files(decoder, files)
    return {"samples": files}
