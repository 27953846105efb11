"""What the generic plugin reads from timm, torchvision and Lightning."""

import json
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import timm
import torch
import torchvision
from PIL import Image

import onnxport
import onnxport_runner
from helpers import interface, metadata, prepared_by, with_step_changed
from onnxport import InputError, VerificationError

CAT = Image.fromarray(skimage.data.chelsea())
TIMM = {"model": "timm:create_model"}
TRAINED = ["model_name=resnet18.a1_in1k", "pretrained=True"]
prepared = partial(prepared_by, "generic")
HOLDER = """
import timm, torch

class Holder(torch.nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.net = way, timm.create_model("test_resnet", num_classes=3)

    def forward(self, x):
        return eval(self.way)
"""
LIT = """
import lightning, timm, torch

class Lit(lightning.LightningModule):
    def __init__(self, name, classes=2, gain=1.0, folder=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = timm.create_model(name, num_classes=classes)
        self.example_input_array = torch.zeros(1, 3, 48, 48)

    def forward(self, x):
        return self.net(x) * self.hparams.gain

class Whole(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = torch.nn.Linear(4, self.hparams.width)
        self.example_input_array = torch.zeros(1, 4)

    def forward(self, x):
        return self.net(x)
"""


def kinds(model):
    return [step.kind for step in model.steps.pipeline.steps] if model.steps else []


def test_a_trained_timm_model_needs_only_its_name():
    result = onnxport.run("generic", **TIMM, arg=TRAINED)
    assert result.answers.checked and not result.answers.caveats
    assert any("resnet18.a1_in1k" in notice for notice in result.notices)
    assert interface("model.onnx")["images"] == ["batch", 3, 224, 224]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    answer = onnxport_runner.load("model.onnx")(CAT)
    assert answer["label"] == "Egyptian cat"
    wanted = model(transform(CAT)[None]).softmax(1).max().item()
    assert answer["score"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("classes", [3, 1000])
def test_fine_tuned_weights_do_not_get_the_names_of_imagenet(classes):
    torch.save(timm.create_model("test_resnet", num_classes=classes).state_dict(), "best.pt")
    arguments = ["model_name=test_resnet", f"num_classes={classes}"]
    with prepared(**TIMM, arg=arguments, weights="best.pt") as model:
        assert "labels" not in model.metadata and kinds(model)[-1] == "classify"
        CAT.save("cat.png")
        with torch.no_grad():
            assert "not the library's" in model.infer_with_framework(Path("cat.png")).caveat


@pytest.mark.parametrize("size", ["64x64", "48x80"])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("share", [0.9, 1.15])
def test_each_way_to_crop_gives_timm_s_pixels(mode, size, share):
    overlay = {"crop_mode": mode, "crop_pct": share, "mean": (0.2, 0.4, 0.6)}
    arguments = ["model_name=test_resnet", f"pretrained_cfg_overlay={overlay}"]
    with prepared(**TIMM, arg=arguments, random_weights=True, input=f"1x3x{size}") as model:
        config = timm.data.resolve_model_data_config(model.program.model)
        sides = tuple(map(int, size.split("x")))
        transform = timm.data.create_transform(**config | {"input_size": (3, *sides)})
        for image in (CAT, CAT.crop((0, 0, 97, 283))):
            own = model.steps.pipeline.prepare(image).values[0]
            np.testing.assert_allclose(own, transform(image), atol=1e-4)


def test_what_the_user_gives_wins(write):
    options = TIMM | {"arg": ["model_name=test_resnet", "num_classes=2"], "random_weights": True}
    with prepared(**options, pixels="0..1", labels=write("names.txt", "no\nyes")) as model:
        assert kinds(model)[:2] == ["decode_image", "resize"] and "crop" not in kinds(model)
        assert (model.metadata["std"], model.metadata["labels"]) == ([255], ["no", "yes"])
        assert model.infer_with_framework is None
    with prepared(**options, input="x:1x3x32x32:-1..1") as model:
        assert model.steps.pipeline.prepare(CAT).values.min() >= -1
        assert kinds(model)[-1] == "run"


@pytest.mark.parametrize(
    ("way", "is_read"),
    [
        ("self.net(x).softmax(1)", True),
        ("self.net(x)", True),
        ("self.net((x-0.5)/0.25)", False),
        ("self.net(x.sub_(0.5))", False),
        ("self.net(x.flip(1))", False),
    ],
)
def test_a_wrapper_is_read_only_if_it_passes_its_input_on(write, way, is_read):
    write("holder.py", HOLDER)
    options = {"model": "holder.py:Holder", "arg": f"way={way!r}", "random_weights": True}
    with prepared(**options, input="1x3x32x32") as model:
        assert bool(model.steps) == bool(model.infer_with_framework) == is_read
        assert ("softmax" in kinds(model)) == (way == "self.net(x)")
    if not is_read:
        with pytest.raises(InputError, match="does not pass its input"):
            onnxport.run("generic", **options)


@pytest.mark.parametrize(
    ("way", "last"),
    [("self.net.forward_features(x).mean((2,3))", ["run"]), ("self.net.forward_features(x)", [])],
)
def test_a_head_of_the_user_s_is_not_taken_for_a_classifier(write, way, last):
    write("holder.py", HOLDER)
    options = {"model": "holder.py:Holder", "arg": f"way={way!r}", "random_weights": True}
    with prepared(**options, input="1x3x32x32") as model:
        assert kinds(model)[-1:] == last


def test_a_file_made_with_pixels_is_verified_without_them():
    options = TIMM | {"arg": "model_name=test_resnet", "random_weights": True}
    onnxport.run("generic", **options, pixels="0..1", input="1x3x32x32")
    result = onnxport.verify("model.onnx", "generic", **options, input="1x3x32x32")
    assert result.verified and not result.answers.checked


@pytest.fixture
def hub_cache(monkeypatch):
    """Puts a model's random weights where torchvision looks for those that it has downloaded."""
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").resolve()))

    def put(model, weights):
        Path("torch/hub/checkpoints").mkdir(parents=True)
        torch.save(model.state_dict(), f"torch/hub/checkpoints/{Path(weights.url).name}")
        return model.eval()

    return put


def test_torchvision_s_weights_bring_their_transform_and_their_names(hub_cache):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    model = hub_cache(torchvision.models.squeezenet1_1(), weights)
    result = onnxport.run(
        "generic", model="torchvision.models:squeezenet1_1", arg="weights=DEFAULT"
    )
    assert result.answers.checked
    scores = model(weights.transforms()(CAT)[None])[0].softmax(0)
    answer = onnxport_runner.load("model.onnx")(CAT)
    assert answer["label"] == weights.meta["categories"][scores.argmax()]
    assert answer["score"] == pytest.approx(scores.max().item(), rel=1e-4)


@torch.no_grad()
def test_a_segmenter_s_mask_has_the_size_of_the_photograph(hub_cache):
    segmentation = torchvision.models.segmentation
    weights = segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT
    model = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    for layer in model.modules():
        layer.momentum = 1.0
    model(weights.transforms()(CAT)[None])
    hub_cache(model, weights)
    CAT.save("cat.png")
    name = "torchvision.models.segmentation:lraspp_mobilenet_v3_large"
    with prepared(model=name, arg="weights=DEFAULT") as ready:
        own = ready.steps.pipeline(Path("cat.png"), replace(ready.network, infer=ready.run))["mask"]
        wanted = ready.infer_with_framework(Path("cat.png")).answer["mask"]
        assert ready.metadata["labels"] == weights.meta["categories"]
    assert own.shape == CAT.size[::-1] and len(np.unique(own)) > 1
    assert (own != wanted).mean() < 1e-4


def test_unnamed_weights_are_not_guessed_and_the_advice_gives_torchvision_s_pixels():
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "best.pt")
    options = {"model": "torchvision.models:squeezenet1_1", "weights": "best.pt"}
    with pytest.raises(InputError, match="nothing says which") as caught:
        onnxport.run("generic", **options)
    shape, pixels = caught.value.message.rstrip(".").split("--input ")[1].split(" --pixels ")
    with prepared(**options, input=shape, pixels=pixels) as model:
        wanted = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(CAT)
        np.testing.assert_allclose(model.steps.pipeline.prepare(CAT).values[0], wanted, atol=1e-4)
        assert "labels" not in model.metadata


