"""Tests against the real MMAction2. Each family is compared with the framework's own prediction."""

import hashlib
import json
import logging
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch

import onnxport
from helpers import interface, metadata, run_file
from onnxport import InputError
from onnxport_mmaction import Options, build_model
from onnxport_mmaction.workarounds import import_framework

MEAN, STD = [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]
ONE_STAGE = {"num_stages": 1, "out_indices": (0,), "strides": (1,), "dilations": (1,)}


def video(kind, backbone, head, layout, clip_len, num_clips):
    model = {
        "type": kind,
        "backbone": {"depth": 18, "pretrained": "torchvision://resnet18", **backbone},
        "cls_head": {"num_classes": 7, "in_channels": 512, "average_clips": "prob", **head},
        "data_preprocessor": {
            "type": "ActionDataPreprocessor",
            "mean": MEAN,
            "std": STD,
            "format_shape": layout,
        },
    }
    pipeline = [
        {"type": "SampleFrames", "clip_len": clip_len, "num_clips": num_clips},
        {"type": "ThreeCrop", "crop_size": 32},
        {"type": "FormatShape", "input_format": layout},
    ]
    return {"model": model, "test_pipeline": pipeline}


TSM = video(
    "Recognizer2D",
    {"type": "ResNetTSM", "num_segments": 2},
    {"type": "TSMHead", "num_segments": 2},
    "NCHW",
    1,
    2,
)
SLOW_ONLY = {"type": "ResNet3dSlowOnly", "base_channels": 8, "norm_cfg": {"type": "SyncBN"}}
SLOW = video("Recognizer3D", SLOW_ONLY, {"type": "I3DHead", "in_channels": 64}, "NCTHW", 4, 3)
STGCN = {
    "model": {
        "type": "RecognizerGCN",
        "backbone": {
            "type": "STGCN",
            "graph_cfg": {"layout": "coco", "mode": "stgcn_spatial"},
            "num_stages": 2,
        },
        "cls_head": {"type": "GCNHead", "num_classes": 7, "in_channels": 64},
    },
    "test_pipeline": [{"type": "UniformSampleFrames", "clip_len": 8}],
}
AUDIO = {
    "model": {
        "type": "RecognizerAudio",
        "backbone": {"type": "ResNet", "depth": 18, "in_channels": 1, **ONE_STAGE},
        "cls_head": {
            "type": "TSNAudioHead",
            "num_classes": 7,
            "in_channels": 64,
            "average_clips": "score",
        },
    },
    "test_pipeline": [{"type": "AudioFeatureSelector", "fixed_length": 16}],
}
TEM = {
    "model": {
        "type": "TEM",
        "temporal_dim": 20,
        "boundary_ratio": 0.1,
        "tem_feat_dim": 12,
        "tem_hidden_dim": 8,
        "tem_match_threshold": 0.5,
    }
}
BMN = {
    "model": {
        "type": "BMN",
        "temporal_dim": 8,
        "boundary_ratio": 0.5,
        "num_samples": 4,
        "num_samples_per_bin": 2,
        "feat_dim": 12,
        "soft_nms_alpha": 0.4,
        "soft_nms_low_threshold": 0.5,
        "soft_nms_high_threshold": 0.9,
        "post_process_top_k": 100,
    }
}
DETECTOR = {
    "model": {
        "type": "FastRCNN",
        "_scope_": "mmdet",
        "backbone": {
            **SLOW_ONLY,
            "type": "mmaction.ResNet3dSlowOnly",
            "depth": 18,
            "pretrained": None,
            "spatial_strides": (1, 2, 2, 1),
        },
        "roi_head": {
            "type": "AVARoIHead",
            "bbox_roi_extractor": {"type": "SingleRoIExtractor3D", "output_size": 4},
            "bbox_head": {
                "type": "BBoxHeadAVA",
                "in_channels": 64,
                "num_classes": 7,
                "background_class": True,
            },
        },
        "data_preprocessor": {"type": "mmaction.ActionDataPreprocessor", "format_shape": "NCTHW"},
        "train_cfg": None,
        "test_cfg": {"rcnn": None},
    },
    "test_pipeline": [
        {"type": "SampleAVAFrames", "clip_len": 2},
        {"type": "Resize", "scale": (-1, 64)},
    ],
}


def save_config(settings, name="config.py"):
    Path(name).write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))


def save_trained_model(settings):
    import_framework()
    from mmaction.registry import MODELS

    from openmmlab import save_checkpoint

    save_config(settings)
    return save_checkpoint(MODELS, "config.py", "mmaction")


