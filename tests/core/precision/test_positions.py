"""fp16 leaves positions, indices and epsilons in float32."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, export
from onnxport import Axis, Input, VerificationError
from onnxport.precision import choices

SEQUENCE = Input((1, Axis("time", 32, max=8192), 16))


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("rates", 1 / 10000 ** (torch.arange(16) / 16))


class Rotary(Layered):
    def forward(self, x):
        return self.linear(x) * (torch.arange(x.shape[1]).float()[:, None] * self.rates).cos()


class RotaryByMatMul(Layered):
    """As transformers computes it, from positions that are an input."""

    def forward(self, x, positions):
        rates = self.rates[None, :, None].expand(x.shape[0], -1, 1)
        return self.linear(x) * (rates @ positions[:, None].float()).transpose(1, 2).sin()


class Timestamps(Layered):
    """The constant 0.7 is shared by a position and an activation."""

    def forward(self, x, seconds):
        return self.linear(x) * 0.7 + (seconds[..., None] * 0.7 * self.rates).sin()


class Peak(Layered):
    """An index in a column of floats."""

    def forward(self, x):
        last = (x[..., 0] * 0 + 1 > 0).float().sum(1, keepdim=True) - 1
        return torch.cat([self.linear(x[:, 0]), last], 1)


class Buckets(Layered):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3001, 16)

    def forward(self, x, seconds):
        return self.linear(x) + self.table((seconds / 3).long())


class DecayFromATable(Layered):
    """Its positions are floats from the start, and its output is near zero but for the end."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.arange(8192.0)[:, None])

    def forward(self, x):
        steps = self.steps[: x.shape[1]]
        return self.linear(x) * ((steps - steps[-1:]) / 3).exp()


class DecayByCounting(Layered):
    def forward(self, x):
        steps = torch.ones_like(x[..., :1]).cumsum(1)
        return self.linear(x) * ((steps - steps[:, -1:]) / 3).exp()


class Intervals(Layered):
    def forward(self, x, seconds):
        return self.linear(x) + (seconds - seconds.roll(1, 1)).clamp(0, 2)[..., None]


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 1)

    def forward(self, x):
        rows, columns = (torch.arange(n).float() / (n - 1) * 1.9 - 1 for n in x.shape[2:])
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        return F.grid_sample(self.conv(x), grid[None], align_corners=True)


def as_fp16_hardware(*tensors):
    """Each fp16 tensor is made an output, which stops the CPU from keeping it in float32."""
    model = onnx.shape_inference.infer_shapes(onnx.load("model.onnx"))
    halves = [v for v in model.graph.value_info if v.type.tensor_type.elem_type == 10]
    model.graph.output.extend(halves)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {v.name: t.numpy() for v, t in zip(session.get_inputs(), tensors, strict=True)}
    return session.run(None, feed)[0]


def beside(name, dtype):
    return {"x": SEQUENCE, name: Input(SEQUENCE.shape[:2], dtype, range=(0, 9000))}


LONG, COUNT = torch.randn(1, 8002, 16), torch.arange(8002)[None]
CASES = {
    Rotary: (SEQUENCE, [LONG]),
    RotaryByMatMul: (beside("positions", "int64"), [LONG, COUNT]),
    Timestamps: (beside("seconds", "float32"), [LONG, COUNT + 0.3]),
    Peak: (SEQUENCE, [LONG]),
    Buckets: (beside("seconds", "float32"), [LONG, COUNT + 0.3]),
    DecayFromATable: (SEQUENCE, [LONG]),
    DecayByCounting: (SEQUENCE, [LONG]),
    Intervals: (beside("seconds", "float32"), [LONG, COUNT + 0.3]),
    Warp: (Input((1, 3, 8, Axis("width", 32, min=2, max=4096))), [torch.randn(1, 3, 8, 4000)]),
}


@pytest.mark.parametrize("kind", CASES)
def test_the_far_end_is_as_exact_as_the_near_one(kind):
    torch.manual_seed(0)
    model, (inputs, tensors) = kind(), CASES[kind]
    found = export(model, inputs, precision="fp16", trials=1).approximation
    assert found.positions
    assert np.abs(model(*tensors).detach().numpy() - as_fp16_hardware(*tensors)).max() < 0.02


@pytest.mark.parametrize("kind", [Rotary, Peak, Warp, DecayFromATable])
def test_the_gate_would_refuse_positions_in_fp16(kind, monkeypatch):
    monkeypatch.setattr(choices, "position_nodes", lambda *_: frozenset())
    with pytest.raises(VerificationError) as caught:
        export(kind(), CASES[kind][0], precision="fp16", trials=1)
    (trial,) = caught.value.result.approximation.trials
    assert re.search(r"(time|width)=\d{3,}, output", trial.problem)


@pytest.mark.parametrize(
    "guarded", [F.normalize, lambda y: (y.square() + 1e-10).log().clamp(min=-30)]
)
def test_an_epsilon_reaches_the_operator_that_it_protects(guarded):
    torch.manual_seed(0)
    linear = nn.Linear(64, 64, bias=False)
    model = Lambda(lambda x: guarded(linear(x)), linear=linear)
    export(model, Input((Axis("batch"), 64)), precision="fp16", trials=1)
    zeros = torch.zeros(1, 64)
    assert np.abs(model(zeros).detach().numpy() - as_fp16_hardware(zeros)).max() < 0.02


def test_a_scale_from_a_size_does_not_keep_the_layers_in_float32():
    class Scaled(Layered):
        def forward(self, x):
            return self.linear((x / torch.ones_like(x[..., :1]).long().sum(1, True).float()).relu())

    short = Input((1, Axis("time", 4, max=8), 16))
    found = export(Scaled(), short, precision="fp16", trials=1).approximation
    assert any("Div" in name for name in found.positions)
    assert not any("Relu" in name or "MatMul" in name for name in found.positions)
