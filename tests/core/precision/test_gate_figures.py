"""What the gate reports beside its verdict, and what it advises."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from helpers import Lambda, export, record, run_file
from onnxport import Axis, Input, Model, VerificationError
from onnxport.comparing.measures import Pair, agreement_of_each, same_nearest_neighbour

VECTORS = Input((Axis("batch", max=2), 64))
"""The gate runs at dozens of sizes along an open axis, which these tests are not about."""


def nearest(rows):
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return (units @ units.T - 2 * np.eye(len(rows))).argmax(1)


def test_the_worst_sample_and_the_neighbours_are_in_every_report(cli):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 384))
    rows = torch.randn(60, 64).numpy()
    rows[17, 0] = 40  # One large value coarsens the int8 steps of all the others.
    np.save("calibration.npy", torch.randn(4, 64).numpy())
    Path("held").mkdir()
    for index, row in enumerate(rows):
        np.save(f"held/{index}.npy", row[None])
    options = {"samples": "calibration.npy", "held_out": "held", "report": "report.html"}
    result = export(Model(model, measure="cosine"), VECTORS, precision="int8", **options)

    wanted = model(torch.from_numpy(rows)).detach()
    got = np.concatenate([run_file("model.onnx", row[None])[0] for row in rows])
    cosines = torch.cosine_similarity(wanted, torch.from_numpy(got))
    kept = np.mean(nearest(wanted.numpy()) == nearest(got))
    for source in (record("model.onnx"), json.loads(json.dumps(result.to_dict()))):
        score = source["approximation"]["trials"][-1]["scores"][0]
        assert score["worst"] == pytest.approx(cosines.min().item(), abs=1e-5)
        assert score["same_neighbour"] == pytest.approx(kept)
    name = f"{cosines.argmin().item()}.npy"
    shown, page = cli("inspect model.onnx")[1], Path("report.html").read_text()
    assert score["worst_sample"] == name and f"sample ({name})" in page and name not in shown
    for text in (shown, page):
        words = " ".join(text.split())
        assert "on the worst sample" in words
        assert f"{kept:.1%} of the held-out samples keep their nearest neighbour" in words


def test_a_changed_neighbour_counts_and_an_equally_near_one_does_not():
    wanted = np.array([[1, 0], [1, 0.1], [1, -0.2], [0, 1], [0, 2], [0, 3]], np.float32)
    got = wanted.copy()
    got[2], got[4] = [1, -0.05], [0.01, 1]
    assert same_nearest_neighbour([Pair(wanted, got)]) == pytest.approx(5 / 6)


def test_one_bad_sample_stands_out_from_the_mean():
    outputs = np.random.default_rng(0).standard_normal((200, 1, 50))
    pairs = [Pair(y, y * (0.5 if index == 9 else 1)) for index, y in enumerate(outputs)]
    each = agreement_of_each("r2", pairs)
    assert np.argmin(each) == 9 and 0.6 < each[9] < 0.85 and np.mean(each) > 0.99


def lopsided(gain):
    """The second layer reads a channel that dwarfs the rest, which int8 does badly."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    model[0].weight.data[0] *= gain
    model[1].weight.data[:, 0] /= gain
    return model


def test_the_advised_figure_also_covers_the_channels():
    torch.manual_seed(0)
    good, bad = nn.Linear(64, 8), lopsided(100)
    model = Lambda(lambda x: torch.cat([good(x) * 500, bad(x)], 1), good=good, bad=bad)
    # Dynamic int8 takes one range for a whole batch, so a large one would fail at any figure.
    single = Input((Axis("batch", 1, dynamic=False), 64))
    with pytest.raises(VerificationError) as caught:
        export(model, single, precision="int8", trials=1)
    figure = caught.value.result.approximation.passing_agreement
    assert figure < 0.99 and caught.value.fix.endswith(f"--min-agreement {figure:g}")
    assert export(model, single, precision="int8", trials=1, min_agreement=figure).approximation


def test_no_figure_is_advised_when_an_output_that_it_does_not_reach_fails_too():
    torch.manual_seed(0)
    first, second = lopsided(400), lopsided(100)
    both = Model(Lambda(lambda x: (first(x), second(x)), a=first, b=second), measure="cosine")
    with pytest.raises(VerificationError) as caught:
        export(both, VECTORS, precision="int8", trials=1)
    assert "--min-agreement" not in caught.value.fix
