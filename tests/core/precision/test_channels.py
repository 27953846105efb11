"""Each channel is judged on its own scale, and whole numbers by equality."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, export, run_file
from onnxport import Axis, Input, Model, VerificationError
from onnxport.comparing.measures import Pair, agreement
from onnxport.precision import choices
from onnxport.precision.int8 import static
from onnxport.precision.output_errors import OutputLayout, Part
from onnxport.result import TensorInfo

BATCH = Axis("batch", max=2)
"""The gate runs at dozens of sizes along an open axis, which these tests are not about."""
PHOTOS = Input((BATCH, 3, 32, 32), range=(0, 1))
VECTORS = Input((Axis("batch"), 64))


def smooth_images(count):
    return F.interpolate(torch.rand(count, 3, 4, 4), size=32, mode="bilinear")


class Detector(nn.Module):
    """Four coordinates in pixels and some scores, from one convolution."""

    def __init__(self, classes, layout):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()
        )
        self.head, self.layout = nn.Conv2d(16, 4 + classes, 1), layout
        self.head.weight.data[:4] *= 3000
        self.head.weight.data[4:] *= 40

    def forward(self, x):
        y = self.head(self.body(x))
        y = torch.cat([y[:, :4] + 100, y[:, 4:].sigmoid()], 1)
        if self.layout == "map":
            return y
        return y.flatten(2) if self.layout == "columns" else y.flatten(2).transpose(1, 2)


@pytest.mark.parametrize(
    ("classes", "layout", "measure"),
    [(80, "columns", None), (2, "rows", "cosine"), (3, "map", None)],
)
def test_the_search_finds_a_file_whose_scores_survive_beside_coordinates(
    classes, layout, measure, monkeypatch
):
    # Equalizing would cure this model, and the search is for those that it does not.
    monkeypatch.setattr(static, "channel_scales", lambda flow, *_: np.ones(flow.count, np.float32))
    torch.manual_seed(0)
    model = Detector(classes, layout)
    np.save("images.npy", smooth_images(40).numpy())
    result = export(Model(model, measure=measure), PHOTOS, precision="int8", samples="images.npy")
    first, *_, last = result.approximation.trials
    # Where signed weights saturate, they cost the coordinates a few hundredths too.
    assert first.scores[0].value > 0.9 and first.weakest.value < 0.5 and not first.passed
    assert f"of axis {2 if layout == 'rows' else 1}" in first.weakest.part
    assert last.float_layers == ["/model/head/Conv"]

    images = smooth_images(32)
    both = model(images).detach().numpy(), run_file("model.onnx", images)[0]
    wanted, got = (np.moveaxis(y, 2 if layout == "rows" else 1, 0)[4:] for y in both)
    assert np.abs(wanted - got).mean() < 0.01


def test_scores_survive_in_a_flattened_table():
    detector = Detector(3, "rows")
    model = Lambda(lambda x: detector(x).flatten(), detector=detector)
    np.save("images.npy", smooth_images(40).numpy())
    export(model, PHOTOS, precision="int8", samples="images.npy", trials=1)
    images = smooth_images(32)
    error = model(images).detach().numpy() - run_file("model.onnx", images)[0]
    assert np.abs(error.reshape(-1, 7)[:, 4:]).mean() < 0.01


def figures(make, spoil, count=60):
    """The error of each part, on outputs from `make(rng)` that `spoil(output, rng)` changes."""
    rng = np.random.default_rng(0)
    outputs = [make(rng).astype(np.float32) for _ in range(count)]
    pairs = [Pair(output, spoil(output.copy(), rng).astype(np.float32)) for output in outputs]
    layout = OutputLayout.of(outputs, TensorInfo("y", "float32", ["batch", *outputs[0].shape[1:]]))
    errors = layout.errors(pairs)
    return {part: errors.worst(part) for part in Part} | {"r2": agreement("r2", pairs)}


def noise(size):
    return lambda output, rng: output + size * rng.standard_normal(output.shape)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def anchors(rng):
    """Of 80 classes, most never occur."""
    logits = 2 * rng.standard_normal((1, 80, 8400)) + np.linspace(-6, -20, 80)[:, None]
    return np.concatenate([rng.uniform(0, 640, (1, 4, 8400)), sigmoid(logits)], 1)


def detections(rng):
    """Five real rows of box, score and class, and zeros for the rest."""
    rows = np.zeros((1, 300, 6))
    rows[0, :5] = np.c_[rng.uniform(0, 640, (5, 4)), rng.random(5), rng.integers(0, 80, 5)]
    return rows


def keypoints(rng):
    return (rng.random((1, 17, 3)) * [640, 480, 1]).reshape(1, 51)


@pytest.mark.parametrize(
    ("make", "count", "where"),
    [
        (anchors, 4, "channels 4-83 of axis 1"),
        (keypoints, 60, "channels 2, 5, 8, ... of axis 1"),
        (lambda rng: rng.random((1, 4)) * [1e6, 1e4, 100, 1], 60, "channel 3 of axis 1"),
        (lambda rng: rng.random((1, 129)) * [*[50] * 128, 1], 60, "channel 128 of axis 1"),
        (lambda rng: rng.random((1, 2, 9, 9)) * [[[80]], [[1]]], 2, "channel 1 of axis 1"),
    ],
)
def test_an_error_in_the_small_channels_is_found_and_named(make, count, where):
    found = figures(make, noise(0.1), count)
    assert found["r2"] > 0.999
    assert found[Part.GROUPS].error > 0.05 and found[Part.GROUPS].where == where
    assert found[Part.MINOR_GROUPS] == found[Part.GROUPS]


def test_one_lost_channel_among_many_of_its_scale_is_found():
    def lose_one(output, rng):
        output[:, 77] = 0
        return output

    found = figures(lambda rng: rng.standard_normal((1, 1000)), lose_one)
    assert found["r2"] > 0.99
    assert found[Part.CHANNELS].error > 0.5 and found[Part.CHANNELS].where == "channel 77 of axis 1"


def softmax(rng, classes):
    powers = np.exp(3 * rng.standard_normal((1, classes)) + np.linspace(0, -25, classes))
    return powers / powers.sum()


def pruned(rng):
    scales = np.ones(384)
    scales[[127, 223, 319]], scales[[40, 200]] = 1e-8, 0.01
    return rng.standard_normal((1, 384)) * scales


GOOD = {
    "logits": (lambda rng: rng.standard_normal((1, 1000)) * np.linspace(0.5, 2, 1000), 0.05),
    "1000 probabilities": (lambda rng: softmax(rng, 1000), 1e-4),
    "10 probabilities": (lambda rng: softmax(rng, 10), 1e-3),
    "pruned units": (pruned, 0.05),
    "ReLU units": (
        lambda rng: (rng.standard_normal((1, 512)) + np.linspace(-4, 1, 512)).clip(0),
        0.02,
    ),
    "dead and constant": (
        lambda rng: rng.standard_normal((1, 4)) * [1, 1, 0, 0] + [0, 0, 0, 0.3],
        0.02,
    ),
}


@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("kind", GOOD)
def test_channels_that_are_merely_quiet_do_not_refuse_a_good_file(kind, count):
    make, size = GOOD[kind]
    found = figures(make, noise(size), count)
    assert found["r2"] > 0.99
    assert found[Part.GROUPS].error < 0.01 and found[Part.CHANNELS].error < 0.1
    assert found[Part.WHOLE_NUMBERS].error == 0


def test_classes_that_never_occur_may_be_rounded_to_zero():
    found = figures(anchors, lambda output, rng: np.round(output * 1024) / 1024, 4)
    assert found[Part.GROUPS].error < 0.01 and found[Part.CHANNELS].error < 0.1


def test_class_ids_must_be_equal_however_many_rows_are_padding():
    def nudge(output, rng):
        output[0, :5, 5] -= 0.01
        return output

    found = figures(detections, nudge)
    assert found["r2"] > 0.9999
    assert found[Part.WHOLE_NUMBERS].error == 1
    assert found[Part.WHOLE_NUMBERS].where == "channel 5 of axis 2"


def test_ids_pass_through_unchanged_and_a_file_that_rounds_them_is_not_written(monkeypatch):
    linear = nn.Linear(64, 8)
    model = Lambda(lambda x: torch.cat([linear(x[:, 1:]), x[:, :1]], 1), linear=linear)
    rows = np.random.default_rng(0).standard_normal((40, 65), np.float32)
    rows[:, 0] = np.arange(9000, 9040)
    rows[::2, 0] -= 5000
    np.save("rows.npy", rows)
    inputs, options = Input((BATCH, 65)), {"samples": "rows.npy", "trials": 1}
    export(model, inputs, precision="fp16", **options)
    assert (run_file("model.onnx", rows)[0][:, 8] == rows[:, 0]).all()

    monkeypatch.setattr(choices, "position_nodes", lambda *_: frozenset())
    with pytest.raises(VerificationError) as caught:
        export(model, inputs, precision="fp16", **options)
    weakest = caught.value.result.approximation.trials[0].weakest
    assert (weakest.measure, weakest.part) == ("equal", "channel 8 of axis 1")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_classifier_with_1000_probabilities_passes_at_once(precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1000), nn.Softmax(1))
    model[2].weight.data *= 6
    assert len(export(model, VECTORS, precision=precision).approximation.trials) == 1
