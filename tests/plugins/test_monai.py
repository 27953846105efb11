"""Against the real MONAI, with bundles of our own."""

import gc
import json
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
import skimage.data
import torch
import yaml
from monai.networks import nets
from PIL import Image

import onnxport
from helpers import assert_matches, interface, metadata, record, run_file
from onnxport import InputError
from onnxport_monai import Options, build_model

UNET = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 3,
    "channels": [4, 8, 8],
    "strides": [2, 2],
}


def run(**options):
    return onnxport.run("monai", **options)


def arguments(settings):
    return [f"{key}={value!r}" for key, value in settings.items()]


def flexible():
    model = nets.FlexibleUNet(3, 2, "efficientnet-b0", is_pad=False, dropout=None)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 96, 64) * 2)
    return model.eval()


# The second case makes the same graph, so only the test's own comparison is repeated.
@pytest.mark.parametrize("flags", ["--multigpu True", "--no-verify --no-optimize"])
def test_the_old_script_s_command_line(cli, flags):
    model = flexible()
    torch.save(torch.nn.DataParallel(model).state_dict(), "w.pt")
    line = f"run --plugin monai --model w.pt --outpath m.onnx --width 96 --height 64 {flags}"
    assert cli(f"{line} --out_channels 2")[0] == 0
    assert interface("m.onnx") == {
        "INPUT__0": ["batch_size", 3, 96, 64],
        "OUTPUT__0": ["batch_size", 2, 96, 64],
    }
    assert onnx.load("m.onnx").opset_import[0].version == 15
    assert_matches("m.onnx", model, torch.randn(3, 3, 96, 64), tolerance=1e-3)
    code, _, err = cli(line)
    assert code == 2 and "m.onnx exists" in err


def test_weights_of_another_backbone_name_it():
    torch.save(nets.FlexibleUNet(3, 2, "efficientnet-b2").state_dict(), "w.pt")
    with pytest.raises(InputError, match="--backbone efficientnet-b2"):
        run(weights="w.pt")


SMALL = {"spatial_dims": 2, "in_channels": 1, "out_channels": 2}
DYNUNET = {"kernel_size": [3, 3, 3], "strides": [1, 2, [2, 1]], "upsample_kernel_size": [2, [2, 1]]}


@pytest.mark.parametrize(
    ("name", "settings", "size", "multiples"),
    [
        ("UNet", UNET, [16, 16, 16], [4, 4, 4]),
        ("BasicUNet", SMALL | {"features": [4] * 6}, [64, 48], [16, 16]),
        ("SegResNet", SMALL, [32, 32], [8, 8]),
        ("DynUNet", SMALL | DYNUNET | {"filters": [4, 4, 4]}, [16, 16], [4, 2]),
        ("AttentionUnet", SMALL | {"channels": [4, 8, 8], "strides": [2, 2]}, [16, 16], [4, 4]),
        ("VNet", SMALL, [32, 32], [16, 16]),
        (
            "DenseNet",
            SMALL
            | {
                "init_features": 8,
                "growth_rate": 4,
                "block_config": [1, 1],
            },
            [32, 32],
            [1, 1],
        ),
    ],
)
def test_networks_with_free_spatial_axes(name, settings, size, multiples):
    model = getattr(nets, name)(**settings).eval()
    torch.save(model.state_dict(), "w.pt")
    run(network=name, arg=arguments(settings), size=size, weights="w.pt", dynamic_spatial=True)
    assert [axis["multiple"] for axis in record("model.onnx")["axes"][1:]] == multiples
    other = [
        length + step * (3 + index)
        for index, (length, step) in enumerate(zip(size, multiples, strict=True))
    ]
    assert_matches("model.onnx", model, torch.randn(3, 1, *other))


def test_a_flexible_unet_that_is_chaotic_on_noise_is_verified_on_images(cli):
    model = nets.FlexibleUNet(3, 2, "efficientnet-b0", is_pad=False, dropout=None).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum, layer.training = 1.0, True
            layer.weight.data.uniform_(0.5, 1)
    model(torch.rand(4, 3, 96, 64))
    torch.save(model.state_dict(), "w.pt")
    code, _, error = cli("run --plugin monai --model w.pt --outpath m.onnx --width 96 --height 64")
    assert code == 0, error
    assert "in 0..1" in " ".join(record("m.onnx")["verification"]["caveats"])
    assert_matches("m.onnx", model, torch.rand(3, 3, 96, 64), tolerance=2e-3)


