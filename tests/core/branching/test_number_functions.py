"""Sizes and values that pass through `math` or NumPy stay in the graph."""

import math
from math import sqrt

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import onnxport
from helpers import Lambda, assert_matches, export, operators
from onnxport import Axis, Input


def sequences(longest):
    return Input((2, 3, Axis("time", 12, max=longest)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / math.sqrt(x.size(2)),
        lambda x: x / sqrt(float(x.size(2))),
        lambda x: x / np.sqrt(x.size(1) * x.size(2)),
        lambda x: x.tanh().view(2, int(np.prod(x.shape[1:]))),
        lambda x: F.pad(x, (0, int(np.ceil(x.size(2) / 5) * 5) - x.size(2))),
        lambda x: x[..., : math.ceil(x.size(2) * 0.7)],
        lambda x: x * (500 // math.ceil(x.size(2) / 3)),
        lambda x: x * (1001 % math.ceil(x.size(2) / 3)),
        lambda x: x * sum(divmod(math.ceil(x.size(2) / 3), 7)),
        lambda x: x / math.sqrt(x.var().item() + 1),
    ],
)
def test_the_file_follows_the_number(function):
    model = Lambda(function)
    export(model, sequences(120))
    assert "If" not in operators("model.onnx")
    for length in (1, 10, 17, 90, 120):
        assert_matches("model.onnx", model, torch.randn(2, 3, length) * length)
    assert math.__class__ is np.__class__ is type(torch) and sqrt is math.sqrt


@pytest.mark.parametrize(
    "whole",
    [
        lambda n: math.ceil(math.log2(n)),
        lambda n: math.floor(math.log10(n)),
        lambda n: int(math.log(n, 3)),
    ],
)
def test_a_rounded_logarithm_is_right_at_every_size(whole):
    model = Lambda(lambda x: x[..., 0] + whole(x.size(2)))
    export(model, sequences(300))
    session = onnxruntime.InferenceSession("model.onnx")
    name = session.get_inputs()[0].name
    # Python's own `log(243, 3)` is just below 5, and the file must agree with that too.
    for length in (*range(1, 301), 1000, 4096, 4097, 3**10):
        output = session.run(None, {name: np.zeros((2, 3, length), np.float32)})[0]
        assert output[0, 0] == whole(length), length


def test_a_function_without_a_stand_in_is_still_refused():
    model = Lambda(lambda x: x * math.atan(math.sqrt(x.size(2))))
    with pytest.raises(onnxport.VerificationError, match="is wrong at time="):
        export(model, sequences(120), exporter="torchscript")


def test_results_of_numpy_keep_their_methods_beside_a_branch():
    def scaled(x):
        y = x * np.sqrt(x.size(2)).item() + np.prod(x.shape[:2]).tolist()
        return y * 2 if x.sum() > 0 else y - 1

    model = Lambda(scaled)
    export(model, sequences(40))
    for sign, length in ((1, 5), (-1, 33)):
        assert_matches("model.onnx", model, sign * torch.rand(2, 3, length))


def test_a_library_is_followed_under_any_name():
    def imports_on_each_call(x):
        global library
        import math as library

        return x / library.sqrt(x.size(2))

    export(Lambda(imports_on_each_call), sequences(40), exporter="torchscript")
    assert_matches("model.onnx", Lambda(imports_on_each_call), torch.randn(2, 3, 33))
