"""A patch that is wrong only on values that noise lacks must be caught, with or without a range."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxport
from helpers import Lambda, Net, assert_matches, export, operators, run_file, verify
from onnxport import Axis, Input
from onnxport.comparing.compare import Comparison, Reruns
from onnxport.comparing.scale import Scale
from onnxport.result import ProbeKind

BATCH = Axis("batch", 2)
FLOATS = Input((BATCH, 16), range=(0, 1))
IDS = Input((2, 8), "int64", range=(-1, 49999))
TABLE = torch.linspace(1, 2, 50001)


def counts(ids, accumulate):
    empty = torch.zeros(50001)
    return empty.index_put((ids.flatten() + 1,), torch.ones(ids.numel()), accumulate=accumulate)


def masked_mean(ids, least):
    kept = (ids != 0).float()
    return (TABLE[ids] * kept).sum(1) / kept.sum(1).clamp(min=least)


# Each has a model, a function that equals it on noise, and their input.
LOOKALIKES = {
    "ties": (
        lambda x: (x[:, :1] >= x[:, 1:]).float(),
        lambda x: (x[:, :1] > x[:, 1:]).float(),
        Input((1, 4)),
    ),
    "tiny values": (
        lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=1e-12),
        lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=1e-3),
        FLOATS,
    ),
    "a constant": (
        lambda x: (x - x.amin(1, True)) / (x.amax(1, True) - x.amin(1, True)).clamp(min=1e-3),
        lambda x: (x - x.amin(1, True)) / (x.amax(1, True) - x.amin(1, True)),
        FLOATS,
    ),
    "an empty selection": (
        lambda x: x + x[x > 0.1].sum() / (x > 0.1).sum().clamp(min=1),
        lambda x: x + x[x > 0.1].sum() / (x > 0.1).sum(),
        FLOATS,
    ),
    "repeated indices": (lambda ids: counts(ids, True), lambda ids: counts(ids, False), IDS),
    "the bottom of a range": (
        lambda ids: TABLE[ids + 1] * ids.sign(),
        lambda ids: TABLE[ids + 1] * ids.sign().abs(),
        IDS,
    ),
    "a row of padding": (lambda ids: masked_mean(ids, 1), lambda ids: masked_mean(ids, 0), IDS),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_file_that_is_right_on_noise_alone_is_refused(name):
    function, lookalike, inputs = LOOKALIKES[name]
    export(Lambda(lookalike), inputs, verify=False)
    with pytest.raises(onnxport.VerificationError) as caught:
        verify("model.onnx", Lambda(function), inputs)
    failed = [probe for probe in caught.value.result.verification.probes if not probe.passed]
    assert failed[0].kind is ProbeKind.SPECIAL
    assert export(Lambda(function), inputs).verified


def test_a_plain_network_gets_no_such_probes():
    probes = export(Net()).verification.probes
    assert ProbeKind.SPECIAL not in {probe.kind for probe in probes}


@pytest.mark.parametrize(
    "model",
    [
        Lambda(lambda x: (x.sum(1) * x[:, 0]).abs().log()),
        Lambda(lambda x: (x * 37.3) % (x.flip(1).abs() + 0.1)),
        Lambda(lambda x: (x @ x.transpose(2, 3) * 30).softmax(-1)),
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)),
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.LayerNorm(30)),
    ],
    ids=["log", "remainder", "softmax", "instance norm", "group norm"],
)
def test_the_noise_of_the_model_itself_is_no_fault(model):
    assert export(model, Input((BATCH, 3, 32, 32))).verified


@pytest.mark.parametrize("side", [40, 300])
@pytest.mark.parametrize(
    "norm", [nn.InstanceNorm2d(8), nn.GroupNorm(8, 8)], ids=["instance", "group"]
)
def test_a_norm_of_a_flat_image_is_no_fault(norm, side):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm, nn.Tanh(), nn.Conv2d(8, 4, 1))
    assert export(model.append(nn.AdaptiveAvgPool2d(2)), Input((1, 3, side, side))).verified


@pytest.mark.parametrize(
    "select", [lambda x: x.sort(1), lambda x: x.topk(5, 1)], ids=["sort", "topk"]
)
def test_the_order_of_equal_integers_is_no_fault(select):
    export(Lambda(select), Input((BATCH, 40), "int64", range=(0, 9)))
    ids = torch.randint(10, (7, 40))
    values, indices = map(torch.tensor, run_file("model.onnx", ids))
    assert values.equal(select(ids)[0]) and values.equal(ids.gather(1, indices))


def test_ordinary_attention_stays_right_with_left_padding():
    embed, layer = nn.Embedding(100, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Lambda(lambda ids: layer(embed(ids), src_key_padding_mask=ids == 0), a=embed, b=layer)
    export(model, Input((BATCH, 6), "int64", range=(0, 99)))
    assert_matches("model.onnx", model.train(False), torch.tensor([[0, 0, 0, 5, 6, 7]]))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_few_ties_do_not_excuse_the_rest_of_an_output(dtype):
    expected = np.arange(100).astype(dtype)
    flipped = np.concatenate([expected[:4][::-1] * 9, expected[4:]])
    comparison = Comparison(["y"], [Scale(99, 99)])

    def passes(actual):
        reruns = Reruns(other_tie_breaks=[[flipped]])
        return comparison.judge([expected], [actual], reruns, ProbeKind.SPECIAL).passed

    assert passes(flipped)
    assert not passes(expected + 5)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_mean_behind_a_table_of_positions_stays_a_plain_mean(exporter):
    table = torch.randn(1, 64, 8)
    model = Lambda(lambda x: (x + table[:, : x.shape[1]]).square().mean(-1))
    export(model, Input((1, Axis("time", 6, max=64), 8)), exporter=exporter)
    assert "ReduceMean" in operators("model.onnx")


def test_an_angle_at_minus_zero():
    model = Lambda(lambda y, x: torch.atan2(y, -x))
    export(model, (Input((4,)), Input((4,))))
    assert_matches(
        "model.onnx", model, torch.tensor([1.0, -1, 2, 0]), torch.tensor([0.0, 0, 1, -1])
    )


def test_the_logarithm_of_a_sigmoid_is_right_in_its_tail():
    model = Lambda(lambda x: torch.log(x.sigmoid() + 1e-12))
    export(model, Input((BATCH, 8)))
    assert_matches("model.onnx", model, torch.randn(64, 8) * 15)


def test_outputs_that_hang_on_the_order_of_ties_get_a_caveat():
    model = Lambda(lambda x: (x > 0.5).float().topk(5)[1])
    result = export(model, Input((BATCH, 20), range=(0, 1)))
    assert "order of tied values" in " ".join(result.verification.caveats)


TOKENS = Input((BATCH, 12), "int64", range=(0, 30521))


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: TABLE[ids][ids == 103],
        lambda ids: ids.eq(103),
        lambda ids: (ids[..., None] == torch.tensor([101, 103])).any(-1),
    ],
)
def test_a_model_that_looks_for_one_token_among_thousands_is_verified(function):
    model = Lambda(function)
    export(model, TOKENS)
    assert_matches("model.onnx", model, torch.tensor([[101, 7, 103, 9] * 3] * 3))


def test_a_file_that_looks_for_another_token_is_refused():
    fixed = Input((2, 12), "int64", range=(0, 30521))
    export(Lambda(lambda ids: TABLE[ids] * (ids != 104)), fixed)
    with pytest.raises(onnxport.VerificationError, match="values that the model looks for"):
        verify("model.onnx", Lambda(lambda ids: TABLE[ids] * (ids != 103)), fixed)
