"""Tests against the real MMOCR. Each family is compared with the framework's own prediction."""

import json
import runpy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from onnxport_mmocr._openmmlab.models import use_torchvision_roi_align

import onnxport
from helpers import interface, metadata, operators, run_file
from onnxport import InputError
from onnxport_mmocr.workarounds import exportable_operators, import_framework

read_text = runpy.run_path(str(Path(__file__).parents[2] / "examples/read_text.py"))["read_text"]


def save_trained_model(base, **changes):
    """Writes config.py, a smaller variant of a shipped config, and a checkpoint for it."""
    import_framework()
    from mmocr.registry import MODELS

    from openmmlab import save_checkpoint

    Path("config.py").write_text(f"_base_ = ['mmocr::{base}.py']\nmodel = {changes!r}")
    model = save_checkpoint(MODELS, "config.py", "mmocr")
    use_torchvision_roi_align(model)
    return model


def run(**options):
    return onnxport.run("mmocr", **{"config": "config.py", "checkpoint": "epoch_1.pth", **options})


SMALL_RESNET = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8, 8, 512, 512]}
TINY = {"n_layers": 1}


@pytest.mark.parametrize(
    ("base", "changes", "size"),
    [
        ("crnn/_base_crnn_mini-vgg", {}, (1, 32, 144)),
        (
            "sar/_base_sar_resnet31_parallel-decoder",
            {"backbone": SMALL_RESNET, "decoder": {"max_seq_len": 3}},
            (3, 48, 160),
        ),
        (
            "nrtr/_base_nrtr_modality-transform",
            {"encoder": TINY, "decoder": {**TINY, "max_seq_len": 3}},
            (3, 32, 160),
        ),
        (
            "satrn/_base_satrn_shallow",
            {"encoder": TINY, "decoder": {**TINY, "max_seq_len": 3}},
            (3, 32, 100),
        ),
    ],
    ids=["CRNN", "SAR", "NRTR", "SATRN"],
)
def test_every_image_of_a_batch_reads_as_in_the_framework(base, changes, size):
    model = save_trained_model(f"textrecog/{base}", **changes)
    from mmocr.structures import TextRecogDataSample

    result = run(with_preprocessing=True)
    images, widths = torch.rand(3, *size) * 255, np.array([size[2], 48, 37])
    samples = [
        TextRecogDataSample(metainfo={"valid_ratio": w / size[2], "img_shape": size[1:]})
        for w in widths
    ]
    with torch.no_grad():
        batch = model.data_preprocessor({"inputs": list(images), "data_samples": samples})
        own, texts = model(**batch, mode="tensor"), model(**batch, mode="predict")
    (got,) = run_file("model.onnx", *[images, widths][: len(result.inputs)])
    np.testing.assert_allclose(got, own, rtol=2e-4, atol=1e-7)
    assert read_text("model.onnx", images.numpy(), widths) == [
        text.pred_text.item for text in texts
    ]


def test_0_x_crnn_weights_under_a_1_x_config_keep_their_characters():
    model = save_trained_model("textrecog/crnn/_base_crnn_mini-vgg")
    state = model.state_dict()
    old = state | {name: state[name].roll(1, 0) for name in list(state)[-2:]}  # the blank first
    torch.save({"meta": {"mmocr_version": "0.6.3"}, "state_dict": old}, "epoch_1.pth")
    run(size=[32, 32], static=True)
    image = torch.randn(1, 1, 32, 32)
    np.testing.assert_allclose(run_file("model.onnx", image)[0], model(image).detach(), atol=1e-6)


@pytest.mark.parametrize("deformable", [False, True])
def test_a_detector_takes_any_height_and_width(deformable):
    dcn = {"dcn": {"type": "DCNv2", "deform_groups": 1}}
    backbone = {"depth": 50, "base_channels": 4, "stem_channels": 4, "num_stages": 4}
    backbone |= {**dcn, "stage_with_dcn": (False, False, True, False)} if deformable else {}
    neck = {"in_channels": [16, 32, 64, 128], "lateral_channels": 16, "out_channels": 4}
    model = save_trained_model(
        "textdet/dbnet/_base_dbnet_resnet18_fpnc",
        backbone=backbone,
        neck=neck,
        det_head={"in_channels": 16},
    )
    for name, parameter in model.named_parameters():
        if "conv_offset" in name:
            parameter.data.normal_(0, 0.2)
    torch.save(model.state_dict(), "epoch_1.pth")
    run(with_preprocessing=True)
    assert interface("model.onnx")["maps"] == ["batch", "height", "width"]
    assert ("DeformConv" in operators("model.onnx")) == deformable
    assert metadata("model.onnx")["color_order"] == "RGB"
    bgr = torch.rand(3, 3, 160, 64) * 255
    with torch.no_grad():
        own = model(model.data_preprocessor({"inputs": list(bgr)})["inputs"], mode="tensor")
    np.testing.assert_allclose(run_file("model.onnx", bgr.flip(1))[0], own, atol=1e-5)


