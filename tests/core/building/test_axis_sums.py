"""An axis that is the sum of two others, as the mask over a cache and the new tokens is."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxport
from helpers import run_file
from onnxport import Axis, Input, InputError, OnnxportError

PAST, NEW = Axis("past", 5, min=0, max=40), Axis("new", 3, max=40)
INPUTS = {"weights": Input((2, PAST + NEW)), "old": Input((2, PAST)), "new": Input((2, NEW))}


class Weighted(nn.Module):
    def __init__(self, doubles_above=None):
        super().__init__()
        self.doubles_above = doubles_above

    def forward(self, weights, old, new):
        is_long = self.doubles_above and weights.shape[1] > self.doubles_above
        return torch.cat([old, new], 1) * weights * (2 if is_long else 1)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "past + new"),
        ({"dynamic": ["past=cached,0..9"]}, "cached + new"),
        ({"static": True, "dynamic": ["past"]}, "past + 3"),
    ],
)
def test_the_sum_follows_its_terms(options, name):
    result = onnxport.export(Weighted(), INPUTS, "model.onnx", **options)
    assert result.verified and result.inputs[0].shape == [2, name]
    assert name not in [axis.name for axis in result.axes]
    assert not any(axis.rejected_by_model for axis in result.axes)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_branch_on_the_sum_is_not_lost(exporter):
    model, feed = Weighted(doubles_above=70), [torch.rand(2, size) for size in (76, 38, 38)]
    try:
        onnxport.export(model, INPUTS, "model.onnx", exporter=exporter)
    except OnnxportError as error:
        assert not isinstance(error, InputError)
    else:
        np.testing.assert_allclose(run_file("model.onnx", *feed)[0], model(*feed))


def test_what_cannot_be_a_sum_is_refused():
    with pytest.raises(InputError, match="past is only in the sum"):
        onnxport.export(Weighted(), INPUTS | {"old": Input((2, 5))}, "model.onnx")
    with pytest.raises(InputError, match="Name one of its terms"):
        onnxport.export(Weighted(), INPUTS, "model.onnx", dynamic=["weights:1,1..9"])
    sizes = {"weights": 9, "old": 5, "new": 3}
    np.savez("odd.npz", **{name: np.ones((2, size), np.float32) for name, size in sizes.items()})
    with pytest.raises(InputError, match=r"weights takes \[2, past \+ new\]"):
        onnxport.export(Weighted(), INPUTS, "model.onnx", samples="odd.npz")
