"""From a NIfTI file or an image to the bundle's own mask or label."""

import json
from contextlib import nullcontext
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import decollate_batch
from monai.networks import nets
from PIL import Image

import onnxport
import onnxport_runner
from onnxport import InputError, VerificationError
from onnxport.answers.generated import picture, write_volume
from onnxport_runner.cli import main


def on(key, *transforms):
    parts = [{"_target_": name, "keys": key, **settings} for name, settings in transforms]
    return {"_target_": "Compose", "transforms": parts}


LOAD = [("LoadImaged", {}), ("EnsureChannelFirstd", {})]
INVERT = ("Invertd", {"transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False})
WINDOW = {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 16], "overlap": 0.5}
SPLEEN = {
    "preprocessing": on(
        "image",
        *LOAD,
        ("Orientationd", {"axcodes": "RAS"}),
        ("Spacingd", {"pixdim": [1.5, 1.5, 2], "mode": "bilinear"}),
        (
            "ScaleIntensityRanged",
            {"a_min": -57, "a_max": 164, "b_min": 0, "b_max": 1, "clip": True},
        ),
    ),
    "inferer": WINDOW | {"mode": "gaussian"},
    "postprocessing": on(
        "pred", ("Activationsd", {"softmax": True}), INVERT, ("AsDiscreted", {"argmax": True})
    ),
}
MERGE = "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, 2 * (x[[1]] > 0)))"
BRATS = {
    "preprocessing": on(
        "image", LOAD[0], ("NormalizeIntensityd", {"nonzero": "True", "channel_wise": True})
    ),
    "inferer": WINDOW,
    "postprocessing": on(
        "pred",
        ("Activationsd", {"sigmoid": True}),
        INVERT,
        ("AsDiscreted", {"threshold": 0.5}),
        ("Lambdad", {"func": MERGE}),
    ),
}


def make_bundle(config, channels=1, size=(16, 16, 16), network=None, output=None):
    layer = {"_target_": f"torch.nn.Conv{len(size)}d", "in_channels": channels, "out_channels": 3}
    config = {"network_def": network or layer | {"kernel_size": 3, "padding": 1}, **config}
    image = {"num_channels": channels, "spatial_shape": size, "value_range": [0, 1]}
    outputs = {"pred": output or {"format": "segmentation", "spatial_shape": size}}
    for part in ("bundle/configs", "bundle/models", "scans"):
        Path(part).mkdir(parents=True)
    described = {"network_data_format": {"inputs": {"image": image}, "outputs": outputs}}
    Path("bundle/configs/metadata.json").write_text(json.dumps(described))
    Path("bundle/configs/inference.json").write_text(json.dumps(config))
    parser = ConfigParser(config)
    torch.save(parser.get_parsed_content("network_def").state_dict(), "bundle/models/model.pt")
    if len(size) == 3:
        write_volume(Path("scans/a.nii.gz"), (37, 30, 21), channels)
    return parser


def run(**options):
    return onnxport.run(
        "monai", **{"bundle": "bundle", "samples": "scans", "batch_size": 1, **options}
    )


@torch.no_grad()
def own_mask(parser, path):
    """The bundle run as MONAI's evaluator runs it, with none of the plugin's code."""
    part = parser.get_parsed_content
    data = part("preprocessing")({"image": path})
    (data["pred"],) = decollate_batch(
        part("inferer")(data["image"][None], part("network_def").eval())
    )
    return np.asarray(part("postprocessing")(data)["pred"][0])


def test_the_mask_is_the_bundle_s_and_lies_on_the_original_grid():
    parser = make_bundle(SPLEEN)
    assert run(batch_size=None, dynamic="batch,1..4").answers.checked == 1
    assert main(["model.onnx", "scans", "--out", "masks", "--draw", "pictures"]) == 0
    mask, wanted = nibabel.load("masks/a.nii.gz"), own_mask(parser, "scans/a.nii.gz")
    np.testing.assert_allclose(mask.affine, nibabel.load("scans/a.nii.gz").affine)
    assert len(np.unique(wanted)) > 1 and (mask.get_fdata() != wanted).mean() < 1e-4
    assert Image.open("pictures/a.png").size == (37, 30)


@pytest.mark.parametrize(
    "options", [{"argmax": True}, {"activation": "softmax"}, {"size": 12, "batch_size": 3}], ids=str
)
def test_the_steps_follow_the_options(options):
    make_bundle(SPLEEN)
    result = run(**options)
    assert result.answers.checked == 1
    assert "answers were made with" in result.answers.caveats[0]


@pytest.mark.parametrize("shift", [0, 1])
def test_ties_between_nearest_neighbours_excuse_no_shifted_mask(monkeypatch, shift):
    from onnxport_monai import reference

    nearest = (INVERT[0], INVERT[1] | {"nearest_interp": True})
    before = on(
        "image", *LOAD, ("Spacingd", {"pixdim": [1.74, 2.26, 4.62]}), ("ScaleIntensityd", {})
    )
    after = on("pred", ("AsDiscreted", {"argmax": True}), nearest)
    make_bundle({"preprocessing": before, "inferer": WINDOW, "postprocessing": after})
    right = reference._answer
    monkeypatch.setattr(
        reference, "_answer", lambda mask, *rest: right(np.roll(mask, shift, 1), *rest)
    )
    with pytest.raises(VerificationError, match="mask differs") if shift else nullcontext():
        assert run().answers.checked == 1


def test_a_missing_step_after_the_network_leaves_the_outputs():
    make_bundle(SPLEEN | {"postprocessing": on("pred", ("Lambdad", {"func": "$lambda x: x * x"}))})
    assert "a step is missing" in run().answers.not_checked
    with pytest.warns(UserWarning, match="Lambdad"):
        assert onnxport_runner.load("model.onnx")("scans/a.nii.gz")["missing_step"] == "Lambdad"


def test_a_bundle_without_postprocessing_still_gives_a_mask():
    make_bundle({key: SPLEEN[key] for key in ("preprocessing", "inferer")})
    assert run().answers.checked == 1
    assert onnxport_runner.load("model.onnx")("scans/a.nii.gz")["mask"].shape == (37, 30, 21)


def test_overlapping_masks_are_cut_off_channel_by_channel():
    make_bundle(BRATS, channels=4)
    result = run()
    assert result.answers.checked == 1 and result.inputs[0].range is None
    assert list(result.verification.agreement) == ["channel_dice"]
    load, volume = onnxport_runner.load("model.onnx"), nibabel.load("scans/a.nii.gz")
    files = [f"{channel}.nii" for channel in range(4)]
    for file, plane in zip(files, nibabel.four_to_three(volume), strict=True):
        plane.to_filename(file)
    assert set(np.unique(load(files)["mask"])) == {0, 1, 2, 4}
    np.testing.assert_array_equal(load(files)["mask"], load(volume)["mask"])
    with pytest.raises(InputError, match="--argmax"):
        run(argmax=True)


def test_the_gate_compares_whole_masks():
    make_bundle(BRATS, channels=4)
    for number in range(4):
        write_volume(Path(f"scans/{number}.nii"), (20 + number, 19, 18), 4)
    score = run(precision="fp16").approximation.trials[-1].scores[0]
    assert (score.output, score.measure, score.raw_files) == ("the answers", "dice", 3)
    assert 0.99 < score.value < 1


def test_an_image_gives_a_mask_with_its_own_height_and_width():
    before = [
        *LOAD,
        ("Resized", {"spatial_size": [32, 16], "mode": "bilinear"}),
        ("ScaleIntensityd", {}),
    ]
    after = [INVERT, ("AsDiscreted", {"argmax": True})]
    config = {"preprocessing": on("image", *before), "postprocessing": on("pred", *after)}
    parser = make_bundle(config | {"inferer": {"_target_": "SimpleInferer"}}, 3, (32, 16))
    Image.fromarray(picture(40, 70)).save("scans/a.png")
    assert run().answers.checked == 1
    assert main(["model.onnx", "scans/a.png", "--out", "mask.png"]) == 0
    assert (np.asarray(Image.open("mask.png")) != own_mask(parser, "scans/a.png").T).mean() < 1e-3


def test_a_2d_network_goes_through_the_slices_of_a_volume():
    slices = {"_target_": "SliceInferer", "roi_size": [16, 16], "spatial_dim": 1}
    make_bundle(SPLEEN | {"inferer": slices}, size=(16, 16))
    write_volume(Path("scans/a.nii"), (37, 30, 21))
    assert run().answers.checked == 1


def test_a_classifier_answers_with_a_label():
    config = {
        "preprocessing": on(
            "image", *LOAD, ("Resized", {"spatial_size": [16, 16]}), ("NormalizeIntensityd", {})
        ),
        "postprocessing": on(
            "pred", ("Activationsd", {"softmax": True}), ("AsDiscreted", {"argmax": True})
        ),
    }
    network = {
        "_target_": "Classifier",
        "in_shape": [3, 16, 16],
        "classes": 2,
        "channels": [4],
        "strides": [2],
    }
    output = {"format": "classes", "spatial_shape": [1, 2], "channel_def": {"0": "in", "1": "out"}}
    make_bundle(config, 3, (16, 16), network, output)
    Image.fromarray(picture(40, 70)).save("scans/a.png")
    assert run().answers.checked == 1
    assert onnxport_runner.load("model.onnx")("scans/a.png")["label"] in ("in", "out")


def test_a_score_below_the_threshold_that_the_evaluator_is_given_has_no_label():
    after = on("pred", ("Activationsd", {"sigmoid": True}), ("AsDiscreted", {"threshold": 0.99}))
    config = {"preprocessing": on("image", *LOAD, ("ScaleIntensityd", {})), "after": after}
    network = {
        "_target_": "Classifier",
        "in_shape": [3, 16, 16],
        "classes": 1,
        "channels": [4],
        "strides": [2],
    }
    output = {"spatial_shape": [1, 1], "channel_def": {"0": "tumour"}}
    make_bundle(config | {"evaluator": {"postprocessing": "@after"}}, 3, (16, 16), network, output)
    Image.fromarray(picture(16, 16)).save("scans/a.png")
    assert run().answers.checked == 1
    answer = onnxport_runner.load("model.onnx")("scans/a.png")
    assert answer["label"] is None and answer["top"][0]["label"] == "tumour"


def test_a_transform_that_no_step_expresses_is_named():
    make_bundle(SPLEEN | {"preprocessing": on("image", *LOAD, ("GaussianSmoothd", {"sigma": 1}))})
    result = run()
    assert result.verified and any("GaussianSmoothd" in notice for notice in result.notices)
    assert "GaussianSmoothd" in result.answers.not_checked
    with pytest.raises(onnxport_runner.BadModel, match="GaussianSmoothd"):
        onnxport_runner.load("model.onnx")


def test_a_misread_transform_is_caught(monkeypatch):
    from onnxport_monai import transforms

    make_bundle(SPLEEN)
    monkeypatch.setitem(
        transforms.AFTER, "Invertd", lambda *_: [{"kind": "restore", "filter": "nearest"}]
    )
    with pytest.raises(VerificationError, match=r"restore.*Invertd"):
        run()


def test_a_checkpoint_of_monai_generative_needs_a_word_on_its_unused_layers():
    settings = {
        "spatial_dims": 2,
        "channels": (4,),
        "attention_levels": (True,),
        "num_res_blocks": 1,
    }
    settings |= {
        "norm_num_groups": 2,
        "with_encoder_nonlocal_attn": False,
        "with_decoder_nonlocal_attn": False,
    }
    trained = nets.AutoencoderKL(**settings, include_fc=False).eval()
    old = {name.replace("attn.to_", "to_"): value for name, value in trained.state_dict().items()}
    for block in [name.removesuffix("to_q.bias") for name in old if name.endswith("to_q.bias")]:
        old |= {
            f"{block}proj_attn.weight": torch.randn(4, 4),
            f"{block}proj_attn.bias": torch.randn(4),
        }
    torch.save(old, "old.pt")
    from onnxport_monai import Options
    from onnxport_monai.weights import load_weights

    network, x = nets.AutoencoderKL(**settings).eval(), torch.randn(1, 1, 8, 8)
    with pytest.raises(InputError, match="--proj-attn unused"):
        load_weights(network, Options(), Path("old.pt"))
    load_weights(network, Options(proj_attn="unused"), Path("old.pt"))
    torch.testing.assert_close(network.reconstruct(x), trained.reconstruct(x))
    load_weights(network, Options(proj_attn="used"), Path("old.pt"))
    assert not torch.allclose(network.reconstruct(x), trained.reconstruct(x), atol=1e-2)
    torch.save(old | {"encoder.extra.weight": torch.ones(1)}, "old.pt")
    with pytest.raises(InputError, match=r"\b1: encoder\.extra"):
        load_weights(network, Options(proj_attn="unused"), Path("old.pt"))


@pytest.mark.parametrize("config", [SPLEEN, BRATS], ids=["one file", "stacked"])
def test_a_4d_sample_with_two_affines_and_a_suffix_in_mixed_case_is_checked(config):
    before = config["preprocessing"]["transforms"]
    spacing = on("image", ("Spacingd", {"pixdim": [1.5, 1.5, 2]}))["transforms"]
    preprocessing = {"_target_": "Compose", "transforms": before + spacing * (config is BRATS)}
    make_bundle(config | {"preprocessing": preprocessing}, channels=2)
    volume = nibabel.load("scans/a.nii.gz")
    volume.header.set_qform(volume.affine, 1)
    volume.header.set_sform(volume.affine @ np.diag([1.3, 1, 1, 1]), 1)
    nibabel.Nifti1Image(np.array(volume.dataobj), None, volume.header).to_filename("scans/a.nii.gz")
    Path("scans/a.nii.gz").rename("scans/Mixed.Nii.gz")
    assert run().answers.checked == 1


def test_a_nan_voxel_is_the_sample_s_fault():
    make_bundle(SPLEEN)
    values = nibabel.load("scans/a.nii.gz").get_fdata()
    values[9, 9, 9] = np.nan
    nibabel.Nifti1Image(values, np.eye(4)).to_filename("scans/b.nii")
    with pytest.raises(InputError, match=r"b\.nii.*NaN"):
        run()