def saved_by_lightning(write, name, *arguments, **keywords):
    lightning = pytest.importorskip("lightning")
    module = getattr(onnxport.import_code(write("lit.py", LIT)), name)(*arguments, **keywords)
    trainer = lightning.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(module)
    trainer.save_checkpoint("last.ckpt")
    return module.eval()


def test_a_lightning_checkpoint_says_how_to_build_its_model(write):
    module = saved_by_lightning(write, "Lit", "test_resnet", 3, gain=7.0)
    options = {"model": "lit.py:Lit", "weights": "last.ckpt"}
    result = onnxport.run("generic", **options, labels=write("names.txt", "a\nb\nc"))
    assert result.answers.checked and json.loads(metadata("model.onnx")["labels"]) == list("abc")
    config = timm.data.resolve_model_data_config(module.net) | {"input_size": (3, 48, 48)}
    wanted = module(timm.data.create_transform(**config)(CAT)[None]).softmax(1).max().item()
    assert onnxport_runner.load("model.onnx")(CAT)["score"] == pytest.approx(wanted, abs=1e-4)
    wrong = with_step_changed("model.onnx", "resize", filter="lanczos")
    with pytest.raises(VerificationError, match="resize"):
        onnxport.verify(wrong, "generic", **options, labels="names.txt")
    with prepared(**options, arg="gain=2.0") as model:
        assert model.program.model.hparams.gain == 2


def test_hyperparameters_may_be_one_argument(write):
    saved_by_lightning(write, "Whole", {"width": 6})
    with prepared(model="lit.py:Whole", weights="last.ckpt") as model:
        assert model.run(model.example_inputs())[0].shape[1] == 6


def test_a_hyperparameter_that_takes_code_is_asked_for_though_it_has_a_default(write):
    saved_by_lightning(write, "Lit", "test_resnet", folder=Path("data"))
    options = {"model": "lit.py:Lit", "weights": "last.ckpt"}
    with pytest.raises(InputError, match="folder cannot be read without running code"):
        onnxport.run("generic", **options)
    with prepared(**options, arg="folder=data") as model:
        assert model.program.model.hparams.folder == "data"


@pytest.mark.parametrize(
    "stored",
    [Namespace(gain=2.0), {"gain": {"_target_": "os.getcwd"}}, {"gain": [{"class_path": "a.B"}]}],
)
def test_no_hyperparameter_names_code_or_falls_back_to_its_default(write, stored):
    saved_by_lightning(write, "Lit", "test_resnet")
    torch.save(torch.load("last.ckpt") | {"hyper_parameters": stored}, "last.ckpt")
    with pytest.raises(InputError, match=r"gain.* cannot be read without running code"):
        onnxport.run("generic", model="lit.py:Lit", weights="last.ckpt", arg="name=test_resnet")
