"""Against the real FastReID, with configs of our own."""

import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import fastreid
import numpy as np
import pytest
import skimage.data
import timm
import torch
from fastreid.config import get_cfg
from fastreid.modeling import build_model
from fastreid.utils.checkpoint import Checkpointer
from PIL import Image

import onnxport
from helpers import assert_matches, interface, metadata, notices, operators, run_file
from onnxport import InputError

BASE = """
MODEL:
  BACKBONE: {PRETRAIN: true, DEPTH: 18x, FEAT_DIM: 512}
  HEADS: {WITH_BNNECK: true, NECK_FEAT: after, POOL_LAYER: GeneralizedMeanPoolingP}
INPUT:
  SIZE_TRAIN: [64, 32]
  SIZE_TEST: [64, 32]
"""


@pytest.fixture
def config(write):
    write("configs/base.yml", BASE)
    return write("configs/market/model.yml", "_BASE_: ../base.yml\nOUTPUT_DIR: logs\n")


def own_model(config, *overrides):
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    training = [
        "MODEL.DEVICE",
        "cpu",
        "MODEL.BACKBONE.PRETRAIN",
        False,
        "MODEL.HEADS.NUM_CLASSES",
        11,
    ]
    cfg.merge_from_list([*training, *overrides])
    return build_model(cfg)


def save_like_the_trainer(model):
    optimizer = torch.optim.Adam(model.parameters())
    Checkpointer(model, ".", optimizer=optimizer).save(
        "model_final", epoch=9, metric=np.float64(0.9)
    )


def trained(config, *overrides):
    model = own_model(config, *overrides)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.weight.data.uniform_(0.5, 1)
    save_like_the_trainer(model)
    return model.eval()


@pytest.fixture(scope="module")
def r18(tmp_path_factory):
    """The model of `config`, and its checkpoint."""
    torch.manual_seed(0)
    with chdir(tmp_path_factory.mktemp("r18")):
        Path("base.yml").write_text(BASE)
        return SimpleNamespace(
            model=trained("base.yml"), checkpoint=Path("model_final.pth").absolute()
        )


def run(config, **options):
    return onnxport.run("fastreid", config_file=config, output="model.onnx", **options)


def images(count=3):
    return torch.rand(count, 3, 64, 32) * 255


def test_trained_r50_gives_fastreid_s_own_features_and_ranking_on_photographs(cli, config):
    r50 = "MODEL.BACKBONE.DEPTH 50x MODEL.BACKBONE.FEAT_DIM 2048 INPUT.SIZE_TEST [256,128]"
    model = own_model(config, *r50.split())
    backbone = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0)
    model.backbone.load_state_dict(backbone.state_dict())
    save_like_the_trainer(model)
    code, _, _ = cli(
        f"run --plugin fastreid --config-file {config} --output out --name r50 "
        f"--opts MODEL.WEIGHTS model_final.pth {r50}"
    )
    assert code == 0
    assert interface("out/r50.onnx") == {
        "images": ["batch", 3, 256, 128],
        "features": ["batch", 2048],
    }
    assert metadata("out/r50.onnx")["color_order"] == "RGB"

    photos = [
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.chelsea(),
        skimage.data.rocket(),
    ]
    crops = np.stack(
        [p[y : y + 256, x : x + 128] for p in photos for y, x in ((10, 160), (30, 175))]
    )
    batch = torch.from_numpy(crops).permute(0, 3, 1, 2).float().contiguous()
    (got,) = run_file("out/r50.onnx", batch)
    with torch.no_grad():
        own = model.eval()({"images": batch.clone()}).numpy()
    np.testing.assert_allclose(got, own, atol=1e-4 * np.abs(own).max())

    def ranking(features):
        unit = features / np.linalg.norm(features, axis=1, keepdims=True)
        return np.argsort(-unit @ unit.T, axis=1)

    np.testing.assert_array_equal(ranking(got), ranking(own))
    assert list(ranking(got)[:, 1]) == [1, 0, 3, 2, 5, 4, 7, 6]


