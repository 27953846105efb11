"""The runner replaces only its own earlier answers, and only while they are unedited."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import onnxport
from onnxport import Axis, Input, Model
from onnxport_runner.cli import main


@pytest.fixture(scope="module")
def segmenters(tmp_path_factory):
    """The paths of a file for images and of one for volumes, by rank."""
    torch.manual_seed(0)
    folder, paths = tmp_path_factory.mktemp("segmenters"), {}
    for rank, layer in ((2, torch.nn.Conv2d), (3, torch.nn.Conv3d)):
        steps = [{"kind": "decode_grid", "rank": rank}, {"kind": "run"}]
        steps += [{"kind": "argmax"}, {"kind": "mask"}]
        paths[rank] = str(folder / f"{rank}d.onnx")
        inputs = Input((Axis("batch", max=8), 1, *[8] * rank))
        onnxport.export(Model(layer(1, 3, 1), steps=steps), inputs, paths[rank])
    return paths


def save(name, seed):
    Path(name).parent.mkdir(exist_ok=True)
    values = np.random.default_rng(seed).integers(0, 3, (8, 8, 8), np.uint8)
    if name.endswith(".npy"):
        np.save(name, values)
    elif name.endswith(".nii.gz"):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), name)
    else:
        Image.fromarray(values[0]).save(name)
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    ("scan", "flag", "given", "written"),
    [
        ("a.nii.gz", "--out", "labelsTr", "labelsTr/a.nii.gz"),
        ("a.nii.gz", "--out", "a.npy", "a.npy"),
        ("a.png", "--out", "labelsTr", "labelsTr/a.png"),
        ("a.png", "--draw", "pictures", "pictures/a.png"),
        ("a.png", "--draw", "a.jpg", "a.jpg"),
    ],
)
def test_ground_truth_stays_and_an_earlier_answer_goes(
    segmenters, capfd, scan, flag, given, written
):
    model = segmenters[3 if scan.endswith(".gz") else 2]
    save(f"scans/{scan}", 0)
    words, truth = [model, f"scans/{scan}", flag, given], save(written, 1)
    assert main(words) == 2 and Path(written).read_bytes() == truth
    assert "--clobber" in capfd.readouterr().err
    assert main([*words, "--clobber"]) == 0 and Path(written).read_bytes() != truth
    assert main(words) == 0


def test_an_answer_that_was_corrected_by_hand_stays(segmenters):
    save("a.nii.gz", 0)
    assert main(words := [segmenters[3], "a.nii.gz", "--out", "masks"]) == 0
    mask = nibabel.load("masks/a.nii.gz")
    values = np.array(mask.dataobj)
    values[0, 0, 0] += 1
    nibabel.save(nibabel.Nifti1Image(values, mask.affine, mask.header), "masks/a.nii.gz")
    assert main(words) == 2
