"""Dice on volumes in the Decathlon's and nnU-Net's layouts, against MONAI's metric."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.metrics import DiceMetric

from onnxport import InputError
from scoring import RUN, Scored

NAMES = {"0": "background", "1": "liver", "2": "tumour"}
AFFINE = np.diag([-1.5, 1, 2, 1])


def save(path, values, affine=AFFINE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(np.float32(values), affine).to_filename(path)


def scored(data="task", channels=1, after=()):
    """The model answers with the values of the last channel."""
    steps = [{"kind": "decode_grid", "rank": 3, "channels": channels}, RUN, {"kind": "argmax"}]
    classes = np.arange(3).reshape(3, 1, 1, 1)
    return Scored(
        data, [*steps, *after, {"kind": "mask"}], lambda x: np.float32(x[:, -1:] == classes), NAMES
    )


@pytest.fixture
def wanted():
    """Six cases, of which some lack the tumour and one is empty. Gives MONAI's metric of them."""
    rng, metric = np.random.default_rng(0), DiceMetric(include_background=False, num_classes=3)
    for n, classes in enumerate([3, 3, 2, 1, 3, 2]):
        true = rng.integers(classes, size=(5 + n, 6, 7))
        said = np.where(rng.random(true.shape) < n / 6, rng.integers(3, size=true.shape), true)
        save(f"task/imagesTr/case_{n}.nii.gz", said)
        save(f"task/labelsTr/case_{n}.nii.gz", true)
        metric(*(torch.tensor(labels)[None, None] for labels in (said, true)))
    Path("task/labelsTr/._case_0.nii.gz").write_text("as in the Decathlon's archives")
    return metric


@pytest.mark.parametrize("after", [[], [{"kind": "one_hot", "classes": 3}]], ids=str)
def test_dice_is_that_of_monai(wanted, after):
    cases = [
        {"image": f"./imagesTr/case_{n}.nii.gz", "label": f"./labelsTr/case_{n}.nii.gz"}
        for n in range(6)
    ]
    document = {"labels": NAMES, "training": cases, "test": ["./imagesTs/case_9.nii.gz"]}
    Path("task/dataset.json").write_text(json.dumps(document))
    own = scored(after=after)
    assert own.figures["dice"] == pytest.approx(wanted.aggregate().item())
    liver, tumour = map(pytest.approx, wanted.aggregate("mean_batch").tolist())
    assert own.by_class == {"liver": (liver, 5), "tumour": (tumour, 3)}
    assert "training images" in own.notes and "1 of the masks are empty" in own.notes
    own.assert_counts_repeat_examples()


def test_a_file_for_each_channel(wanted):
    for image in list(Path("task/imagesTr").iterdir()):
        first, second = (str(image).replace(".nii", f"_000{n}.nii") for n in range(2))
        save(first, np.zeros(nibabel.load(image).shape))
        image.rename(second)
    assert scored(channels=2).figures["dice"] == pytest.approx(wanted.aggregate().item())


def test_a_mask_is_compared_where_its_header_puts_it(wanted):
    mask = nibabel.load(path := "task/labelsTr/case_0.nii.gz")
    values = mask.get_fdata()
    mask.as_reoriented([[1, -1], [0, 1], [2, -1]]).to_filename(path)
    assert scored().figures["dice"] == pytest.approx(wanted.aggregate().item())
    save(path, values, np.eye(4))
    with pytest.raises(InputError, match=r"another grid.*RAS and .*LAS"):
        scored()
    save(path, values / 3)
    with pytest.raises(InputError, match="no labels"):
        scored()
    Path(path).write_bytes(Path(path).read_bytes()[:-30])
    with pytest.raises(InputError, match="cannot be read"):
        scored()
