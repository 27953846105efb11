"""The gate measures what the file is for, on inputs like the user's."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from helpers import Lambda, Net, export, prepared, run_file
from onnxport import Axis, Input, Model, VerificationError
from onnxport.building.inputs.draw import drawing_like_example, is_placeholder


def table(rows, column=3):
    values = torch.randn(rows, 16)
    values[:, column] = 5000 + 1500 * torch.randn(rows)
    return values


def tabular(column=3):
    """Its first layer has learnt the scale of the large column, as training would make it."""
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
    model.append(nn.Linear(256, 1))
    model[0].weight.data[:, column] /= 5000
    return model.eval()


def r2(model, values):
    wanted, (got,) = model(values).detach().numpy(), run_file("model.onnx", values)
    return 1 - np.square(got - wanted).sum() / np.square(wanted - wanted.mean(0)).sum()


@pytest.mark.parametrize(("rows", "column"), [(1, 3), (4, 0), (64, 15)])
def test_int8_is_right_on_columns_like_those_of_the_example(rows, column):
    model = tabular(column)
    export(model, table(rows, column), precision="int8")
    assert r2(model, table(500, column)) > 0.98


@pytest.mark.parametrize("inputs", [Input((Axis("batch"), 16)), torch.zeros(4, 16)])
def test_int8_is_right_on_columns_that_nothing_has_shown(inputs):
    model = tabular()
    result = export(model, inputs, precision="int8")
    assert result.approximation.layers == 2 and "/model/model.0/Gemm" in str(result.notices)
    assert r2(model, table(500)) > 0.98


def test_samples_that_pass_alone_must_pass_in_a_batch():
    """One large row sets the scale of its whole batch."""
    model, values = tabular(), torch.randn(1200, 16)
    model[0].weight.data[:, 3] /= 8
    # Smoothing takes out its square root.
    values[::100, 3] = -40000
    np.save("samples.npy", values)
    result = export(model, values[1:2], precision="int8", samples="samples.npy")
    first = result.approximation.trials[0]
    assert first.scores[0].margin > 0 and "on the samples at batch" in first.problem
    assert r2(model, values) > 0.98


SHORT_ROWS = [[230, 0.02, 0.3, 0.01, 0.2], [54, 1, 140, 239, 0, 1, 160, 0, 1.2, 2, 0, 2, 1]]


def plan_for(example):
    with prepared(nn.Linear(example.shape[1], 2), example) as model:
        return model.plan


def drawn_like(example):
    return drawing_like_example(plan_for(example))({"batch": 2000}, (0,))[0]


@pytest.mark.parametrize("row", SHORT_ROWS)
def test_a_short_row_within_the_range_of_pixels_is_no_noise(row):
    assert not is_placeholder(plan_for(torch.tensor([row])))


@pytest.mark.parametrize("noise", [torch.rand, torch.randn])
def test_noise_is_told_from_128_values_on(noise):
    assert not is_placeholder(plan_for(noise(1, 127)))
    assert is_placeholder(plan_for(noise(1, 128)))


def test_inputs_like_one_row_vary_in_each_column_and_least_in_the_large_one():
    row = np.array([5000.5, 0.5, -0.25, 0.02], np.float32)
    drawn = drawn_like(torch.from_numpy(row)[None])
    assert (np.sign(drawn) == np.sign(row)).all()
    large, *small = drawn.std(0) / np.abs(row)
    assert 0.05 < large < 0.15 and min(small) > 0.25


def test_inputs_like_a_few_rows_have_their_spread_and_go_beyond_them():
    rows = np.array([[4000.5, -1.5], [5000.5, 0.5], [5500.5, 0.25], [6000.5, 1.5]], np.float32)
    drawn = drawn_like(torch.from_numpy(rows))
    assert (abs(np.log2(drawn.std(0) / rows.std(0))) < 1).all()
    assert drawn[:, 0].min() < rows[:, 0].min()


@pytest.mark.parametrize("row", SHORT_ROWS)
def test_int8_is_right_around_one_short_row(row):
    example = torch.tensor([row])
    model = nn.Sequential(nn.Linear(len(row), 64), nn.ReLU(), nn.Linear(64, 3)).eval()
    model[0].weight.data /= example.where(example > 0, 1)
    export(model, example, precision="int8")
    assert r2(model, example * (1 + 0.2 * torch.randn(200, len(row)))) > 0.98


def test_the_example_counts_beside_samples_that_are_unlike_it():
    model = tabular()
    np.save("noise.npy", torch.randn(64, 16))
    export(model, table(32), precision="int8", samples="noise.npy")
    assert r2(model, table(500)) > 0.98


def test_a_classifier_with_labels_is_gated_on_its_answers():
    Path("photos").mkdir()
    rng = np.random.default_rng(0)
    for number in range(24):
        Image.new("RGB", (16, 16), tuple(rng.integers(0, 256, 3))).save(f"photos/{number}.png")
    model = Model(Net().eval(), labels=list("abcde"))
    result = export(
        model, Input((1, 3, 16, 16)), precision="fp16", samples="photos", pixels="imagenet"
    )
    assert result.approximation.trials[-1].scores[0].measure == "top1"


def kept_neighbours(model, values):
    def nearest(rows):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return (units @ units.T - 2 * np.eye(len(rows))).argmax(1)

    return np.mean(
        nearest(model(values).detach().numpy()) == nearest(*run_file("model.onnx", values))
    )


def test_an_embedding_keeps_its_neighbours_or_is_not_written():
    """All vectors share a large offset, so the cosine to the right one is high for any file."""
    layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
    layers[0].bias.data[0], layers[2].weight.data[:, 0] = 60, 0.1
    model, inputs = Lambda(layers, layers=layers).eval(), Input((Axis("batch", max=2), 64))
    np.save("samples.npy", torch.randn(400, 64))
    options = {"precision": "int8", "samples": "samples.npy", "measure": "cosine"}
    with pytest.raises(VerificationError) as caught:
        export(model, inputs, trials=1, **options)
    (trial,) = caught.value.result.approximation.trials
    cosine = trial.scores[0]
    assert trial.weakest.measure == "neighbours"
    assert cosine.measure == "cosine" and cosine.margin > 0
    export(model, inputs, **options)
    assert kept_neighbours(model, torch.randn(300, 64)) > 0.93