def test_unetr_takes_its_size_from_its_arguments():
    settings = SMALL | {
        "img_size": 32,
        "feature_size": 4,
        "hidden_size": 24,
        "mlp_dim": 24,
        "num_heads": 2,
    }
    result = run(
        network="UNETR", arg=arguments(settings | {"pos_embed": "conv"}), random_weights=True
    )
    assert result.outputs[0].shape == ["batch", 2, 32, 32]


def test_hovernet_s_outputs_keep_their_names():
    """A run of it takes seconds, so the census verifies it and this checks only the interface."""
    options = Options(
        network="HoVerNet",
        arg=["out_classes=3"],
        size=[256],
        random_weights=True,
        activation="softmax",
    )
    with torch.no_grad():
        outputs = build_model(options).module(torch.rand(1, 3, 256, 256))
    assert list(outputs) == ["nucleus_prediction", "horizontal_vertical", "type_prediction"]
    sums = [bool(((output.sum(1) - 1).abs() < 1e-5).all()) for output in outputs.values()]
    assert sums == [True, False, True]


def test_swin_unetr_pads_its_windows_and_its_mask_at_a_free_height():
    settings = SMALL | {"feature_size": 12, "depths": (2, 1, 1, 1), "downsample": "mergingv2"}
    model = nets.SwinUNETR(**settings).eval()
    torch.save(model.state_dict(), "w.pt")
    # One axis and a short range, since each further path through its stages takes as long again.
    sizes = {"size": "64x32", "static": True, "dynamic": "height,64..128"}
    run(network="SwinUNETR", arg=arguments(settings), weights="w.pt", **sizes)
    for height in (64, 96, 128):
        assert_matches("model.onnx", model, torch.randn(1, 1, height, 32))


CONFIG = {
    "imports": ["$import glob"],
    "bundle_root": ".",
    "classes": 3,
    "pixdim": [2, 2, 2],
    "device": "$torch.device('cuda:0')",
    "network_def": {"_target_": "UNet", **UNET, "out_channels": "@classes"},
    "network": "$@network_def.to(@device)",
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "LoadImaged", "keys": "image"},
            {"_target_": "EnsureChannelFirstd", "keys": "image"},
            {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS"},
            {"_target_": "Spacingd", "keys": "image", "pixdim": "@pixdim"},
            {
                "_target_": "ScaleIntensityRanged",
                "keys": "image",
                "a_min": -50,
                "a_max": 150,
                "b_min": 0,
                "b_max": 1,
            },
        ],
    },
    "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 16], "overlap": 0.5},
    "loader": {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/best.pt'"},
}


def make_bundle(config=CONFIG, shape=(16, "16", 16), suffix="json"):
    image = {"num_channels": 1, "spatial_shape": shape, "dtype": "float32", "value_range": [0, 1]}
    pred = {"format": "segmentation", "channel_def": {"0": "background", "1": "a", "2": "b"}}
    described = {"network_data_format": {"inputs": {"image": image}, "outputs": {"pred": pred}}}
    for part in ("configs", "models"):
        Path("bundle", part).mkdir(parents=True)
    Path("bundle/configs/metadata.json").write_text(json.dumps(described))
    dump = json.dumps if suffix == "json" else yaml.safe_dump
    Path(f"bundle/configs/inference.{suffix}").write_text(dump(config))
    model = nets.UNet(**UNET).eval()
    torch.save({"model": model.state_dict()}, "bundle/models/best.pt")
    return model


@pytest.mark.parametrize(("suffix", "zipped"), [("json", False), ("yaml", True)])
def test_a_bundle_is_enough(suffix, zipped):
    model = make_bundle(suffix=suffix)
    run(bundle=shutil.make_archive("packed", "zip", ".", "bundle") if zipped else "bundle")
    assert_matches("model.onnx", model, torch.rand(3, 1, 16, 16, 16))
    facts = metadata("model.onnx")
    assert json.loads(facts["spacing"]) == [2, 2, 2]
    assert json.loads(facts["intensity_window"])["a_min"] == -50
    assert json.loads(facts["labels"])["2"] == "b"
    assert (facts["orientation"], facts["patch_size"], facts["patch_overlap"]) == (
        "RAS",
        "[16, 16, 16]",
        "0.5",
    )


def test_the_metadata_follows_the_steps_that_run_and_the_size_of_the_file():
    scale = {"_target_": "ScaleIntensityd", "keys": "image", "minv": -1, "maxv": 1}
    off = {"_target_": "Spacingd", "keys": "image", "pixdim": 1, "_disabled_": "$True"}
    steps = {"_target_": "Compose", "transforms": "$@early + @late"}
    make_bundle(CONFIG | {"early": [off], "late": [scale], "preprocessing": steps})
    run(bundle="bundle", size=8, batch_size=1)
    facts = metadata("model.onnx")
    assert "spacing" not in facts
    assert json.loads(facts["value_range"]) == [-1, 1]
    assert (facts["patch_size"], facts["bundle_patch_size"]) == ("[8, 8, 8]", "[16, 16, 16]")


