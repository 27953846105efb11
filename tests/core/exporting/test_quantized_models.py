"""Models that were prepared for quantization, and those that are quantized already."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import onnxport
from helpers import Lambda, assert_matches, export, operators, verify
from onnxport import Axis, Input

pytestmark = pytest.mark.filterwarnings("ignore:.*(is|are|be) deprecated")

ROWS = Input((Axis("batch", max=8), 6))


def calibrated():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 5), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    model(torch.randn(50, 6))
    return model


@pytest.mark.parametrize(
    ("exporter", "opset", "pairs"),
    [("torchscript", 11, 2), ("torchscript", 13, 3), ("dynamo", 18, 3)],
)
def test_frozen_fake_quantization_becomes_nodes(exporter, opset, pairs):
    model = calibrated().apply(quantization.disable_observer)
    result = export(model, ROWS, exporter=exporter, opset=opset, optimize=False)
    assert "failed" not in " ".join(result.repairs)
    assert operators("model.onnx").count("QuantizeLinear") == pairs
    assert_matches("model.onnx", model, torch.randn(8, 6) * 3)


def test_a_file_that_rounds_to_another_grid_is_wrong():
    def on_grid(scale, highest):
        return Lambda(lambda x: torch.fake_quantize_per_tensor_affine(x, scale, 8, 0, highest))

    export(on_grid(0.125, 15), ROWS, optimize=False)
    assert_matches("model.onnx", on_grid(0.125, 15), torch.arange(-24, 24).view(8, 6) / 16)
    with pytest.raises(onnxport.VerificationError, match="The file is wrong"):
        verify("model.onnx", on_grid(0.125, 14), ROWS)


def test_observers_that_are_on_are_named_with_their_cure():
    with pytest.raises(onnxport.InputError, match="observers are still on") as caught:
        export(calibrated(), ROWS)
    assert "disable_observer" in caught.value.fix


def test_a_quantized_model_is_told_so():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 5)))
    with pytest.raises(onnxport.ExportError, match=r"already quantized, from 0") as caught:
        export(model, ROWS)
    assert "before convert()" in caught.value.fix
