"""Operators that ONNX lacks are spelled out exactly, for both exporters and at any size.

The files are not verified, so that nothing but the comparison with torch judges them.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import Lambda, assert_matches, export, operators, run_file
from onnxport import Axis, Input
from onnxport.exporting.rewrites.table import TABLE, Entry

TARGETS = [("torchscript", 11), ("dynamo", 18)]
ON_DYNAMO = {
    *("median", "sort", "isin", "pdist", "take_along_dim", "soft labels", "hypot", "erfinv"),
    *("mean", "amax", "determinant", "cross", "solve", "whole", "adaptive", "batch norm"),
}
"""dynamo takes ten times as long, so it gets the calls that it treats differently."""
each_target = pytest.mark.parametrize(("exporter", "opset"), TARGETS)
BATCH, TIME = Axis("batch", 2), Axis("time", 9)
EXTREMES = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo().max, 0.0, -1.0, 1.0, 1e-30])


def check(calls, inputs, exporter, opset, feeds, tolerance=0.0):
    """All calls go into one file. The tolerance is relative to each element, or to 1."""
    if exporter == "dynamo":
        calls = {name: call for name, call in calls.items() if name in ON_DYNAMO}

    def results(*tensors):
        leaves = torch.utils._pytree.tree_leaves
        return [(name, leaf) for name, call in calls.items() for leaf in leaves(call(*tensors))]

    model = Lambda(lambda *tensors: [leaf for _, leaf in results(*tensors)])
    result = export(model, inputs, exporter=exporter, opset=opset, verify=False, optimize=False)
    assert "failed" not in " ".join(result.repairs)
    for feed in feeds:
        feed = feed if isinstance(feed, tuple) else (feed,)
        for got, (name, wanted) in zip(run_file("model.onnx", *feed), results(*feed), strict=True):
            np.testing.assert_allclose(
                got, wanted.numpy(), tolerance, tolerance, err_msg=name, strict=True
            )


def rows():
    """One element, ties, a realistic length, and numbers at the ends of float32."""
    extremes = EXTREMES[torch.randint(len(EXTREMES), (40, 7))]
    return torch.randn(1, 1), torch.randn(3, 14).round(), torch.randn(2, 3000), extremes


ORDERS = {
    "median": lambda x: (x.median(), torch.median(x, axis=-1, keepdims=True), x.median(0)),
    "nanmedian": lambda x: (x.nanmedian(), x.nanmedian(1).values),
    "median of a selection": lambda x: x[x > 2].median(),
    "kthvalue": lambda x: torch.kthvalue(x, k=(x.shape[1] + 1) // 2, dim=1).values,
    "mode": lambda x: x.gt(0.3).long().mode().values,
    "sort": lambda x: (x.sort(stable=True), torch.sort(x, dim=0, descending=True, stable=True)),
    "argsort": lambda x: x.gt(0).argsort(stable=True),
    "searchsorted": lambda x: [
        torch.searchsorted(x.gt(0).cumsum(1).float(), x, side=side) for side in ("left", "right")
    ],
    "bucketize": lambda x: torch.bucketize(x, torch.linspace(-2, 2, 801), right=True),
    "isin": lambda x: (torch.isin(x, x[0]), torch.isin(x, torch.tensor([0, 1]), invert=True)),
    "cummax": lambda x: (x.cummax(1), torch.cummin(x, dim=0), x.gt(0).long().cummax(-1)),
    "fmin": lambda x: (torch.fmin(x, x.flip(1)), x.fmax(other=x[:1])),
}


@each_target
def test_orders_and_extremes(exporter, opset):
    check(ORDERS, Input([BATCH, TIME]), exporter, opset, rows())


SMOOTH = {
    "cumprod": lambda x: (x.cumprod(1), x.clone().cumprod_(dim=0), x.gt(-2).cumprod(-1)),
    "logcumsumexp": lambda x: (x * 100).logcumsumexp(0),
    "hypot": lambda x: torch.hypot(x * 1e30, x.flip(1) * 1e30),
    "copysign": lambda x: x.flip(1).copysign(x),
    "erfinv": lambda x: (x.erfinv(), torch.special.ndtri(x), torch.special.log_ndtr(x * 9)),
    "gamma": lambda x: (x.lgamma(), torch.special.digamma(x.abs() * 9)),
    "mvlgamma": lambda x: (x.abs() + 1).mvlgamma(2),
    "cov": lambda x: (x[0].clone().cov(aweights=x[0].exp()), torch.cat([x, -x]).corrcoef()),
    "diagonal_scatter": lambda x: x[:, :1].diagonal_scatter(-x[0, :1]),
    "combinations": lambda x: torch.combinations(x[:, 0], 3, with_replacement=True),
    "quantile": lambda x: x.quantile(torch.tensor([0, 0.3, 1]), 1, keepdim=True),
    "pdist": lambda x: (F.pdist(x), torch.pdist(x, p=1)),
    "kron": lambda x: torch.kron(x[:, :3], x[0]),
    "take_along_dim": lambda x: x.take_along_dim(x[:1].argmax(1, keepdim=True), 1),
    "soft labels": lambda x: F.cross_entropy(x, x.flip(1).softmax(1), label_smoothing=0.1),
    "smoothed labels": lambda x: F.cross_entropy(x, x.argmin(1), label_smoothing=0.2),
    "gaussian": lambda x: F.gaussian_nll_loss(x, x.flip(1), x[:, 0].relu(), True, eps=0.1),
    "vander": lambda x: torch.linalg.vander(x, N=3),
    "put": lambda x: x.put(x.argmax()[None], x[0, :1]),
    "chunks": lambda x: torch._chunk_cat([x, x[:, 0]], 0, 2),
    "binary labels": lambda x: F.binary_cross_entropy_with_logits(x * 99, x.gt(1).float()),
}


@each_target
@pytest.mark.filterwarnings("ignore:cov")
def test_scans_distances_and_losses(exporter, opset):
    check(SMOOTH, Input([BATCH, TIME]), exporter, opset, rows()[:3], tolerance=2e-5)


def grouped(kind, include_self):
    return lambda x, groups: x.new_ones(x.shape[0], 50).scatter_reduce(
        1, groups, x, kind, include_self=include_self
    )


GROUPS = {
    **{kind: grouped(kind, kind == "amin") for kind in ("sum", "mean", "prod", "amax", "amin")},
    "index_reduce": lambda x, groups: x.new_zeros(x.shape[0], 50).index_reduce(
        1, groups[0], x, "amax", include_self=False
    ),
}


@pytest.mark.parametrize(("exporter", "opset"), [*TARGETS, ("torchscript", 17)])
def test_a_term_that_is_not_finite_spoils_only_its_own_group(exporter, opset):
    inputs = Input([BATCH, TIME]), Input([BATCH, TIME], "int64", range=(0, 49))
    spoilt = torch.randn(9, 60)
    spoilt[:, ::7] = EXTREMES[torch.randint(3, (9, 9))]
    feeds = [(x, torch.randint(50, x.shape)) for x in (*rows()[:3], spoilt)]
    check(GROUPS, inputs, exporter, opset, feeds, tolerance=2e-5)


def positive(x):
    return x @ x.transpose(-2, -1) + torch.eye(x.shape[-1])


MATRICES = {
    "inverse": lambda x: (torch.linalg.inv(A=x), x[0].inverse(), x.matrix_power(-2)),
    "solve": lambda x: torch.linalg.solve(x, x[:, 0] + 1),
    "triangle": lambda x: torch.linalg.solve_triangular(positive(x), x, upper=True, left=False),
    "determinant": lambda x: (torch.linalg.det(x), x[0].det()),
    "cholesky": lambda x: torch.cholesky_solve(x, torch.linalg.cholesky(positive(x))),
    "not positive": lambda x: torch.linalg.cholesky_ex(x).info,
    "tensorinv": lambda x: torch.linalg.tensorinv(x[0].reshape(2, 2, 4)),
    "cross": lambda x: torch.cross(x[:, 0, :3], x[:, 1, 1:]),
}


@each_target
@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_small_matrices(exporter, opset):
    needs_pivots = torch.eye(4).flip(0) * 3
    feeds = [needs_pivots + torch.rand(count, 4, 4).round() / 2 for count in (1, 3, 200)]
    check(MATRICES, Input([BATCH, 4, 4]), exporter, opset, feeds, tolerance=2e-5)


def test_matrices_of_a_free_but_small_size():
    size = Axis("size", 3, max=5)
    calls = {name: MATRICES[name] for name in ("solve", "triangle")}
    feeds = [torch.eye(n).flip(0) * 4 + torch.rand(2, n, n) for n in (1, 3, 5)]
    check(calls, Input([BATCH, size, size]), "torchscript", 17, feeds, tolerance=2e-5)


KERNEL = torch.linspace(-1, 1, 54).reshape(2, 3, 3, 3)
POOLS = {
    "whole": lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, (x.size(2), x.size(3))),
    "one whole axis": lambda x: F.avg_pool2d(x, (x.size(2), 3), (1, 2), (0, 1), ceil_mode=True),
    "time": lambda x: F.max_pool1d(x[:, 0].relu(), kernel_size=x.size(3)),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, (3, 5)),
    "antialiased": lambda x: [
        F.interpolate(x, **size, mode=mode, align_corners=True, antialias=True)
        for mode, size in (("bilinear", {"size": (5, 3)}), ("bicubic", {"scale_factor": 1.3}))
    ],
    "dilated": lambda x: F.max_pool2d(x, 2, 1, padding=1, dilation=(1, 2)),
    "transposed": lambda x: F.conv_transpose2d(x, KERNEL, KERNEL[0, :, 0, 0], 1, 1, 2, 1, 3),
    "batch norm": lambda x: torch.native_batch_norm(
        x, None, KERNEL[:, 0, 0, 0], torch.zeros(2), torch.ones(2), True, 0.1, 1e-3
    ),
    "attention": lambda x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        x, x[:, :1], -x[:, 1:], is_causal=True, scale=0.1
    ),
    "with indices": lambda x: F.adaptive_max_pool2d(x.round(), (2, 3), return_indices=True),
}


@each_target
def test_pooling_over_free_axes(exporter, opset):
    feeds = [torch.randn(3, 2, *size) for size in ((1, 1), (7, 4), (120, 161))]
    check(POOLS, Input([BATCH, 2, Axis("h", 8), Axis("w", 10)]), exporter, opset, feeds, 1e-5)


def test_an_antialiased_resize_by_a_factor():
    calls = {
        "bilinear": lambda x: F.interpolate(x, None, 0.7, "bilinear", antialias=True),
        "bicubic": lambda x: F.interpolate(x, None, (0.55, 1.3), "bicubic", antialias=True),
    }
    # torch refuses to shrink a side of 1, and a factor of 1.3 leaves a side of 2 as it is.
    feeds = [torch.randn(3, 2, *size) for size in ((2, 2), (7, 4), (120, 161))]
    check(calls, Input([BATCH, 2, Axis("h", 8), Axis("w", 10)]), "torchscript", 11, feeds, 1e-5)


def test_any_position_of_a_mode_is_verified():
    export(Lambda(lambda x: x.mode(1)), Input([2, 300], "int64", range=(0, 3)))
    x = torch.randint(4, (2, 300))
    values, indices = map(torch.from_numpy, run_file("model.onnx", x))
    assert values.equal(x.mode(1).values)
    assert values.equal(x[[0, 1], indices])


def test_dropout_may_return_its_input():
    model = Lambda(lambda x: F.dropout(x, training=False))
    export(model, Input([BATCH, 4]))
    assert_matches("model.onnx", model, torch.randn(3, 4))


def test_a_window_over_a_whole_axis_is_a_plain_reduction():
    export(Lambda(lambda x: F.max_pool1d(x, x.size(2))), Input([BATCH, 4, TIME]))
    assert operators("model.onnx") == ["ReduceMax"]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_rewrite_in_which_torch_raises_costs_only_itself(exporter, monkeypatch):
    monkeypatch.setitem(TABLE, "tanh", Entry(lambda _, x: x.exp().view(7, 7, 7), "tanh", None))
    model = Lambda(lambda x: x.tanh().log1p())
    result = export(model, Input([BATCH, 5]), exporter=exporter)
    assert "nothing for a call of tanh" in " ".join(result.repairs)
    assert_matches("model.onnx", model, torch.randn(3, 5))


def with_byte_masks(x):
    mask, result = (x > 0).byte(), x.clone()
    result[mask] = x.cos()[mask]
    return result, x[:, mask[0]]


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_masks_of_bytes_are_no_positions(exporter):
    model = Lambda(with_byte_masks)
    export(model, Input([BATCH, TIME]), exporter=exporter)
    assert_matches("model.onnx", model, torch.randn(5, 30))


def test_diagonal_matrices():
    calls = {"diag": lambda x: (x[0].diag(), torch.diag(x[0], -2), x[0].diag(1), x.diag())}
    check(calls, Input([BATCH, TIME]), "torchscript", 17, [torch.randn(1, 1), torch.randn(5, 30)])


def with_a_kernel_for_each_image(x, kernels):
    batch = x.size(0)
    images, weight = x.flatten(0, 1)[None], kernels.flatten(0, 1)
    return (
        F.conv2d(images, weight, weight.mean((1, 2, 3)), (2, 1), (1, 2), (1, 2), groups=batch),
        F.conv_transpose2d(images, weight, None, (2, 3), 1, (1, 0), batch, (1, 2)),
    )


def test_the_batch_may_be_folded_into_the_groups_of_a_convolution():
    model = Lambda(with_a_kernel_for_each_image)
    pictures = Input([BATCH, 4, Axis("height", 8), Axis("width", 10)])
    export(model, (pictures, Input([BATCH, 4, 4, 3, 2])), exporter="dynamo")
    for batch, *size in ((1, 5, 4), (5, 33, 20)):
        feed = torch.randn(batch, 4, *size), torch.randn(batch, 4, 4, 3, 2)
        assert_matches("model.onnx", model, *feed)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_time_first_convolution_may_have_no_steps_left(exporter):
    weight, bias = torch.randn(4, 3, 5), torch.randn(5)
    model = Lambda(lambda x: torch.conv_tbc(x, weight, bias))
    export(model, Input((Axis("time", 9), 2, 3)), exporter=exporter)
    for length in (3, 4, 50):
        assert_matches("model.onnx", model, torch.randn(length, 2, 3))


def test_a_function_that_is_scripted_only_while_it_is_traced(monkeypatch):
    def centred(x):
        return x - x.mean(1, keepdim=True)

    monkeypatch.delattr(torch.jit, "script", raising=False)
    model = Lambda(lambda x: (torch.jit.script(centred) if torch.jit.is_tracing() else centred)(x))
    export(model, exporter="torchscript")
    assert_matches("model.onnx", model, torch.randn(3, 3, 16, 16))
    assert not hasattr(torch.jit, "script")


def test_a_batch_under_any_name_leaves_the_other_axes_fixed():
    model = Lambda(lambda x: F.adaptive_avg_pool2d(x, (2, 3)))
    export(model, Input([Axis("n", 2), 2, 4, 6]), verify=False)
    assert operators("model.onnx") == ["AveragePool"]


def test_an_axis_that_is_only_named_like_a_batch_may_be_pooled_over():
    model = Lambda(lambda x: (x * 2, F.adaptive_avg_pool1d(x.T[None], 2)))
    export(model, Input([Axis("batch_len", 8), 3]), exporter="torchscript", verify=False)
    for length in (1, 5, 8, 21):
        assert_matches("model.onnx", model, torch.randn(length, 3))
