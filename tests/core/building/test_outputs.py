import numpy as np
import pytest
import torch

from helpers import Lambda, export, interface, prepared, run_file


class Layer:
    __slots__ = ("_values", "keys", "owner")

    def __init__(self, x, owner):
        self.keys, self._values, self.owner = x + 1, x + 2, owner


class Cache:
    def __init__(self, x):
        self.layers = [Layer(x, self)]
        self._last = self.layers[0].keys
        self.length, self.name, self.module = 4, "cache", torch.nn.Linear(1, 1)


def test_the_tensors_of_any_object_come_after_the_other_outputs():
    model = Lambda(lambda x: {"cache": Cache(x), "logits": x * 2, "label": "cat"})
    result = export(model, torch.randn(2, 4), output_names="scores")
    names = ["input", "scores", "cache_layers_0_values", "cache_layers_0_keys"]
    assert list(interface("model.onnx")) == names
    assert result.notices == ["Outputs that are not tensors were left out: label (str)."]
    x = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    np.testing.assert_array_equal(run_file("model.onnx", x), [x * 2, x + 2, x + 1])


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: torch.distributions.Normal(x, x.exp()), ["loc", "scale"]),
        (lambda x: (x * n for n in (1, 2)), ["output_0", "output_1"]),
        (lambda x: {(0, 1): x, None: x, 0.5: x, object(): x}, ["(0, 1)", "None", "0.5", "3"]),
    ],
)
def test_names(function, names):
    with prepared(Lambda(function), torch.randn(2, 4)) as model:
        assert model.output_names == names


def test_keys_that_are_made_from_tensors():
    model = Lambda(lambda x: {x.sum(): x * 2, x.shape[1]: x * 3, f"by_{x.shape[1] // 2}": x * 4})
    export(model, torch.randn(2, 4))
    assert list(interface("model.onnx")) == ["input", "0", "4", "by_2"]
    x = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    np.testing.assert_array_equal(run_file("model.onnx", x), [x * 2, x * 3, x * 4])