def test_a_path_in_a_transform_stays_out_of_the_file(write):
    source = """
        import monai

        class MatchIntensityd(monai.transforms.Identityd):
            def __init__(self, keys, reference, bins):
                super().__init__(keys)
        """
    match = {"_target_": "own.MatchIntensityd", "keys": "image", "bins": 9}
    match["reference"] = "$@bundle_root + '/Roe_Jane_1970.nii.gz'"
    make_bundle(CONFIG | {"preprocessing": {"_target_": "Compose", "transforms": [match]}})
    write("bundle/own.py", source)
    run(bundle="bundle", batch_size=1)
    transforms = json.loads(metadata("model.onnx")["intensity_transforms"])
    assert transforms == [{"MatchIntensityd": {"bins": 9}}]
    assert b"Roe_Jane" not in Path("model.onnx").read_bytes()


def test_nifti_samples_go_through_the_preprocessing_and_give_a_dice():
    model = make_bundle()
    Path("scans").mkdir()
    scan = np.random.default_rng(0).uniform(-50, 150, (60, 40, 20)).astype(np.float32)
    nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), "scans/a.nii.gz")
    result = run(bundle="bundle", samples="scans", argmax=True)
    assert sum(probe.label == "sample a.nii.gz" for probe in result.verification.probes) == 3
    assert result.verification.agreement["dice"] > 0.999
    x = torch.rand(1, 1, 16, 16, 16)
    assert (run_file("model.onnx", x)[0] == model(x).argmax(1, keepdim=True).numpy()).mean() > 0.999


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_an_activation_is_in_the_graph(activation):
    model = torch.nn.Sequential(
        make_bundle(), torch.nn.Softmax(1) if activation == "softmax" else torch.nn.Sigmoid()
    )
    run(bundle="bundle", activation=activation, batch_size=1)
    assert_matches("model.onnx", model, torch.rand(1, 1, 16, 16, 16))


def test_expressions_overrides_and_a_choice_of_network(write):
    own = {"_target_": "scripts.net.Own", "width": "@classes"}
    make_bundle(CONFIG | {"own_def": own}, shape=("16*n", "2**p", "*"))
    source = (
        "import numpy, torch\nOwn = lambda width: torch.nn.Conv3d(1, numpy.product([width]), 1)"
    )
    write("bundle/scripts/net.py", source)
    result = run(bundle="bundle", network_id="own_def", override="classes=5", random_weights=True)
    assert result.outputs[0].shape == ["batch", 5, 64, 64, 64]


def test_a_bundle_of_several_networks_becomes_a_set_of_parts():
    layers = {f"{name}_def": torch.nn.Conv2d(1, 2, 3) for name in ("coarse", "fine")}
    make_bundle(dict.fromkeys(layers, "$torch.nn.Conv2d(1, 2, 3)"), shape=(16, 16))
    for name, layer in layers.items():
        torch.save(layer.state_dict(), f"bundle/models/model_{name.removesuffix('_def')}.pt")
    result = run(bundle="bundle", output="both")
    assert result.verified and list(result.parts) == list(layers)
    for name, layer in layers.items():
        assert_matches(f"both/{name}.onnx", layer, torch.rand(3, 1, 16, 16))
    with pytest.raises(InputError, match="--weights"):
        run(bundle="bundle", weights="bundle/models/model_fine.pt")


