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


def segmenter(rank):
    steps = [{"kind": "decode_grid", "rank": rank}, {"kind": "run"}]
    steps += [{"kind": "argmax"}, {"kind": "mask"}]
    layer = (torch.nn.Conv3d if rank == 3 else torch.nn.Conv2d)(1, 3, 1)
    onnxport.export(Model(layer, steps=steps), Input((Axis("batch"), 1, *[8] * rank)), "ct.onnx")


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
def test_ground_truth_stays_and_an_earlier_answer_goes(capfd, scan, flag, given, written):
    segmenter(3 if scan.endswith(".gz") else 2)
    save(f"scans/{scan}", 0)
    words, truth = ["ct.onnx", f"scans/{scan}", flag, given], save(written, 1)
    assert main(words) == 2 and Path(written).read_bytes() == truth
    assert "--clobber" in capfd.readouterr().err
    assert main([*words, "--clobber"]) == 0 and Path(written).read_bytes() != truth
    assert main(words) == 0


def test_an_answer_that_was_corrected_by_hand_stays():
    segmenter(3)
    save("a.nii.gz", 0)
    assert main(words := ["ct.onnx", "a.nii.gz", "--out", "masks"]) == 0
    mask = nibabel.load("masks/a.nii.gz")
    values = np.array(mask.dataobj)
    values[0, 0, 0] += 1
    nibabel.save(nibabel.Nifti1Image(values, mask.affine, mask.header), "masks/a.nii.gz")
    assert main(words) == 2
