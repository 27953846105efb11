"""Nodes in a dtype that ONNX Runtime has no kernel for."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, assert_matches, export, run_file
from onnxport import Axis, Input, OnnxportError
from onnxport.graph import editing
from onnxport.graph.portable.catalogue import MISSING_KERNELS
from onnxport.graph.rules import apply_rules

BATCH = Axis("batch", 2)
FUNCTIONS = {
    **{
        name: getattr(torch, name.lower())
        for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh")
    },
    "Celu<alpha = 0.3>": lambda x: F.celu(x, 0.3),
    "Elu": F.elu,
    "HardSigmoid<alpha = 0.16666667>": F.hardsigmoid,
    "HardSwish": F.hardswish,
    "LeakyRelu<alpha = 0.1>": lambda x: F.leaky_relu(x, 0.1),
    "Mish": F.mish,
    "Selu<alpha = 1.6732632, gamma = 1.050701>": F.selu,
    "Softplus": lambda x: F.softplus(x, threshold=50),
    "Softsign": F.softsign,
    "Tan": torch.tan,
}


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_a_function_keeps_the_digits_of_float64(operator):
    text = f"g (double[n] x) => (double[n] y) {{ y = {operator}(x) }}"
    model = editing.from_proto(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')
    )
    assert apply_rules(model, MISSING_KERNELS)
    near_one = 1 + np.geomspace(1e-15, 1, 99) * [[1], [-1]]
    sizes = [np.geomspace(1e-200, 700, 2000), np.linspace(0, 7, 5001), *near_one]
    x = np.concatenate([*sizes, [math.inf, math.nan]])
    x = np.concatenate([x, -x])
    if operator == "Tan":
        # Near its other zeros and its poles, the last bit of x moves it by more than the tolerance.
        x = x[np.abs(x) < 1.5]
    session = onnxruntime.InferenceSession(editing.to_proto(model).SerializeToString())
    wanted = FUNCTIONS[operator](torch.from_numpy(x)).numpy()
    # These two cancel at -3, also in torch.
    absolute = 1e-15 if operator.startswith("Hard") else 0
    np.testing.assert_allclose(session.run(None, {"x": x})[0], wanted, 1e-13, absolute)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_float64_network(exporter):
    layers = nn.Linear(3, 64), nn.GELU(), nn.Linear(64, 64), nn.PReLU(), nn.Linear(64, 1)
    model = nn.Sequential(*layers).double()
    export(model, Input([BATCH, 3], "float64"), exporter=exporter)
    # dynamo holds the constants of a GELU in float32.
    tolerance = 1e-13 if exporter == "torchscript" else 1e-7
    assert_matches("model.onnx", model, torch.randn(500, 3).double(), tolerance=tolerance)


def haversine(places):
    a, b, c, d = torch.deg2rad(places).unbind(1)
    h = ((c - a) / 2).sin() ** 2 + a.cos() * c.cos() * ((d - b) / 2).sin() ** 2
    return 2 * 6371000 * h.sqrt().asin()


def test_the_distance_between_places_that_are_metres_apart():
    export(Lambda(haversine), Input([BATCH, 4], "float64", range=(-80, 80)))
    places = torch.tensor([48.1, 11.5, 48.1, 11.5]).double() + torch.rand(8, 4).double() * 1e-4
    np.testing.assert_allclose(run_file("model.onnx", places)[0], haversine(places), rtol=1e-9)


@pytest.mark.parametrize("layer", [nn.Conv1d(3, 2, 1), nn.GRU(4, 2, batch_first=True)])
def test_a_layer_without_float64_is_refused_with_a_cure_that_works(layer):
    with pytest.raises(OnnxportError, match="computes in float64") as caught:
        export(layer.double(), Input([BATCH, 3, 4], "float64"))
    assert ".float()" in caught.value.fix
    assert export(layer.float(), Input([BATCH, 3, 4])).verified


def on_small_types(x):
    eyes = [torch.eye(x.size(0), x.size(1), dtype=t) for t in (torch.bool, torch.uint8, torch.int8)]
    mask, words = x > 0, (x * 50).short()
    on_bytes = -mask.byte(), mask.byte().triu(), (mask.byte() * 100) @ mask.byte().T
    return *eyes, *on_bytes, torch.where(x > 1, mask, ~mask), *words.max(1), *words.topk(1)


def test_booleans_and_small_integers():
    model = Lambda(on_small_types)
    export(model, Input([BATCH, Axis("n", 5)]), exporter="torchscript")
    x = torch.randperm(280).reshape(40, 7) / 25 - 5
    assert_matches("model.onnx", model, x, tolerance=0)
