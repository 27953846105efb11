import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool1d

from helpers import Lambda, assert_matches, export, record
from onnxport import Axis, Input


class PositionTable(nn.Module):
    """It takes 512 positions, and is too costly to run at many more."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, 512, 768))
        self.layers = nn.Sequential(*(nn.Linear(768, 768) for _ in range(4)))

    def forward(self, x):
        return self.layers(x + self.positions[:, : x.shape[1]]) + x


def test_the_range_ends_where_the_model_does():
    result = export(PositionTable(), Input((1, Axis("tokens", 32, max=4096), 768)))
    assert record("model.onnx")["axes"][0]["max"] == 512
    assert any("stops at tokens=512" in notice for notice in result.notices)


def test_a_range_may_start_at_zero():
    model = Lambda(lambda x, past: torch.cat([past, x], 1).cumsum(1))
    export(model, {"x": Input((1, 2, 4)), "past": Input((1, Axis("past", 6, min=0, max=64), 4))})
    axis = record("model.onnx")["axes"][0]
    assert (axis["min"], axis["verified"][0], axis["verified"][-1]) == (0, 0, 64)
    assert_matches("model.onnx", model, torch.randn(1, 2, 4), torch.randn(1, 0, 4))


def test_a_start_that_the_model_rejects_is_reported():
    result = export(nn.Conv1d(1, 1, 9), Input((1, 1, Axis("time", 32, min=4))))
    assert result.axes[0].min >= 9
    assert any("rejects time=4" in notice for notice in result.notices)


def test_a_costly_end_is_recorded_as_analysed_and_not_as_run():
    result = export(nn.Linear(512, 512), Input((Axis("rows", 4, max=10**7), 512)))
    axis = record("model.onnx")["axes"][0]
    assert 10**7 not in axis["verified"]
    assert [10**7, 10**7] in axis["analysed"]
    assert "only its shapes were checked" in " ".join(result.verification.caveats)


def test_a_crop_far_past_the_example_is_seen_behind_a_numpy_spelling():
    def crop(x):
        if x.shape[-1] / 16000 > 30:
            x = x[..., : 16000 * 30]
        return x.squeeze(axis=1) * 2

    export(Lambda(crop), Input((1, 1, Axis("time", 16000))))
    for length in (100, 480_000, 480_001):
        assert_matches("model.onnx", Lambda(crop), torch.randn(1, 1, length))


def in_pieces(x):
    pieces = x.split(48000, -1)
    return torch.cat([avg_pool1d(piece - piece.mean(), 160) for piece in pieces], -1)


SIDES = [Axis(name, 64, min=32, max=400) for name in ("h", "w")]
LIMIT = 9001


@pytest.mark.parametrize(
    ("function", "shape", "sizes"),
    [
        (
            lambda x: x * 2 if LIMIT / x.shape[1] < 1 else x + 1,
            (1, Axis("n", 64)),
            [(1, LIMIT), (1, LIMIT + 1)],
        ),
        (
            lambda x: x * 2 if x.shape[0] / x.shape[1] < 0.1 else x + 1,
            SIDES,
            [(32, 399), (40, 399)],
        ),
    ],
    ids=["a reciprocal", "a corner"],
)
def test_a_branch_that_no_linear_fit_reaches_is_found(function, shape, sizes):
    export(Lambda(function), Input(shape))
    for size in sizes:
        assert_matches("model.onnx", Lambda(function), torch.randn(size))


def test_a_last_piece_that_is_too_short_is_passed():
    export(Lambda(in_pieces), Input((1, 1, Axis("time", 1600))))
    assert_matches("model.onnx", Lambda(in_pieces), torch.randn(1, 1, 100000))


def test_a_cache_and_the_new_tokens_each_reach_a_limit_that_they_share():
    table = nn.Embedding(200, 4)

    def step(past, new):
        return torch.cat([past, new], 1) + table(torch.arange(past.shape[1] + new.shape[1]))

    past, new = Axis("past", 5, min=0, max=199), Axis("new", 3, max=200)
    result = export(Lambda(step, table=table), (Input((1, past, 4)), Input((1, new, 4))))
    assert [(axis.max, axis.verified[-1]) for axis in result.axes] == [(199, 199), (200, 200)]
