"""The exported file is right on the values where the exporters' own translation is not."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, assert_matches, export, operators
from onnxport import Axis, Input

TARGETS = [("torchscript", 11), ("torchscript", 17), ("dynamo", 18)]
each_target = pytest.mark.parametrize(("exporter", "opset"), TARGETS)
ROWS = Axis("rows", 6)


def exported(function, inputs, exporter, opset, **parts):
    model = Lambda(function, **parts)
    result = export(model, inputs, exporter=exporter, opset=opset)
    assert "failed" not in " ".join(result.repairs)
    return model


def assert_identical(model, *feeds):
    session = onnxruntime.InferenceSession("model.onnx")
    names = [value.name for value in session.get_inputs()]
    for feed in feeds:
        actual = session.run(None, {n: t.numpy() for n, t in zip(names, feed, strict=True)})
        actual = tuple(map(torch.from_numpy, actual))
        torch.testing.assert_close(actual, tuple(model(*feed)), rtol=0, atol=0, equal_nan=True)


def divisions(a, b, x):
    whole = [a // 7, a // -7, a // b, 1000 // b, a % b, a.fmod(b), a.clone().floor_divide_(b)]
    whole += [torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")]
    floats = [x // 0.1, x // -3, x % 0.1, 7 % x, x.div(1e-20, rounding_mode="trunc"), b // 0.3]
    return [*whole, *floats, torch.arange(-(-a.shape[0] // 4))]


@each_target
def test_division_of_negative_and_large_numbers(exporter, opset):
    inputs = Input([ROWS], "int64"), Input([ROWS], "int64", range=(1, 9)), Input([ROWS])
    model = exported(divisions, inputs, exporter, opset)
    a = torch.tensor([-1, -7, -8, 0, 2**60 + 1, -(2**60) - 3, 2**24 + 1])
    b = torch.tensor([3, -7, 5, -2, 3, 7, 1])
    assert_identical(model, (a, b, torch.tensor([1.0, -1.0, 0.3, -0.7, 0.0, 1e7, -2.5])))


def test_dividing_sizes_costs_one_node():
    export(Lambda(lambda x: x[: (x.shape[0] + 1) // 2]), Input([ROWS]), exporter="torchscript")
    assert "Div" in operators("model.onnx")
    assert "Mod" not in operators("model.onnx")


def sums(values, cells):
    grid, spread = values.new_zeros(9, 3), cells[:, None].expand(-1, 3)
    kept = values[:, 0] > 0
    return (
        grid.clone().index_add_(0, cells, values),
        grid.T.index_add(-1, cells, values.T, alpha=2),
        grid.index_add(0, cells[kept], values[kept]),
        grid.index_put((cells - 9,), values[0], accumulate=True),
        grid.clone().index_put_((cells, cells % 3), values[:, 0], accumulate=True),
        values.index_put((values > 0,), values[0, 0], accumulate=True),
        grid.scatter_add(0, spread[:, :2], values),
        grid.long().scatter_add(0, spread, spread),
        grid.put(cells, values[:, 1], accumulate=True),
    )


@each_target
def test_sums_over_repeated_indices(exporter, opset):
    inputs = Input([ROWS, 3]), Input([ROWS], "int64", range=(0, 8))
    model = exported(sums, inputs, exporter, opset)
    assert_matches("model.onnx", model, torch.randn(40, 3), torch.randint(9, (40,)))
    assert_matches("model.onnx", model, -torch.rand(5, 3), torch.full((5,), 8))


def reductions(values, cells):
    grid, spread = values[:1].repeat(9, 1), cells[:, None].expand(-1, 3)
    return (
        *(
            grid.scatter_reduce(0, spread, values, kind, include_self=include_self)
            for kind in ("mean", "prod", "amax")
            for include_self in (False, True)
        ),
        grid.long().scatter_reduce_(0, spread, -spread, reduce="mean"),
        grid.index_reduce(0, cells, values, "amin", include_self=False),
        grid.scatter(0, spread, 2.0, reduce="multiply"),
    )


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_reductions_over_repeated_indices(exporter):
    inputs = Input([ROWS, 3]), Input([ROWS], "int64", range=(0, 8))
    model = exported(reductions, inputs, exporter, 18)
    assert_matches("model.onnx", model, torch.randn(20, 3), torch.randint(4, (20,)))


@each_target
def test_shifts_of_negative_numbers_and_past_the_width(exporter, opset):
    def shifts(a, bits):
        return a << 3, a >> 2, a << bits, a >> bits, 1 << bits, a.int() >> 1, a.floor()

    inputs = Input([ROWS], "int64"), Input([ROWS], "int64", range=(0, 9))
    model = exported(shifts, inputs, exporter, opset)
    a = torch.tensor([-1, -7, 2**62 + 1, -(2**63), 5, 5, -5, 2**24 + 1])
    assert_identical(model, (a, torch.tensor([1, 40, 63, 63, 64, -1, 200, 0])))


@each_target
def test_large_integers_do_not_pass_through_floats(exporter, opset):
    def whole(a):
        return (
            a**2,
            torch.pow(a, exponent=3),
            F.threshold(a + 1, 3.6, -8, inplace=True),
            a[:, None].logsumexp(1),
        )

    model = exported(whole, Input([ROWS], "int64"), exporter, opset)
    assert_identical(model, [torch.tensor([2, 3, 4097, -(2**20) - 1, 2**24 + 2])])


def test_masked_select_with_a_larger_mask():
    model = exported(torch.masked_select, (Input([3]), Input([ROWS, 3], "bool")), "torchscript", 17)
    assert_matches("model.onnx", model, torch.randn(3), torch.ones(2, 3).bool())


def test_grouped_attention_scales_by_the_width_that_it_is_given():
    def attend(x):
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True)

    model = exported(attend, Input([1, 4, 3, Axis("width", 8, max=64)]), "torchscript", 17)
    assert_matches("model.onnx", model, torch.randn(1, 4, 3, 5))


@each_target
def test_attention_to_nothing(exporter, opset):
    layer = nn.MultiheadAttention(4, 2, batch_first=True)

    def attend(x, ids):
        heads, is_visible = x[:, None], (ids > 0)[:, None, None]
        additive = torch.zeros_like(ids).float().masked_fill(ids == 0, -torch.inf)[:, None, None]
        return (
            F.scaled_dot_product_attention(heads, heads, heads, is_visible),
            F.scaled_dot_product_attention(heads, heads, heads, attn_mask=additive),
            layer(x[:, :1], x, x, key_padding_mask=ids == 0, need_weights=False)[0],
        )

    inputs = Input([2, 3, 4]), Input([2, 3], "int64", range=(0, 99))
    model = exported(attend, inputs, exporter, opset, layer=layer)
    assert_matches("model.onnx", model, torch.randn(2, 3, 4), torch.tensor([[0, 0, 0], [0, 5, 7]]))


def statistics(x):
    rows = x[x[:, 0] > 0] * 2
    return rows.mean(), rows.mean(0), rows.var(), rows.std(0), *torch.var_mean(rows, 0, False)


@each_target
def test_statistics_of_an_empty_selection(exporter, opset):
    model = exported(statistics, Input([12, 3]), exporter, opset)
    for selected in (0, 1, 5):
        x = -torch.rand(12, 3)
        x[:selected] *= -1
        assert_matches("model.onnx", model, x)


def tails(a, b):
    return (
        a.log1p(),
        a.expm1(),
        torch.special.erfc(a + 4),
        torch.logaddexp(a, b),
        torch.logaddexp2(a, b),
        F.softplus(a),
        F.softplus(a, 2, 1),
        F.logsigmoid(a),
        a.logsumexp(1),
        F.cosine_similarity(a, b),
        F.normalize(a),
        F.pairwise_distance(a, b),
        F.pairwise_distance(x1=a, x2=b, p=1, keepdim=True),
        torch.cdist(a, b, p=1.5),
        a.norm(dim=1),
    )


@each_target
def test_tiny_values_and_tails(exporter, opset):
    model = exported(tails, (Input([4, 8], range=(0, 1)), Input([4, 8])), exporter, opset)
    for scale in (0, 1e-12, 1e-5, 1, 300):
        assert_matches("model.onnx", model, torch.rand(4, 8) * scale, torch.rand(4, 8) * scale)
    assert_matches("model.onnx", model, -30 - torch.rand(4, 8), torch.full((4, 8), -200.0))


@each_target
def test_log_sums_of_masked_scores(exporter, opset):
    def log_sums(a, b):
        return torch.logaddexp(a, b), a.logsumexp(1), a.logsumexp(0), a.logsumexp((0, 1))

    model = exported(log_sums, (Input([3, 4]), Input([3, 4])), exporter, opset)
    scores = torch.randn(3, 4).masked_fill(torch.ones(3, 4).triu().bool(), -torch.inf)
    assert_matches("model.onnx", model, scores, scores.flip(0))


@each_target
def test_log_determinants_of_small_and_large_matrices(exporter, opset):
    def volumes(x):
        return x.logdet(), *torch.linalg.slogdet(A=-x)

    model = exported(volumes, Input([9, 9]), exporter, opset)
    for scale in (0, 1e-8, 1, 1e8):
        assert_matches("model.onnx", model, (torch.eye(9) * 4 + torch.rand(9, 9)) * scale)


def test_kl_div_of_zero_and_negative_targets():
    def divergences(a, b):
        return [F.kl_div(a, b, reduction=kind) for kind in ("none", "batchmean", "sum")]

    inputs = Input([ROWS, 2]), Input([ROWS, 2], range=(0, 1))
    model = exported(divergences, inputs, "torchscript", 17)
    for first in (0.0, -0.5):
        assert_matches(
            "model.onnx", model, -torch.rand(2, 2), torch.tensor([[first, 1], [0.3, 0.7]])
        )


def frames(x):
    length = x.shape[0]
    return (
        torch.linspace(0, length - 1, 8).long(),
        torch.linspace(0, length - 1, 64),
        torch.linspace(0, length - 1, steps=100, dtype=torch.long),
        torch.linspace(-1, 0.3, length),
        torch.linspace(0, 1, 7) * x[0],
    )


@each_target
def test_linspace_is_exact_at_every_length(exporter, opset):
    model = exported(frames, Input([ROWS]), exporter, opset)
    assert_identical(model, *([torch.ones(length)] for length in range(1, 700)))


@each_target
def test_arange_does_not_accumulate_its_step(exporter, opset):
    def times(x):
        return torch.arange(0, x.shape[0], 0.1), torch.arange(0.3, 900, step=0.7) + x[0]

    model = exported(times, Input([ROWS]), exporter, opset)
    for length in (1, 3, 7, 29, 5000):
        assert_matches("model.onnx", model, torch.zeros(length), tolerance=3e-7)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: x // 7, torch.tensor([-1, -8])),
        (lambda x: x.new_zeros(3).index_add(0, x, x), torch.tensor([2, 2])),
        (lambda x: x[x > 0].mean(), -torch.ones(2)),
        (torch.log1p, torch.full((2,), 1e-9)),
        (lambda x: F.cosine_similarity(x, x, 0), torch.full((2,), 1e-6)),
    ],
)
def test_the_plain_export_is_wrong_there(function, values):
    torch.onnx.export(Lambda(function), (values,), "plain.onnx", dynamo=False, opset_version=12)
    with pytest.raises(AssertionError):
        assert_matches("plain.onnx", Lambda(function), values)


@pytest.mark.parametrize(("exporter", "opset"), [("torchscript", 12), ("dynamo", 18)])
def test_elus_keep_the_digits_of_tiny_inputs(exporter, opset):
    def elus(x):
        return F.elu(x, 0.7), F.selu(x * 2), F.celu(x.flatten(), 0.4)

    model = exported(elus, Input((ROWS, 9)), exporter, opset)
    for scale in (1e-7, 1, 50):
        assert_matches("model.onnx", model, torch.randn(4, 9) * scale, tolerance=1e-6)


def test_an_elu_behind_a_bias_stays_one_node():
    export(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ELU()))
    assert operators("model.onnx") == ["Conv", "Elu"]


def test_any_and_all_of_numbers():
    def truths(x):
        # Only values far above the probes' make the first of these true.
        return (x - 1e8).relu().div(1e9).any(), x.any(1), x.long().any(1), x.all(1, keepdim=True)

    model = exported(truths, Input((ROWS, 2)), "torchscript", 17)
    assert_identical(model, [torch.tensor([[2e8, 0], [0.5, 0.5], [1, -1], [0, 0], [-3, 0]])])


@pytest.mark.parametrize("opset", [15, 18])
def test_group_norm_of_a_scan_with_an_even_background(opset):
    model = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 1), torch.nn.GroupNorm(1, 4))
    scan = torch.full((1, 1, 48, 48, 48), 0.7)
    scan[..., :9, :9, :9] = torch.randn(9, 9, 9)
    result = export(model, Input(scan.shape), opset=opset)
    assert "added up a long sum in stages" in result.repairs
    assert_matches("model.onnx", model, scan, tolerance=2e-6)
