import torch
import torch.nn.functional as F

from helpers import Lambda, assert_matches, export, record
from onnxport import Axis, Input

SEQUENCES = Input((Axis("batch", 2), Axis("time", 32), 4))
PICTURES = Input((1, 2, Axis("height", 12), Axis("width", 16)))


def pads_or_crops(x):
    if x.shape[1] > 100:
        x = x[:, -100:] * 0.5
    elif len(x[0]) < 10:
        x = F.pad(x, (0, 0, 0, 10 - x.shape[1]), value=1.0)
    return x.tanh()


def turns_portraits(x):
    return (x.transpose(2, 3) if x.shape[2] > x.shape[3] else x).cumsum(3)


def matches_its_skip(x):
    y = F.interpolate(F.max_pool2d(x, 2, ceil_mode=True), scale_factor=2)
    if y.shape[2:] != x.shape[2:]:
        y = F.interpolate(y, x.shape[2:], mode="bilinear")
    return x + y


def test_thresholds_on_either_side_of_the_example():
    model = Lambda(pads_or_crops)
    export(model, SEQUENCES)
    checked = record("model.onnx")["verification"]["paths"]
    assert [path["taken_by"] > 0 for path in checked] == [True] * 3
    for length in (1, 9, 10, 100, 101, 777):
        assert_matches("model.onnx", model, torch.randn(3, length, 4))


def test_a_comparison_of_two_axes():
    model = Lambda(turns_portraits)
    export(model, PICTURES)
    for size in ((5, 90), (90, 5), (41, 41), (42, 41)):
        assert_matches("model.onnx", model, torch.randn(1, 2, *size))


def test_a_comparison_of_whole_shapes_is_one_branch():
    model = Lambda(matches_its_skip)
    assert len(export(model, PICTURES).verification.paths) == 2
    for size in ((8, 10), (9, 10), (8, 31), (57, 33)):
        assert_matches("model.onnx", model, torch.randn(1, 2, *size))
