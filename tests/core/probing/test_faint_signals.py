"""Models whose outputs noise does not move."""

import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.jit import is_tracing

from helpers import Lambda, assert_matches, export, record, verify
from onnxport import Axis, Input, VerificationError

ROWS = Input([Axis("batch", 2), 8])


def fading():
    model = nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(8, 8), nn.LeakyReLU())))
    for layer in model[::2]:
        layer.weight.data *= 0.02
    return model


def test_a_fading_signal_is_verified_on_larger_inputs():
    model = fading()
    export(model, ROWS)
    assert "probed with values up to" in str(record("model.onnx")["verification"])
    assert_matches("model.onnx", model, torch.randn(5, 8) * 1e12)
    verify("model.onnx", model, ROWS)

    graph = onnx.load("model.onnx")
    first = next(tensor for tensor in graph.graph.initializer if len(tensor.dims) == 2)
    first.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(first) * 1.1, first.name))
    onnx.save(graph, "wrong.onnx")
    with pytest.raises(VerificationError, match="is off by"):
        verify("wrong.onnx", model, ROWS)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (fading(), Input([2, 8], range=(0, 1))),
        (Lambda(lambda x: (x - 500).sigmoid()), ROWS),
        (Lambda(lambda x: torch.ones(x.size(0), 3)), ROWS),
    ],
    ids=["a declared range", "saturated", "a constant"],
)
def test_other_models_that_do_not_move_are_refused(model, inputs):
    with pytest.raises(VerificationError, match="ignores its input"):
        export(model, inputs)


def test_outputs_may_depend_on_sizes_alone():
    model = Lambda(lambda x: torch.arange(x.size(1)).float().sin())
    export(model, Input([Axis("batch", 2), Axis("time", 8)]))
    assert_matches("model.onnx", model, torch.randn(1, 300))


def multilabel_loss(scores, labels):
    others = (scores - (1 - labels) * 1e12 - labels * (1 - labels) * 1e12).logsumexp(-1)
    return others.clamp(min=0).sum() / scores.size(0)


def test_a_marker_that_noise_never_holds_goes_into_every_probe():
    model = Lambda(lambda x: (x != 13.62).float().sum() / x.numel())
    assert "exactly 0, 1" in str(export(model, ROWS).verification.caveats)
    assert_matches("model.onnx", model, torch.tensor([[13.62, 1] * 4] * 7))
    frozen = Lambda(lambda x: (x == 13.62).float().sum() / (2 if is_tracing() else x.size(0)))
    with pytest.raises(VerificationError, match="is wrong at batch="):
        export(frozen, ROWS, exporter="torchscript")


def test_a_loss_that_needs_whole_labels():
    model = Lambda(multilabel_loss)
    export(model, [ROWS, Input(ROWS.shape, range=(0, 1))])
    assert_matches("model.onnx", model, torch.randn(9, 8), torch.rand(9, 8).round())


def test_a_table_of_relative_positions_follows_its_first_axis():
    model = Lambda(lambda x: torch.arange(1 - x.size(0), x.size(0)).float().sin())
    assert "sizes of the inputs alone" in str(export(model, ROWS).notices)
    assert_matches("model.onnx", model, torch.randn(9, 8))
