"""Which differences between two lists of detections rounding explains, and which it does not."""

from dataclasses import replace

import numpy as np
import pytest

from onnxport._runner import data, pipeline, vocabulary
from onnxport.answers.distance import Ties, differences

SETTINGS = {"layout": "anchors", "form": "centre", "threshold": 0.25, "iou": 0.5, "masks_output": 1}
STEPS = pipeline.Pipeline(
    vocabulary.parse(
        [
            {"kind": "decode_image"},
            {"kind": "run"},
            {"kind": "boxes", "labels": ["a", "b"], **SETTINGS},
        ]
    )
)
ROWS = [
    [100.3, 100.3, 60, 60, 0.9, 0, 1],
    [300.3, 100.3, 60, 60, 0, 0.9, 1],
    [100.3, 300.3, 60, 60, 0.2501, 0, 1],
    [300.3, 300.3, 60, 60, 0.4, 0, 1],
]


def state_of(rows):
    table, size = np.array(rows, np.float32).T[None], (400, 400)
    outputs = {"table": table, "prototypes": np.ones((1, 1, 100, 100), np.float32)}
    return data.Data(None, table, outputs=outputs, original_size=size, input_size=size)


def with_changed(row, column, value):
    rows = np.array(ROWS)
    rows[row, column] = value
    return STEPS.finish(state_of(rows))


def unexplained(reference):
    state = state_of(ROWS)
    own = STEPS.finish(replace(state))
    assert differences(own, reference)
    return [found.text for found in Ties(STEPS, state, 1e-3).unexplained(own, reference)]


def test_two_equal_scores_may_swap():
    assert not differences(STEPS.finish(state_of(ROWS)), with_changed(1, 5, 0.90001))


def test_a_box_at_the_threshold_may_be_missing():
    assert unexplained(with_changed(2, 4, 0.2499)) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((3, 4, 0.1), "it has 4 boxes for 3, and the framework lacks a (0.4000)"),
        ((3, 0, 300.8), "with another box"),
        ((3, 4, 0.42), "with another score"),
        ((3, 5, 0.41), "with another label"),
    ],
)
def test_the_box_at_the_threshold_excuses_no_other(change, words):
    (text,) = unexplained(with_changed(*change))
    assert words in text


def test_a_mask_that_is_off_by_a_pixel_differs():
    reference = STEPS.finish(state_of(ROWS))
    reference["boxes"][0]["mask"] = np.roll(reference["boxes"][0]["mask"], 1)
    (text,) = unexplained(reference)
    assert "with another mask" in text


def test_a_pixel_exactly_on_the_outline_of_a_mask_may_fall_either_way():
    state = replace(state_of(ROWS), scale=(2.0, 2.0))
    own, reference = (STEPS.finish(replace(state, tie_shift=shift)) for shift in (0.0, -1e-4))
    ties = Ties(STEPS, state, 0.0)
    assert differences(own, reference) and not ties.unexplained(own, reference)
    reference["boxes"][0]["mask"] = np.roll(reference["boxes"][0]["mask"], 2)
    assert ties.unexplained(own, reference)
