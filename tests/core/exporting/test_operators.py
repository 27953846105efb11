import os
import signal
import sys

import pytest
import torch
import torchvision
from torch import nn

import onnxport
from helpers import export, operators


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def eigenvalues(x):
    return torch.linalg.eigvalsh(x @ x.mT)


def softplus(x):
    return nn.functional.softplus(x)


def test_an_unsupported_operator_is_named_with_its_module_and_line():
    with pytest.raises(onnxport.ExportError) as caught:
        export(nn.Sequential(nn.ReLU(), Block(eigenvalues)))
    for part in ("eig", "test_operators.py:", "1 (Block)", "x @ x.mT"):
        assert part in caught.value.message
    assert len(str(caught.value)) < 600


def test_a_forbidden_operator_fails_the_same_way():
    with pytest.raises(
        onnxport.ExportError, match=r"Softplus(?s:.*)test_operators(?s:.*)softplus\(x\)"
    ):
        export(nn.Sequential(nn.ReLU(), Block(softplus)), forbid_op="Softplus")


class Detector(nn.Module):
    """Thousands of boxes, with scores so close that rounding reorders them."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3)

    def forward(self, x):
        rows = self.conv(x)[0].flatten(1).T
        corners = rows[:, :2] * 500
        boxes = torch.cat([corners, corners + 5 + rows[:, 2:4].abs() * 20], 1)
        scores = (rows[:, 4] * 0.002).sigmoid()
        found = scores > 0.5
        keep = torchvision.ops.nms(boxes[found], scores[found], 0.5)
        return {"boxes": boxes[found][keep], "scores": scores[found][keep]}


def test_detections_with_near_ties_are_verified():
    result = export(Detector(), onnxport.Input((1, 3, 48, 48)))
    assert result.verification.ties
    assert [info.shape for info in result.outputs] == [["boxes_0", 4], ["scores_0"]]


class NegativePart(torch.autograd.Function):
    """Exported as an operator that only onnxruntime-extensions has."""

    @staticmethod
    def forward(context, x):
        return x.clamp(max=0), x.clamp(min=0)

    @staticmethod
    def symbolic(graph, x):
        parts = graph.op("ai.onnx.contrib::NegPos", x, outputs=2)
        return tuple(part.setType(x.type()) for part in parts)


def test_a_custom_operator_is_verified_only_with_its_library():
    model = Block(NegativePart.apply)
    with pytest.raises(
        onnxport.VerificationError, match=r"(?s)NegPos.*--keep-failed.*--custom-ops"
    ):
        export(model, exporter="torchscript")
    import onnxruntime_extensions

    library = onnxruntime_extensions.get_library_path()
    assert export(model, custom_ops=library).verified
    assert "NegPos" in operators("model.onnx")


class CrashesTheExporter(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def symbolic(graph, x):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the exporter is not isolated")
def test_a_crash_of_one_exporter_leaves_the_other():
    assert export(Block(CrashesTheExporter.apply)).exporter == "dynamo"


def test_dynamo_exports_a_3d_convolution_without_a_bias():
    volume = onnxport.Input((onnxport.Axis("batch"), 4, 5, 5, 5))
    assert export(nn.Conv3d(4, 4, 3, groups=4, bias=False), volume, exporter="dynamo").verified
