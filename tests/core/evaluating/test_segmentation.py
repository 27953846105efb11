"""Masks as people keep them in pictures, and the classes that their values stand for."""

import json

import numpy as np
import pytest
from PIL import Image

from onnxport import InputError
from scoring import IMAGE, RUN, Scored, looking_up, numbered, picture

ARGMAX, THRESHOLD = {"kind": "argmax"}, {"kind": "threshold"}
TRUE = np.array([[0, 1, 1, 1], [0, 0, 0, 0]])
SAID = np.array([[1, 1, 0, 0], [0, 0, 0, 0]])


def scored(said, classes=2, labels=None, last=ARGMAX):
    scores = said == np.arange(classes)[:, None, None] if last == ARGMAX else said
    return Scored("set", [IMAGE, RUN, last, {"kind": "mask"}], looking_up([scores]), labels)


@pytest.fixture(autouse=True)
def image(isolated):
    numbered("set/images/a.png", 0, 4, 2)


def inverted_palette(path):
    image = Image.fromarray(np.uint8(1 - TRUE))
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(path)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: picture(path, TRUE),
        lambda path: picture(path, TRUE, "P"),
        lambda path: picture(path, TRUE * 255),
        lambda path: picture(path, np.dstack([TRUE * 255] * 3)),
        lambda path: picture("set/masks/a_mask.JPG", TRUE * 255),
        lambda path: Image.fromarray(TRUE > 0).save(path),
        inverted_palette,
    ],
    ids=["grey", "palette", "white", "rgb", "jpeg", "one bit", "inverted palette"],
)
def test_each_way_to_save_a_mask_gives_the_same_figures(write, save):
    write("set/masks/.DS_Store", "")
    save("set/masks/a.png")
    for own in (
        scored(SAID, labels=["background", "cat"]),
        scored(SAID[None], 1, ["cat"], THRESHOLD),
    ):
        assert own.figures == pytest.approx({"dice": 2 / 5, "iou": 1 / 4})
        assert list(own.by_class) == ["cat"] and own.words == ["Dice 0.400"]


def test_white_beside_other_values_is_not_scored():
    picture("set/masks/a.png", [[255, 1, 1, 1], [0, 0, 0, 0]], "P")
    numbered("set/images/unlabelled.png", 0)
    own = scored(SAID)
    assert own.figures["dice"] == 0.5
    assert "255 are not scored" in own.notes and "1 of the images have no mask" in own.notes


def test_classes_are_matched_by_name_and_a_named_zero_counts(write):
    picture("set/masks/a.png", TRUE)
    write("set/classes.txt", "road\nsky\n")
    assert scored(2 * (1 - TRUE), 3, ["Sky", "car", "road"]).by_class == {
        "road": (1, 1),
        "sky": (1, 1),
    }
    with pytest.raises(InputError, match=r"(?s)'road' \[0\], 'sky' \[1\].*0 'sea', 1 'sky'"):
        scored(TRUE, 2, ["sea", "sky"])


def test_masks_that_overlap_need_the_values_of_each(write):
    picture("set/masks/a.png", true := TRUE + SAID)
    said, names = np.array([true == 2, true > 0]), {"0": "core", "1": "whole"}
    with pytest.raises(InputError, match="may overlap: 0 'core', 1 'whole'"):
        scored(said, labels=names, last=THRESHOLD)
    write("set/dataset.json", json.dumps({"labels": {"background": 0, "whole": [1, 2], "core": 2}}))
    assert scored(said, labels=names, last=THRESHOLD).figures == {"dice": 1, "iou": 1}


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("a", TRUE * 7, r"(?s)model's: 7.*classes: 0, 1, 2"),
        ("a", TRUE * 255, r"(?s)model's: 255.*classes: 0, 1, 2"),
        ("a", np.dstack([TRUE, SAID, SAID]), "in colour"),
        ("a", TRUE.T, "annotations are for 2 x 4"),
        ("a", TRUE * 0, "only background"),
        ("b", TRUE, r"no image.*b\.png"),
    ],
)
def test_masks_that_do_not_fit_are_named(name, values, words):
    picture(f"set/masks/{name}.png", values)
    with pytest.raises(InputError, match=words):
        scored(SAID, 3)