@pytest.fixture(scope="module")
def saved_tsm(tmp_path_factory):
    torch.manual_seed(0)
    with chdir(folder := tmp_path_factory.mktemp("tsm")):
        return save_trained_model(TSM), folder / "epoch_1.pth"


@pytest.fixture
def tsm(saved_tsm):
    """The model of `TSM`, with config.py and epoch_1.pth."""
    model, checkpoint = saved_tsm
    save_config(TSM)
    Path("epoch_1.pth").hardlink_to(checkpoint)
    return model


def run(**options):
    return onnxport.run(
        "mmaction", **{"config": "config.py", "checkpoint": "epoch_1.pth", **options}
    )


@torch.no_grad()
def predicted(model, videos, **fields):
    from mmaction.structures import ActionDataSample

    samples = [ActionDataSample(**fields) for _ in videos]
    return model.test_step({"inputs": list(videos), "data_samples": samples})


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (TSM, (3, 6, 3, 32, 32)),
        (SLOW, (2, 3, 3, 4, 32, 32)),
        (STGCN, (3, 2, 2, 8, 17, 3)),
        (AUDIO, (3, 2, 1, 16, 80)),
    ],
    ids=["TSM", "SlowOnly", "STGCN", "audio"],
)
def test_averaged_scores_are_the_framework_s_own(settings, shape):
    model = save_trained_model(settings)
    has_pixels = "data_preprocessor" in settings["model"]
    run(average_clips=True, with_preprocessing=has_pixels, softmax=settings is TSM)
    videos = torch.rand(shape) * (255 if has_pixels else 1)
    own = torch.stack([sample.pred_score for sample in predicted(model, videos)])
    np.testing.assert_allclose(run_file("tmp.onnx", videos)[0], own, atol=2e-5)


@pytest.mark.parametrize("shape", ["1 3 4 32 32", "1 1 3 4 32 32"])
def test_the_old_script_s_command_line(cli, shape):
    model = save_trained_model(SLOW)
    line = f"run --plugin mmaction config.py epoch_1.pth --shape {shape} --verify --show"
    code, out, _ = cli(f"{line} --output-file a.onnx --opset-version 11")
    assert code == 0 and "= Conv(" in out
    assert interface("a.onnx") == {"inputs": list(map(int, shape.split())), "scores": [1, 7]}
    assert onnx.load("a.onnx").opset_import[0].version == 11
    assert json.loads(metadata("a.onnx")["mean"]) == MEAN
    clip = torch.rand(1, 1, 3, 4, 32, 32) * 255
    normalized = model.data_preprocessor.preprocess(list(clip), [])[0].reshape(
        interface("a.onnx")["inputs"]
    )
    logits = torch.from_numpy(run_file("a.onnx", normalized)[0])
    torch.testing.assert_close(logits.softmax(1)[0], predicted(model, clip)[0].pred_score)


def test_a_0_x_config_gives_the_same_scores(tsm):
    old = {
        key: dict(value) if isinstance(value, dict) else value
        for key, value in TSM["model"].items()
    }
    del old["data_preprocessor"], old["cls_head"]["average_clips"]
    pipeline = [
        *TSM["test_pipeline"],
        {"type": "Normalize", "mean": MEAN, "std": STD, "to_bgr": False},
    ]
    save_config(
        {
            "model": old | {"test_cfg": {"average_clips": "prob"}},
            "data": {"test": {"pipeline": pipeline}},
        }
    )
    run(average_clips=True, with_preprocessing=True)
    videos = torch.rand(1, 4, 3, 32, 32) * 255
    np.testing.assert_allclose(
        run_file("tmp.onnx", videos)[0][0], predicted(tsm, videos)[0].pred_score, atol=2e-5
    )


def test_tem_gives_the_framework_s_own_boundaries():
    model = save_trained_model(TEM)
    run(is_localizer=True)
    features = torch.randn(3, 12, 20)
    own = predicted(model, features, metainfo={"video_name": "v"})
    np.testing.assert_allclose(run_file("tmp.onnx", features)[0][2], own[2][1][:, :3].T, atol=1e-5)


def test_bmn_loads_a_0_x_checkpoint_without_its_mask():
    model = save_trained_model(BMN)
    torch.save(
        {"state_dict": {k: v for k, v in model.state_dict().items() if k != "bm_mask"}},
        "epoch_1.pth",
    )
    run()
    features = torch.randn(3, 12, 8)
    for got, own in zip(
        run_file("tmp.onnx", features), model(list(features), None, "tensor"), strict=True
    ):
        np.testing.assert_allclose(got, own.detach(), atol=1e-5)


