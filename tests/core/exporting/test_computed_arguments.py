"""Calls whose windows, shifts or counts come from free axes, and calls that TorchScript lacks.

The files are not verified, so that nothing but the comparison with torch judges them.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

from helpers import Lambda, assert_matches, export, run_file
from onnxport import Axis, Input

TARGETS = [("torchscript", 11), ("torchscript", 17), ("dynamo", 18)]
each_target = pytest.mark.parametrize(("exporter", "opset"), TARGETS)
BATCH = Axis("batch", 2)
MAPS = Input([BATCH, 4, Axis("h", 12, min=4), Axis("w", 16, min=4)])


def check(calls, exporter, opset, special=None):
    """Export all calls in one file. `special` takes the place of the largest values."""

    def results(x):
        return [(name, leaf) for name, call in calls.items() for leaf in tree_leaves(call(x))]

    model = Lambda(lambda x: [leaf for _, leaf in results(x)])
    result = export(model, MAPS, exporter=exporter, opset=opset, verify=False, optimize=False)
    assert "failed" not in " ".join(result.repairs)
    for shape in ((1, 4, 4, 5), (3, 4, 37, 24), (2, 4, 96, 161)):
        x = torch.randn(shape)
        x = x if special is None else x.masked_fill(x > 1, special)
        for got, (name, wanted) in zip(run_file("model.onnx", x), results(x), strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), 1e-4, 1e-4, err_msg=name, strict=True)


def third(size):
    return -(-size // 3)


FROM_SIZES = {
    "halves": lambda x: F.avg_pool2d(x, (x.size(2) // 2, x.size(3) // 2)),
    "overlapping": lambda x: F.max_pool2d(x, (x.size(2) // 2, 3), (x.size(2) // 4, 1)),
    "pyramid": lambda x: F.max_pool2d(x, (third(x.size(2)), third(x.size(3))), ceil_mode=True),
    "power": lambda x: F.lp_pool2d(x.abs(), 2, (x.size(2), x.size(3))),
    "with indices": lambda x: F.max_pool2d(
        x.round(), (x.size(2), x.size(3) // 2), padding=(2, 1), return_indices=True
    ),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "top k": lambda x: x.topk(x.size(3) // 2),
    "roll": lambda x: (x.roll((x.size(2) // 2, -1), (2, 3)), x.roll(-7 * x.size(0))),
    "unfold": lambda x: (x.unfold(2, x.size(2) // 2, 3), x.unfold(-1, 3, 2)),
    "patches": lambda x: F.unfold(x, (x.size(2) // 2, 2), (1, 2), (1, 0), (x.size(2) // 4, 3)),
    "factor": lambda x: F.interpolate(x[:, :, :2], scale_factor=(x.size(2) // 2, 2)),
    "logspace": lambda x: torch.logspace(-1, 2, x.size(3)),
}


@each_target
def test_arguments_that_come_from_free_axes(exporter, opset):
    check(FROM_SIZES, exporter, opset)


def with_out(x):
    plain, grown, values, indices = torch.zeros_like(x), x.new(), x.new(), torch.LongTensor()
    torch.exp(x[:, 0], out=plain[:, 1])
    torch.sigmoid(plain, out=plain)
    torch.cat([x, plain], 1, out=grown)
    torch.max(grown, 1, out=(values, indices))
    return plain, grown, values, indices, torch.floor_divide(x, 0.1, out=torch.empty_like(x))


def with_data_assigned(x):
    y = x * 2
    column, detached = y[:, 1], y.detach()
    detached.data = detached.data.clamp(-1, 1)
    y.data = y.data.relu()[:, :2]
    return y + 1, column + 1, detached + 1


def with_diagonal_written(x):
    y = x.clone()
    y.diagonal(1, 2, 3).zero_()
    return y


WRITES = {
    "out": with_out,
    "data": with_data_assigned,
    "fill_diagonal": lambda x: [x[0, 0].clone().fill_diagonal_(5, wrap) for wrap in (False, True)],
    "threshold": lambda x: (F.threshold(x, 0.1, 20), nn.Threshold(0, -1, True)(x.round())),
    "across maps": lambda x: [nn.CrossMapLRN2d(n, 1.0)(x.repeat(1, 2, 1, 1)) for n in (1, 4, 5)],
}


@each_target
def test_writes_and_layers_that_write(exporter, opset):
    check(WRITES, exporter, opset)


def unpooled(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    rows = F.max_pool1d(x[:, 0], 2, return_indices=True)
    return F.max_unpool1d(*rows, 2), F.max_unpool2d(values, indices, 2, output_size=x.shape)


NOT_IN_TORCHSCRIPT = {
    "diagonal": lambda x: (x.gt(0).diagonal(-2, 3, 2), x.long().diagonal(3, 2, 0), x[0, 0].trace()),
    "written diagonal": with_diagonal_written,
    "diag_embed": lambda x: (x[:, 0, 0].diag_embed(-1, 2, 0), x[:, :, 0, 0].diagflat(1)),
    "triangle": lambda x: (torch.triu_indices(*x.shape[2:], 1), torch.tril_indices(x.size(0), 3)),
    "resize": lambda x: (x.clone().resize_(x.size(0), 7), x.new().resize_as_(x).fill_(2)),
    "new": lambda x: [x.new(*n).zero_() for n in ([x.size()], [x.size(0), 2], [x.size(3)])],
    "unpool": unpooled,
    "rms_norm": lambda x: (F.rms_norm(x, x.shape[2:]), F.rms_norm(x * 1e-4, x.shape[3:])),
    "layout": lambda x: (F.channel_shuffle(x, 2), x.rot90(-1, (2, 3)), x.fliplr().flipud().mT),
    "angles": lambda x: (x.deg2rad(), x.rad2deg(), x.sinh(), x.cosh(), x.asinh(), x.trunc()),
    "diff": lambda x: (x.diff(2), x.diff(dim=0, prepend=x[:1] * 2), x.ravel().diff()),
    "nonzero": lambda x: (x.relu().count_nonzero(2), x.gt(1).argwhere()),
    "addcdiv": lambda x: x.addcdiv(x, x.exp(), value=2),
    "losses": lambda x: [
        F.l1_loss(x, x * 3),
        *(F.smooth_l1_loss(x, x * 3, reduction="none", beta=beta) for beta in (0, 0.5)),
        F.binary_cross_entropy(x.clamp(0, 1), x.cos().abs(), x.abs(), reduction="none"),
    ],
    "computed kernel": lambda x: (
        F.conv2d(x, x[:1, :, ::9, ::9], padding=1),
        F.conv_transpose2d(x, x[0, :, None, ::9, ::9], x[0, :, 0, 0], 2, 1, 1, 4),
    ),
}


@pytest.mark.parametrize("opset", [11, 17])
def test_calls_that_torchscript_lacks(opset):
    check(NOT_IN_TORCHSCRIPT, "torchscript", opset)


@pytest.mark.parametrize("special", [math.nan, -math.inf])
def test_values_that_are_not_finite(special):
    calls = {
        "nanmean": lambda x: (x.nanmean(1), x.nanmean(), x.nansum((2, 3), True)),
        "diagonal": lambda x: x.diagonal(0, 2, 3),
        "threshold": lambda x: F.threshold(x, 0.5, 3),
    }
    check(calls, "torchscript", 17, special)


class TopFifth(nn.Module):
    def forward(self, x):
        return x.topk(max(1, round(0.2 * x.size(1))))[0]


def test_a_top_k_of_a_rounded_share():
    export(TopFifth(), Input([BATCH, Axis("n", 16, max=300)]))
    for length in (1, 7, 8, 13, 298):
        assert_matches("model.onnx", TopFifth(), torch.randn(3, length))


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_nms_of_boxes_with_swapped_corners(exporter):
    model = Lambda(lambda x: torchvision.ops.nms(x[:, :4], x[:, 4], 0.45))
    export(model, Input([Axis("boxes", 50), 5], range=(0, 1)), exporter=exporter)
    for count in (1, 50, 2000):
        assert_matches("model.onnx", model, torch.rand(count, 5), tolerance=0)


def test_a_product_of_integers_keeps_its_digits():
    model = Lambda(lambda ids: ids.prod(1) % 1009)
    export(model, Input([BATCH, 4], "int64", range=(0, 50000)), exporter="torchscript")
    assert_matches("model.onnx", model, torch.randint(2**20, (100, 4)), tolerance=0)


class Bags(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.bag = nn.EmbeddingBag(1000, 16, **settings)

    def forward(self, ids, offsets):
        return self.bag(ids, offsets, ids.float() if self.bag.mode == "sum" else None)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"mode": "max", "max_norm": 1.0}, {}),
        ({"mode": "sum"}, {"opset": 11}),
        ({"mode": "mean", "include_last_offset": True, "padding_idx": -998}, {}),
        ({"mode": "max", "padding_idx": 2}, {"exporter": "dynamo"}),
    ],
)
def test_bags_with_offsets(settings, options):
    model = Bags(**settings)
    inputs = Input([Axis("ids", 12)], "int64"), Input([Axis("bags", 3, min=2)], "int64")
    export(model, inputs, **options)
    for count, offsets in ((1, [0, 1]), (5, [0, 0, 5]), (3000, [0, 0, 7, 7, 9, 100, 3000])):
        assert_matches("model.onnx", model, torch.randint(5, (count,)), torch.tensor(offsets))


def test_bags_with_the_offsets_of_an_example():
    model = Bags(mode="max")
    export(model, (torch.randint(100, (12,)), torch.tensor([0, 3, 7])), static=True)
    assert_matches("model.onnx", model, torch.randint(1000, (12,)), torch.tensor([0, 12, 12]))
