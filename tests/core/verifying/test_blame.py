"""The line, the module and the operator that an error names."""

import pytest
import torch
import torchvision
from torch import nn

from helpers import Lambda, export, needs_dynamo
from onnxport import Input, OnnxportError

IMAGE = Input((1, 3, 8, 8))
TRACED = {"exporter": "torchscript", "optimize": False}


def message(model, inputs=IMAGE, **options):
    with pytest.raises(OnnxportError) as caught:
        export(model, inputs, **options)
    return caught.value.message


def otherwise_when_exported():
    return 3 if torch.onnx.is_in_onnx_export() else 2


class LongForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.offset = nn.Conv2d(3, 3, 1), nn.Parameter(torch.rand(8))

    def forward(self, x):
        y = self.conv(x).tanh()
        offset = self.offset.exp()
        y = y + offset * otherwise_when_exported()
        return y.sigmoid()


class WrongIndices(nn.Module):
    def forward(self, x):
        order = x.argsort(otherwise_when_exported())
        return x.gather(3, order)


class Assigns(nn.Module):
    def forward(self, x):
        y = x.tanh()
        y[:, 0] = otherwise_when_exported()
        return y * x


@pytest.mark.parametrize(
    ("block", "line"),
    [
        (LongForward, "y = y + offset *"),
        (WrongIndices, "order = x.argsort"),
        (Assigns, "y[:, 0] ="),
    ],
)
def test_the_line_that_diverges_is_named_and_not_def_forward(block, line):
    text = message(nn.Sequential(nn.Conv2d(3, 3, 1), block(), nn.Tanh()), **TRACED)
    assert f"diverge is 1 ({block.__name__})" in text
    assert text.splitlines()[-1].strip().startswith(line)


class WithStockLayers(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 1), layer)

    def forward(self, x):
        return self.body(x) * 2


def test_a_stock_layer_is_named_with_the_user_s_line_that_calls_it():
    layer = nn.FractionalMaxPool2d(2, 3, _random_samples=torch.rand(1, 3, 2))
    text = message(WithStockLayers(layer), **TRACED)
    assert "in body.1 (FractionalMaxPool2d)\n    return self.body(x) * 2" in text
    alone = message(nn.Sequential(nn.ReLU(), layer), **TRACED)
    assert alone.endswith("\n  in 1 (FractionalMaxPool2d)")


def test_a_line_in_torchvision_is_reached_from_the_user_s():
    def function(x):
        return torchvision.transforms.functional.equalize(x)

    with pytest.raises(OnnxportError) as caught:
        export(Lambda(function), Input((3, 8, 8), "uint8"), **TRACED)
    first, source = caught.value.message.splitlines()[1:3]
    assert "test_blame.py" in first and "equalize" in source
    assert "which leads to" in caught.value.message
    assert "--accept" not in caught.value.fix


def needs_a_newer_opset_first(x):
    y = x.tril()
    return torch.linalg.eigvalsh(y @ y.mT)


def needs_the_other_exporter_first(x):
    y = needs_dynamo(x)
    return torch.linalg.eigvalsh(y @ y.mT)


@pytest.mark.parametrize(
    ("function", "options"),
    [(needs_a_newer_opset_first, {"opset": 11}), (needs_the_other_exporter_first, {})],
)
def test_the_operator_that_no_attempt_has_is_named(function, options):
    text = message(Lambda(function), Input((4, 4)), **options)
    assert "eig" in text.splitlines()[0]
    assert "y @ y.mT" in text
    assert "tril" not in text and "prims" not in text