def test_spatio_temporal_detection():
    from mmengine.structures import InstanceData
    from onnxport_mmaction._openmmlab.models import use_torchvision_roi_align

    model = save_trained_model(DETECTOR)
    use_torchvision_roi_align(model)
    run()
    clip, boxes = torch.randn(1, 3, 2, 64, 96), torch.tensor([[4.0, 8, 50, 60], [30, 2, 90, 40]])
    (own,) = predicted(
        model, clip, proposals=InstanceData(bboxes=boxes), metainfo={"img_shape": (64, 96)}
    )
    (got,) = run_file("tmp.onnx", clip, torch.cat([torch.zeros(2, 1), boxes], 1))
    np.testing.assert_allclose(got, own.pred_instances.scores, atol=1e-5)


def test_a_shipped_base_custom_imports_and_overrides(write):
    own = "from mmaction.models import TEM\nfrom mmaction.registry import MODELS\n"
    write("own_models.py", own + "@MODELS.register_module()\nclass Own(TEM): ...")
    base = "mmaction::_base_/models/bsn_tem.py"
    save_config(
        {"_base_": [base], "custom_imports": {"imports": ["own_models"]}, "model": {"type": "Own"}}
    )
    for _ in range(2):
        result = run(checkpoint=None, random_weights=True, cfg_options=["model.tem_feat_dim=6"])
        assert result.inputs[0].shape == ["batch", 6, 100]
    shipped = run(
        config="bsn_pem_1xb16-400x100-20e_activitynet-feature", checkpoint=None, random_weights=True
    )
    assert shipped.inputs[0].shape == ["batch", 32]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"shape": [1, 3, 8, 32, 32]}, r"\[batch, segments, channels(?s:.*)--shape 1 2 3 32 32"),
        ({"cfg_options": "model.backbone.depth=34"}, r"backbone\.layer1\.2\."),
        ({"cfg_options": "model.backbone.type=Nothing"}, "Nothing"),
        ({"cfg_options": "model.backbone.type=TANet"}, "assert num_segments >= 3"),
        ({"cfg_options": "default_scope=mmocr"}, "--plugin mmocr"),
        (
            {"cfg_options": ["model.type=SkeletonGCN", "data.test=None"]},
            r"0\.x.*SkeletonGCN",
        ),
        ({"config": "tsn_r5"}, r"tsn_r5\b"),
        ({"checkpoint": None}, "--random-weights"),
        ({"is_localizer": True}, "--is-localizer"),
    ],
)
def test_bad_input(tsm, options, says):
    with pytest.raises(InputError, match=says):
        run(**options)


def test_a_recipe_takes_another_checkpoint(cli):
    name = "bsn_pem_1xb16-400x100-20e_activitynet-feature"
    options = Options(config=name, random_weights=True)
    for file in ("a.pth", "b.pth"):
        torch.save(build_model(options).module.model.state_dict(), file)
    assert cli(f"run --plugin mmaction {name} a.pth --save-recipe recipes/r.yaml")[0] == 0
    assert cli(f"run recipes/r.yaml {name} b.pth")[0] == 0
    digest = hashlib.sha256(Path("b.pth").read_bytes()).hexdigest()
    assert json.loads(metadata("tmp.onnx")["onnxport"])["weights"]["sha256"] == digest
    code, _, err = cli("run recipes/r.yaml --weights b.pth")
    assert code == 2 and "--weights" in err


TANET = video(
    "Recognizer2D",
    {"type": "TANet", "depth": 50, "num_segments": 3, "pretrained": None, **ONE_STAGE},
    {"type": "TSMHead", "num_segments": 3, "in_channels": 256},
    "NCHW",
    1,
    3,
)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_tanet_takes_any_batch_size(exporter):
    model = save_trained_model(TANET)
    run(with_preprocessing=True, softmax=True, exporter=exporter, opset=18)
    videos = torch.rand(5, 3, 3, 32, 32) * 255
    own = torch.stack([sample.pred_score for sample in predicted(model, videos)])
    np.testing.assert_allclose(run_file("tmp.onnx", videos)[0], own, atol=2e-5)


def test_the_log_of_mmengine_is_hidden_during_a_run_only(capfd, caplog):
    """TANet initializes its weights while it is built, and mmengine logs every one of them."""
    import_framework()
    from mmengine import MMLogger

    save_config(TANET)
    with patch.dict(MMLogger._instance_dict, clear=True):
        callers_logger = MMLogger.get_instance("caller")
        with caplog.at_level(logging.INFO, "onnxport.frameworks"):
            run(checkpoint=None, random_weights=True, static=True)
        assert capfd.readouterr() == ("", "")
        assert "conv1.conv.weight" in caplog.text
        callers_logger.info("still heard")
        assert "still heard" in capfd.readouterr().out
