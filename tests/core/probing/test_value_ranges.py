import pytest
import torch
from torch import nn

import onnxport
from helpers import Lambda, assert_matches, export, record, verify
from onnxport import Axis, Input

IMAGES = Input((Axis("batch"), 3, 16, 16))


class CalmOnImages(nn.Module):
    """Negative values pass through a chaotic map, which makes rounding errors as large as they."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        wild = self.conv(x)
        for _ in range(12):
            wild = (wild * 7).sin()
        return self.conv(x) + wild * (-x).relu()


def test_a_model_that_is_chaotic_on_noise_is_verified_where_it_is_stable():
    model = CalmOnImages()
    export(model, IMAGES)
    assert "in 0..1" in " ".join(record("model.onnx")["verification"]["caveats"])
    assert_matches("model.onnx", model, torch.rand(5, 3, 16, 16))


def test_a_wrong_file_is_still_refused_there():
    model = CalmOnImages()
    export(Lambda(lambda x: model(x) * 1.01, inner=model), IMAGES)
    with pytest.raises(onnxport.VerificationError, match="is off by"):
        verify("model.onnx", model, IMAGES)


def test_a_declared_range_is_not_replaced_and_the_exporter_is_not_blamed():
    with pytest.raises(onnxport.VerificationError) as caught:
        export(CalmOnImages(), Input(IMAGES.shape, range=(-1, 1)))
    assert "too noisy to verify" in caught.value.message
    assert "exporter" not in caught.value.message