def test_pretrained_downloads_nothing_and_removed_arguments_are_left_out():
    swin = {"_target_": "SwinUNETR", **SMALL, "feature_size": 12, "img_size": 64, "depths": [1] * 4}
    tiny = {
        "_target_": "TorchVisionFCModel",
        "model_name": "resnet18",
        "pretrained": True,
        "pool": None,
    }
    grey = "$torch.nn.Sequential(torch.nn.Conv2d(1, 3, 1), @classifier)"
    make_bundle({"swin_def": swin, "classifier": tiny, "grey_def": grey}, shape=(64, 64))
    with pytest.raises(InputError, match="--network-id: swin_def, grey_def"):
        run(bundle="bundle", network_id="gray_def", random_weights=True)
    assert run(bundle="bundle", network_id="grey_def", random_weights=True).verified
    assert "img_size" in run(bundle="bundle", network_id="swin_def", random_weights=True).notices[0]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"network": "Unett"}, r"\bUNet\b"),
        ({"network": "UNet"}, "spatial_dims"),
        ({"network": "UNet", "arg": arguments(UNET), "random_weights": True}, "--size 96 96 96"),
        ({"network": "SegResNet", "size": 16, "weights": "bundle/models/best.pt"}, "does not fit"),
        ({"bundle": "bundle/models"}, "configs/metadata.json"),
        ({"bundle": "bundle/models/best.pt"}, "--bundle-config"),
        ({"bundle": "bundle", "size": 18}, "multiples of 4"),
        ({"bundle": "bundle", "override": "clases=4"}, "clases"),
        ({"bundle": "bundle", "override": "classes=4"}, "another shape"),
        ({"bundle": "bundle", "override": "loader#load_path=none.pt"}, "--random-weights"),
        ({"bundle": "bundle", "width": 64}, "--width.*FlexibleUNet"),
        ({"width": 100, "random_weights": True}, "multiples of 32"),
        ({"backbone": "vgg", "random_weights": True}, "efficientnet-b0"),
    ],
)
def test_bad_input(options, says):
    make_bundle()
    with pytest.raises(InputError, match=says):
        run(**options)


def test_a_missing_optional_package_is_named():
    make_bundle(
        {"network_def": {"_target_": "monai.networks.nets.cell_sam_wrapper.CellSamWrapper"}}
    )
    with pytest.raises(InputError, match="segment-anything"):
        run(bundle="bundle")


def test_the_sliding_window_example(capsys):
    example = Path(__file__).parents[2] / "examples" / "monai_sliding_window.py"
    runpy.run_path(str(example))["main"](Path("work"))
    differing, dice = (line.rpartition(" ")[2] for line in capsys.readouterr().out.splitlines())
    assert int(differing) == 0
    assert float(dice) > 0.9


def test_an_image_is_a_sample_too():
    Image.fromarray(skimage.data.camera()).save("photo.PNG")
    result = run(
        network="SegResNet", arg=arguments(SMALL), size=32, random_weights=True, samples="photo.PNG"
    )
    assert result.verification.agreement["dice"] > 0.99


def test_a_zip_cannot_write_outside_its_folder(tmp_path, monkeypatch):
    make_bundle()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    with zipfile.ZipFile(shutil.make_archive("packed", "zip", ".", "bundle"), "a") as archive:
        archive.writestr("../../escaped.txt", "out")
        archive.writestr(str(tmp_path / "absolute.txt"), "out")
    assert run(bundle="packed.zip", batch_size=1).verified
    # The bundle's folder goes when the last reference to it does, and takes what it holds along.
    gc.collect()
    assert not list(tmp_path.rglob("*.txt"))


def test_metadata_as_people_save_it():
    make_bundle()
    clean = run(bundle="bundle", batch_size=1)
    for name in ("metadata", "inference"):
        path = Path(f"bundle/configs/{name}.json")
        text = json.dumps(json.loads(path.read_text()), indent="\t").replace("\n", "\r\n")
        quoted = re.sub(r'(channels": )(\d+)', r'\1"\2"', text)
        path.rename(path.with_suffix(".JSON")).write_bytes(quoted.encode("utf-8-sig"))
    result = run(bundle="bundle", batch_size=1)
    assert (result.inputs, result.verification) == (clean.inputs, clean.verification)


def test_a_range_of_0_to_1_is_not_taken_for_the_bundle_s_preprocessing():
    flat = {"network_def": {"_target_": "SegResNet", **SMALL}}
    make_bundle(flat, shape=(16, 16))
    with pytest.raises(InputError, match="--pixels"):
        run(bundle="bundle", random_weights=True, input_format="uint8-nhwc")
    Image.fromarray(skimage.data.astronaut()).save("colour.png")
    assert run(bundle="bundle", random_weights=True, pixels="0..1", samples="colour.png").verified


def test_weights_in_an_archive_are_taken_without_running_it():
    network = nets.BasicUNet(spatial_dims=2, features=(4,) * 6).eval()
    torch.jit._trace.trace(network, torch.ones(1, 1, 32, 32)).save("best.pth")
    arguments = ["spatial_dims=2", "features=[4,4,4,4,4,4]"]
    result = onnxport.run("monai", network="BasicUNet", arg=arguments, size=32, weights="best.pth")
    assert not any("ran as code" in notice for notice in result.notices)
    assert_matches("model.onnx", network, torch.randn(2, 1, 32, 32))