@pytest.mark.parametrize(
    "overrides",
    [
        "BACKBONE.WITH_IBN True BACKBONE.WITH_SE True BACKBONE.NORM syncBN BACKBONE.FEAT_DIM 512",
        "BACKBONE.NAME build_resnest_backbone BACKBONE.DEPTH 50x BACKBONE.FEAT_DIM 2048",
        "BACKBONE.NAME build_resnext_backbone BACKBONE.DEPTH 50x BACKBONE.FEAT_DIM 2048",
        "BACKBONE.NAME build_osnet_backbone BACKBONE.DEPTH x0_25 BACKBONE.FEAT_DIM 128",
        "BACKBONE.NAME build_mobilenetv2_backbone BACKBONE.DEPTH 0.5x BACKBONE.FEAT_DIM 1280",
        "BACKBONE.NAME build_mobilenetv3_backbone BACKBONE.DEPTH Small BACKBONE.FEAT_DIM 1024",
        "BACKBONE.NAME build_shufflenetv2_backbone BACKBONE.DEPTH 0.5x BACKBONE.FEAT_DIM 1024",
        "BACKBONE.NAME build_regnet_backbone BACKBONE.DEPTH 200y BACKBONE.FEAT_DIM 368",
        "BACKBONE.NAME build_effnet_backbone BACKBONE.DEPTH b0 BACKBONE.FEAT_DIM 1280",
        "BACKBONE.NAME build_vit_backbone BACKBONE.DEPTH small BACKBONE.FEAT_DIM 768 "
        "HEADS.POOL_LAYER Identity",
    ],
    ids=lambda text: text.split()[1],
)
def test_every_backbone_family_has_a_dynamic_batch(config, overrides):
    opts = (
        overrides.replace("BACKBONE.", "MODEL.BACKBONE.").replace("HEADS.", "MODEL.HEADS.").split()
    )
    result = run(config, opts=opts, random_weights=True)
    assert result.outputs[0].shape == [
        "batch",
        int(opts[opts.index("MODEL.BACKBONE.FEAT_DIM") + 1]),
    ]
    assert {1, 3, 4} <= set(result.axes[0].verified)


def test_repvgg_is_exported_in_its_deploy_form(config):
    opts = ["MODEL.BACKBONE.NAME", "build_repvgg_backbone", "MODEL.BACKBONE.DEPTH", "A0"]
    opts += ["MODEL.BACKBONE.FEAT_DIM", "1280"]
    model = trained(config, *opts)
    run(config, opts=opts, weights="model_final.pth")
    assert operators("model.onnx").count("Conv") == 22
    assert_matches("model.onnx", model, images())


def test_a_fixed_batch_and_normalized_features(config, r18):
    run(config, weights=r18.checkpoint, batch_size=2, normalize=True)
    assert interface("model.onnx")["features"] == [2, 512]
    batch = images(2)
    expected = torch.nn.functional.normalize(r18.model(batch.clone())).detach()
    np.testing.assert_allclose(run_file("model.onnx", batch)[0], expected, atol=1e-5)


def test_a_classification_head_takes_its_classes_from_the_checkpoint(config):
    opts = ["MODEL.HEADS.NAME", "ClasHead"]
    model = trained(config, *opts)
    assert run(config, opts=opts, weights="model_final.pth").outputs[0].shape == ["batch", 11]
    assert_matches("model.onnx", model, images())


def test_an_older_checkpoint_loads_right(config, r18):
    model = r18.model
    state = {
        name.replace("bottleneck.0", "bnneck").replace(
            "heads.weight", "heads.classifier.weight"
        ): value
        for name, value in model.state_dict().items()
    }
    torch.save({"model": state | {"pixel_mean": torch.zeros(1, 3, 1, 1)}}, "old.pth")
    assert "pixel_mean" in notices(run(config, weights="old.pth"))[0]
    assert_matches("model.onnx", model, images())


PROJECT = """
from torch import nn
from fastreid.modeling import BACKBONE_REGISTRY

def add_tiny_config(cfg):
    cfg.MODEL.KERNEL = 1

@BACKBONE_REGISTRY.register()
def build_tiny(cfg):
    return nn.Conv2d(3, 512, cfg.MODEL.KERNEL, stride=8)
"""


