"""The gate compares values across the range of each axis."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, export, notices, record, run_file
from onnxport import Axis, Input, VerificationError
from onnxport.precision import gate_inputs


class RunningSum(nn.Module):
    """Its sums outgrow the ranges that short samples give to the layers behind them."""

    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.Conv1d(4, 16, 1), nn.ReLU(), nn.Conv1d(16, 16, 1), nn.ReLU())
        self.after = nn.Conv1d(16, 4, 1)

    def forward(self, x):
        return self.after(self.before(x).cumsum(2))


def signals(end):
    np.save("signals.npy", torch.randn(24, 4, 32).numpy())
    return Input((Axis("batch", dynamic=False), 4, Axis("time", 32, max=end)))


def test_int8_that_saturates_on_long_inputs_is_refused_and_no_figure_is_advised():
    torch.manual_seed(0)
    with pytest.raises(VerificationError) as caught:
        export(RunningSum(), signals(2000), precision="int8", samples="signals.npy", trials=1)
    found = caught.value.result.approximation
    assert "time=" in found.trials[0].problem and "r2" in found.trials[0].problem
    assert found.passing_agreement is None and "--min-agreement" not in caught.value.fix


def test_the_search_finds_the_layer_that_fails_only_on_long_inputs():
    torch.manual_seed(0)
    model = RunningSum()
    result = export(model, signals(2000), precision="int8", samples="signals.npy")
    assert result.approximation.trials[-1].float_layers == ["/model/after/Conv"]
    x = torch.randn(1, 4, 2000)
    wanted = model(x).detach().numpy()
    assert np.abs(run_file("model.onnx", x)[0] - wanted).max() < 0.05 * np.abs(wanted).max()


def test_int8_is_not_blamed_for_noise_that_is_unlike_its_samples():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 8, 3, 2, 1))
    faint = F.interpolate(torch.rand(24, 3, 4, 4), size=32, mode="bilinear") / 5
    np.save("faint.npy", faint.numpy())
    sides = [Axis(name, 32, min=8, max=200) for name in ("height", "width")]
    export(
        model,
        Input((Axis("batch", dynamic=False), 3, *sides)),
        precision="int8",
        samples="faint.npy",
        trials=1,
    )
    sizes = record("model.onnx")["approximation"]["compared_sizes"]
    assert [(sizes[name][0], sizes[name][-1]) for name in ("height", "width")] == [(8, 200)] * 2


@pytest.mark.parametrize("batch", ["batch", "n"])
def test_an_axis_without_an_end_is_followed_to_a_stated_length(batch):
    sequences = Input((Axis(batch), Axis("time", 8), 8))
    found = export(nn.Linear(8, 8), sequences, precision="fp16").approximation
    assert found.compared_sizes["time"][-1] >= 8192 and found.compared_sizes[batch][-1] >= 16


def test_what_is_too_costly_is_told(monkeypatch):
    monkeypatch.setattr(gate_inputs, "_BUDGET", 1e6)
    linear = nn.Linear(16, 16)
    model = Lambda(lambda x: (linear(x) @ x.transpose(1, 2)).softmax(-1) @ x, linear=linear)
    result = export(model, Input((1, Axis("time", 32, max=100_000), 16)), precision="fp16")
    reached = result.approximation.compared_sizes["time"][-1]
    assert 256 <= reached < 100_000
    assert any(f"time={reached}" in notice and "100000" in notice for notice in notices(result))


def test_an_end_that_the_verification_ran_is_still_held_to_the_budget(monkeypatch):
    monkeypatch.setattr(gate_inputs, "_BUDGET", 1e5)
    torch.manual_seed(0)
    result = export(
        nn.Linear(64, 64), Input((1, Axis("time", 8, max=50_000), 64)), precision="fp16"
    )
    assert result.approximation.compared_sizes["time"][-1] < 2000
    assert any("50000" in notice for notice in notices(result))