def document(model, count):
    """A sample for MMOCR, and the same as relations and 1.x ids."""
    from mmengine.structures import InstanceData
    from mmocr.structures import KIEDataSample

    texts = ["TOTAL 12.50", "", "Cash", "x" * 40][: max(count, 1)] * (count // 4 or 1)
    boxes = torch.rand(len(texts), 2, 2).sort(1)[0].reshape(-1, 4) * 64
    sample = KIEDataSample(gt_instances=InstanceData(bboxes=boxes, texts=texts))
    head = model.kie_head
    return sample, head.compute_relations([sample])[0], head.convert_texts([sample])[2].int()


def assert_predicts(model, sample, nodes, image=None):
    with torch.no_grad():
        own = model.predict(image, [sample])[0].pred_instances
    np.testing.assert_allclose(nodes.max(1), own.scores, atol=1e-5)
    np.testing.assert_array_equal(nodes.argmax(1), own.labels)


SDMGR = "kie/sdmgr/_base_sdmgr_novisual"


def test_sdmgr_from_one_box_to_two_hundred():
    model = save_trained_model(SDMGR)
    run()
    assert interface("model.onnx") == {
        "relations": ["num_texts", "num_texts", 5],
        "texts": ["num_texts", "num_chars"],
        "nodes": ["num_texts", 26],
        "edges": ["num_edges", 2],
    }
    for count in (1, 200):
        sample, relations, ids = document(model, count)
        assert_predicts(model, sample, run_file("model.onnx", relations, ids)[0])


def test_the_visual_sdmgr():
    model = save_trained_model("kie/sdmgr/_base_sdmgr_unet16")
    run(size=[32, 32])
    sample, relations, ids = document(model, 8)
    image = torch.randn(1, 3, 64, 96)
    assert_predicts(
        model,
        sample,
        run_file("model.onnx", relations, ids, image, sample.gt_instances.bboxes)[0],
        image,
    )


def write_prep_dir(model):
    sample, relations, ids = document(model, 4)
    old_ids = torch.where(ids == 91, -1, ids + 1)
    is_last = torch.arange(ids.shape[1]) == (old_ids > 0).sum(1, keepdim=True) - 1
    arrays = {
        "relations": relations,
        "texts": old_ids,
        "mask": is_last[..., None].expand(-1, -1, 256).float(),
    }
    for name, array in arrays.items():
        Path("prep", name).mkdir(parents=True)
        np.save(f"prep/{name}/receipt.npy", array)
    return sample, [array.contiguous() for array in arrays.values()]


@pytest.mark.parametrize("generation", ["0.x", "1.x"])
def test_the_old_script_s_command_line(cli, generation):
    model = save_trained_model(SDMGR)
    sample, arrays = write_prep_dir(model)
    if generation == "0.x":
        head = {"type": "SDMGRHead", "visual_dim": 16, "num_chars": 92, "num_classes": 26}
        old = {
            "type": "SDMGR",
            "backbone": {"type": "UNet"},
            "bbox_head": head,
            "visual_modality": False,
        }
        Path("config.py").write_text(f"model = {old!r}")
        state = {
            name.replace("kie_head", "bbox_head"): value
            for name, value in model.state_dict().items()
        }
        state["bbox_head.node_embed.weight"] = state["bbox_head.node_embed.weight"].roll(1, 0)
        torch.save({"state_dict": state | {"backbone.unused": torch.ones(1)}}, "epoch_1.pth")
    code, out, _ = cli(
        "run --plugin mmocr --config config.py --checkpoint epoch_1.pth "
        "--prep-dir prep --onnx a.onnx"
    )
    assert code == 0 and "1 of them samples" in out
    assert list(interface("a.onnx")) == ["relations", "texts", "mask", "nodes", "edges"]
    assert interface("a.onnx")["mask"] == ["num_texts", "num_chars", 256]
    assert onnx.load("a.onnx").opset_import[0].version == 12
    assert json.loads(metadata("a.onnx")["padding_id"]) == -1
    assert_predicts(model, sample, run_file("a.onnx", *arrays)[0])


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda: Path("prep/mask/receipt.npy").unlink(), r"prep/mask/receipt\.npy"),
        (
            lambda: np.save("prep/texts/receipt.npy", np.ones((3, 3), np.int32)),
            r"receipt.*\b3, 3\b",
        ),
        (
            lambda: np.save("prep/mask/receipt.npy", np.ones((4, 40, 256), np.float32)),
            "last character",
        ),
    ],
)
def test_a_damaged_prep_dir(damage, says):
    write_prep_dir(save_trained_model(SDMGR))
    damage()
    with pytest.raises(InputError, match=says):
        run(prep_dir="prep")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"config": "crnn_mini-vgg_5e_mj"}, r"kie_head\."),
        ({"config": "crnn_mini_vgg_5e_mj"}, "crnn_mini-vgg_5e_mj"),
        ({"cfg_options": "default_scope=mmaction"}, "--plugin mmaction"),
        (
            {"cfg_options": ["model.type=SARNet", "model.label_convertor=1"]},
            r"0\.x.*SARNet",
        ),
    ],
)
def test_bad_input(options, says):
    save_trained_model(SDMGR)
    with pytest.raises(InputError, match=says):
        run(**options)


def test_a_missing_compiled_operator_is_named():
    save_trained_model("kie/sdmgr/_base_sdmgr_unet16")
    with pytest.raises(InputError, match=r"mmcv\._ext\.roi_align_forward(?s:.*)compiled mmcv"):
        run(cfg_options="model.roi_extractor.roi_layer.pool_mode=max")


def test_deformable_convolutions_are_replaced_once():
    import_framework()
    from mmcv.ops import modulated_deform_conv

    replacement = modulated_deform_conv.modulated_deform_conv2d
    assert replacement.__module__.startswith("onnxport_mmocr")
    patch.stopall()  # A caller's own clean-up must not take the replacement away.
    import_framework()
    with exportable_operators():
        assert modulated_deform_conv.modulated_deform_conv2d is replacement
    assert modulated_deform_conv.modulated_deform_conv2d is replacement