def test_a_project_adds_modules_and_keys_on_every_run(config, write):
    write("projects/tiny/__init__.py", PROJECT)
    opts = ["MODEL.BACKBONE.NAME", "build_tiny", "MODEL.KERNEL", "3"]
    with pytest.raises(InputError, match=r"MODEL\.KERNEL(?s:.*)--project"):
        run(config, opts=opts, random_weights=True)
    for _ in range(2):
        assert run(config, opts=opts, random_weights=True, project="projects/tiny").verified


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"weights": None}, "--random-weights"),
        ({"opts": ["MODEL.WEIGHT", "x"]}, r"MODEL\.WEIGHTS"),
        ({"opts": ["MODEL.WEIGHTS"]}, r"--opts MODEL\.WEIGHTS"),
        ({"opts": ["MODEL.BACKBONE.FEAT_DIM", "wide"]}, "FEAT_DIM.*'wide'"),
        ({"opts": ["MODEL.BACKBONE.NAME", "build_nothing"]}, "build_nothing"),
        ({"opts": ["MODEL.BACKBONE.DEPTH", "34x"]}, r"backbone\.layer1\.2\."),
        ({"opts": ["MODEL.HEADS.WITH_BNNECK", "False"]}, r"heads\.bottleneck"),
        ({"checkout": "configs"}, "--checkout configs"),
    ],
)
def test_bad_input(config, r18, options, says):
    with pytest.raises(InputError, match=says):
        run(config, **{"weights": r18.checkpoint, **options})


@pytest.mark.parametrize(
    ("text", "says"), [("MODEL: [", r"bad\.yml.*YAML"), ("_BASE_: bad.yml", r"bad\.yml.*_BASE_")]
)
def test_a_bad_config(write, text, says):
    with pytest.raises(InputError, match=says):
        run(write("bad.yml", text), random_weights=True)


def test_a_checkout_above_the_config_comes_first(config):
    shutil.copytree(Path(fastreid.__file__).parent, "fastreid")
    with Path("fastreid/__init__.py").open("a") as stream:
        stream.write("\nimport onnxport; onnxport.notice('from the checkout')")
    # This process has imported the installed FastReID already.
    command = [sys.executable, "-P", "-m", "onnxport", "run", "--plugin", "fastreid"]
    command += ["--config-file", config, "--random-weights", "--no-verify", "--no-optimize"]
    assert "from the checkout" in subprocess.run(command, capture_output=True, text=True).stdout
    assert Path("onnx_model/baseline.onnx").exists()


def test_without_fastreid_the_error_says_how_to_get_it(cli, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastreid", None)
    code, _, err = cli(f"run --plugin fastreid --config-file {config} --random-weights")
    assert code == 2 and "pip install --no-deps fastreid" in err


def test_int8_from_a_folder_of_photographs_is_gated_by_cosine(config):
    model = own_model(config)
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    model.backbone.load_state_dict(backbone.state_dict())
    save_like_the_trainer(model)
    Path("photos").mkdir()
    for index in range(24):
        crop = skimage.data.astronaut()[9 * index :, 15 * index :][:256, :128]
        Image.fromarray(crop).save(f"photos/{index}.jpg")
    result = run(
        config,
        weights="model_final.pth",
        samples="photos",
        precision="int8",
        input_format="uint8-nhwc",
    )
    assert result.approximation.trials[-1].scores[0].measure == "cosine"
    pixels = np.ascontiguousarray(skimage.data.astronaut()[None, 100:356:4, 200:328:4])
    (got,) = run_file("model.onnx", pixels)
    own = model.eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2).float())
    assert torch.cosine_similarity(torch.from_numpy(got), own) > 0.98


def test_a_recipe_keeps_its_other_opts_when_the_weights_are_swapped(cli, config):
    pooling = ["MODEL.HEADS.POOL_LAYER", "GlobalMaxPool"]
    trained(config, *pooling)
    Path("model_final.pth").rename("first.pth")
    second = trained(config, *pooling)
    line = f"run --plugin fastreid --config-file {config} -o m.onnx --save-recipe r.yaml"
    cli(line, "--batch-size", 3, "--opts", "MODEL.WEIGHTS", "first.pth", *pooling)
    assert cli("run r.yaml --opts MODEL.WEIGHTS model_final.pth")[0] == 0
    assert_matches("m.onnx", second, images())
    code, _, err = cli("run r.yaml --weights model_final.pth")
    assert code == 2 and "--weights" in err and "MODEL.WEIGHTS" in err
