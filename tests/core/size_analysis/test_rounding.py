"""Models whose sizes round otherwise in ONNX, each judged at every size of its range."""

import math

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d, pad

import onnxport
from helpers import Lambda, assert_matches, export, operators, record, verify
from onnxport import Axis, Input

HEIGHTS = range(16, 201)
IMAGE = Input((1, 2, Axis("height", 96, min=HEIGHTS[0], max=HEIGHTS[-1]), 12))


def wrong_heights(model, path="model.onnx"):
    session = onnxruntime.InferenceSession(path)
    wrong = []
    for height in HEIGHTS:
        image = torch.randn(1, 2, height, 12)
        with torch.no_grad():
            expected = model(image)
        actual = torch.tensor(session.run(None, {session.get_inputs()[0].name: image.numpy()})[0])
        if actual.shape != expected.shape or not torch.allclose(actual, expected, atol=1e-3):
            wrong.append(height)
    return wrong


def to_fixed_size(x):
    return interpolate(x, size=(224, 12))


def scaled_down(x):
    return interpolate(x, scale_factor=0.7, mode="bilinear")


def cropped(x):
    return x[:, :, : int(x.shape[2] * 0.7)]


def to_a_long_side_of_50(x):
    scale = 50 / x.shape[2]
    return interpolate(x, size=(int(x.shape[2] * scale), 8), mode="bilinear")


class TopDownPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(2, 4, 3, 1, 1), nn.Conv2d(4, 4, 3, 4, 1)

    def forward(self, x):
        fine = self.fine(x).relu()
        return fine + interpolate(self.coarse(fine), size=fine.shape[-2:])


ROUNDING = {
    "nearest to a size": to_fixed_size,
    "bilinear by a factor": scaled_down,
    "a share of a size": cropped,
    "a ratio of sizes": to_a_long_side_of_50,
    "nearest by a third": lambda x: interpolate(x, scale_factor=1 / 3),
    "bicubic": lambda x: interpolate(x, scale_factor=1.1, mode="bicubic"),
    "corners": lambda x: interpolate(x, scale_factor=0.7, mode="bilinear", align_corners=True),
    "nearest-exact": lambda x: interpolate(x, size=(224, 12), mode="nearest-exact"),
    "recomputed factor": lambda x: interpolate(x, scale_factor=0.7, recompute_scale_factor=True),
    "area": lambda x: interpolate(x, size=(7, 5), mode="area"),
    "one dimension": lambda x: interpolate(x[..., 0], scale_factor=22050 / 16000, mode="linear"),
    "three dimensions": lambda x: interpolate(x[..., None], size=(56, 8, 2)),
    "padding to a multiple": lambda x: pad(
        x, (0, 0, 0, math.ceil(x.shape[2] / 14) * 14 - x.shape[2])
    ),
    "evenly picked rows": lambda x: x[:, :, torch.linspace(0, x.shape[2] - 1, 16).long()],
    "rows at a float step": lambda x: x[:, :, (torch.arange(24) * (x.shape[2] / 24)).long()],
    "the top share": lambda x: x.topk(int(x.shape[2] * 0.35), 2)[0],
    "max pooling that rounds up": lambda x: max_pool2d(x, 2, 3, 1, ceil_mode=True),
    "average pooling that rounds up": lambda x: avg_pool2d(x, 3, 2, 1, ceil_mode=True),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_the_file_is_right_at_every_size(name):
    model = Lambda(ROUNDING[name])
    export(model, IMAGE)
    assert wrong_heights(model) == []


def test_the_top_down_path_of_a_feature_pyramid():
    model = TopDownPath()
    export(model, IMAGE)
    assert wrong_heights(model) == []
    assert record("model.onnx")["axes"][0]["analysed"] == [[16, 200]]


@pytest.mark.parametrize("function", [to_fixed_size, scaled_down])
@pytest.mark.parametrize("options", [{"exporter": "dynamo"}, {"opset": 11}], ids=str)
def test_other_exporters_and_opsets(function, options):
    export(Lambda(function), IMAGE, **options)
    assert wrong_heights(Lambda(function)) == []


def test_a_resize_that_is_already_right_stays_plain():
    result = export(Lambda(lambda x: interpolate(x, scale_factor=2)), IMAGE)
    assert operators("model.onnx") == ["Resize"]
    assert not result.repairs


def causal(x):
    positions = torch.arange(x.shape[2]).float()
    return (positions[:, None] >= positions).float() @ x


@pytest.mark.parametrize("model", [nn.Conv2d(2, 2, 3), Lambda(causal)], ids=["conv", "causal mask"])
def test_a_graph_without_rounding_is_not_analysed(model):
    export(model, IMAGE)
    assert record("model.onnx")["axes"][0]["analysed"] == []


@pytest.mark.parametrize("function", [to_fixed_size, scaled_down])
def test_verify_refuses_the_file_of_a_plain_export_and_passes_its_own(function):
    model = Lambda(function)
    height = {0: None, 1: None, 2: torch.export.Dim("height", min=16, max=200)}
    example = (torch.randn(1, 2, 96, 12),)
    torch.onnx.export(model, example, "plain.onnx", dynamic_shapes=((height,),), dynamo=True)
    assert wrong_heights(model, "plain.onnx")
    with pytest.raises(onnxport.VerificationError, match="height="):
        verify("plain.onnx", model, IMAGE)
    export(model, IMAGE)
    assert verify("model.onnx", model, IMAGE).verified


def test_an_opset_with_the_old_resize_gets_a_caveat():
    result = export(Lambda(lambda x: interpolate(x, scale_factor=2)), IMAGE, opset=10)
    assert "Resize was checked only" in " ".join(result.verification.caveats)


def test_verify_takes_a_file_that_lacks_an_unused_input():
    export(Lambda(scaled_down), {"image": IMAGE})
    model = Lambda(lambda unused, image: scaled_down(image))
    assert verify("model.onnx", model, {"unused": Input((1, 3)), "image": IMAGE}).verified


def test_a_ratio_of_two_axes_that_lands_on_a_half():
    def resized(x):
        scale = 100 / min(x.shape[2:])
        return interpolate(x, [int(side * scale + 0.5) for side in x.shape[2:]], mode="bilinear")

    sides = [Axis(name, 128, min=64, max=200) for name in ("height", "width")]
    export(Lambda(resized), Input((1, 1, *sides)))
    for height, width in ((81, 72), (99, 88), (72, 81)):
        assert_matches("model.onnx", Lambda(resized), torch.randn(1, 1, height, width))


def test_a_ratio_that_is_rounded_together_with_values():
    model = Lambda(lambda x: x + ((x > -99).cumsum(2) * (30 / x.shape[2])).long())
    export(model, IMAGE)
    assert wrong_heights(model) == []


def test_positions_that_are_rounded_into_buckets_are_run_at_a_long_size():
    def bucketed(x):
        positions = torch.arange(x.shape[1]).float() + 1
        return x + (positions.log() * 3).long()

    tokens = Input((1, Axis("tokens", 8)))
    assert max(export(Lambda(bucketed), tokens).axes[0].verified) >= 257
