from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import assert_matches, export, operators

TABLE_BYTES = 2000 * 64 * 4


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2000, 64)
        self.head = nn.Linear(64, 2000, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


class Reshaped(Tied):
    def forward(self, ids):
        return torch.conv1d(self.table(ids).transpose(1, 2), self.table.weight[..., None])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Tied, {"exporter": "torchscript"}),
        (Tied, {"exporter": "dynamo", "opset": 18}),
        (Tied, {"optimize": False}),
        (Reshaped, {}),
    ],
)
def test_a_tied_weight_is_stored_once(kind, options):
    model = kind()
    result = export(model, torch.randint(2000, (2, 3)), **options)
    assert not result.notices
    assert TABLE_BYTES < Path("model.onnx").stat().st_size < 1.05 * TABLE_BYTES
    assert_matches("model.onnx", model, torch.randint(2000, (5, 3)))


def test_weights_that_only_look_alike_stay_apart():
    model = Tied()
    model.head.weight = nn.Parameter(model.table.weight.detach().clone())
    model.head.weight.data[1000, 7] += 1e-6
    export(model, torch.randint(2000, (2, 3)))
    assert Path("model.onnx").stat().st_size > 2 * TABLE_BYTES


def test_int8_still_quantizes_the_output_layer():
    export(Tied(), torch.randint(2000, (2, 3)), precision="int8")
    assert "MatMulInteger" in operators("model.onnx")
    assert Path("model.onnx").stat().st_size < 0.6 * TABLE_BYTES
