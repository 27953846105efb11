"""Inputs as `forward` takes them, and the batch axis of each."""

import dataclasses
from collections import OrderedDict
from collections.abc import MutableMapping
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn, randn

import onnxport
from helpers import Lambda, Net, export, interface, prepared, run_file
from onnxport import Axis, Input, InputError, Inputs, VerificationError


def taking(function, **parts):
    """A module whose `forward` has the parameters of `function`."""
    module = Lambda(function, **parts)
    module.forward = function
    return module


def shapes_of(model, inputs, **options):
    with prepared(model, inputs, **options) as found:
        return dict(zip(found.plan.names, found.plan.declared_shapes(), strict=True))


def assert_gives(expected, *tensors):
    actual = run_file("model.onnx", *tensors)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    pair: Pair
    extras: dict
    mode: str = "sum"


class Recurrent(nn.Module):
    def __init__(self, layers=2, batch_first=True):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, layers, batch_first=batch_first)

    def forward(self, x, state):
        return self.lstm(x, state)


class Attention(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)

    def forward(self, x, mask=None, bias=None):
        return self.layer(x, src_mask=bias, src_key_padding_mask=mask)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_every_kind_of_container(exporter):
    def forward(batch, levels, mask, gain):
        assert batch.mode == "sum" and mask is None and isinstance(batch.extras, OrderedDict)
        return (batch.pair.left - batch.pair.right) * gain + batch.extras.pop(3) * levels.pop()

    pair = Pair(randn(2, 4), np.ones((2, 4), np.float32))
    batch = Batch(pair, OrderedDict({3: Input([Axis("batch", 2), 1], range=(0, 1))}))
    result = export(taking(forward), (batch, [randn(4)], None, 0.5), exporter=exporter, opset=18)
    assert interface("model.onnx") == {
        "batch.pair.left": ["batch", 4],
        "batch.pair.right": ["batch", 4],
        "batch.extras.3": ["batch", 1],
        "levels.0": [4],
        "output": ["batch", 4],
    }
    assert result.notices == ["These arguments are constants in the file: batch.mode, gain."]
    assert 3 in batch.extras
    a, b, c, d = randn(5, 4), randn(5, 4), torch.rand(5, 1), randn(4)
    assert_gives([(a - b) * 0.5 + c * d], a, b, c, d)


X = randn(2, 4)


@pytest.mark.parametrize(
    ("forward", "inputs", "names"),
    [
        (lambda x: x * 2, X, "input"),
        (lambda x, y: x - y, (X, X), "input_0 input_1"),
        (lambda x, y: x - y, Pair(X, X), "input_0 input_1"),
        (lambda x, y: x - y, {"a": X, "b": X}, "a b"),
        (lambda input: input * 2, {"input.1": X}, "input.1"),
        (lambda x: x.tanh(), {"x.0": X}, "x.0"),
        (lambda x, y: x if y is None else 0, (X, None), "x"),
        (lambda x, *, y: x - y[0], {"y": [X], "x": X}, "y.0 x"),
        (lambda d: d["a"] - d["b"], {"a": X, "b": X}, "d.a d.b"),
        (lambda d, y=None: d["a"] - d["b"], {"a": X, "b": X}, "d.a d.b"),
        (lambda d: d[0] - d[1], {0: X, 1: X}, "d.0 d.1"),
        (lambda levels: torch.cat(levels, 1), [X, X], "levels.0 levels.1"),
        (lambda pair: pair.left - pair.right, Pair(X, X), "pair.left pair.right"),
        (lambda held: held.x * held.n, SimpleNamespace(x=X, n=2), "held.x"),
        (lambda x, a=1, y=0: x * a - y, (X, {"y": X}), "x y"),
        (lambda x, a=1, y=0: x * a - y, ((X, 2), {"y": X}), "x y"),
        (lambda x, **more: x - more["y"], (X, {"y": X}), "x y"),
        (lambda *given: given[0] - given[1]["y"], (X, {"y": X}), "input_0 input_1.y"),
        (lambda d: d.a - d.b[0], {"d.b.0": X, "d.a": X}, "d.b.0 d.a"),
        (lambda d: d["0"] * 2, {"d.0": X}, "d.0"),
    ],
)
def test_how_an_example_is_read_and_named(forward, inputs, names):
    assert shapes_of(taking(forward), inputs) == {name: ["batch", 4] for name in names.split()}


def test_numpy_s_float64_is_narrowed_if_the_model_rejects_it():
    for model, dtype in [(nn.Linear(4, 2), "float32"), (nn.Tanh(), "float64")]:
        with prepared(model, np.ones((2, 4))) as found:
            assert found.plan.specs[0].dtype == dtype


def test_a_false_keyword_argument_is_not_passed_as_a_dict():
    with prepared(taking(lambda x, flip=True: -x if flip else x), (X, {"flip": False})) as model:
        np.testing.assert_array_equal(model.run([X.numpy()])[0], X)


def test_annotations_say_what_a_dotted_name_leads_into():
    def forward(batch: Batch | None):
        assert isinstance(batch, Batch) and isinstance(batch.pair, Pair)
        return batch.pair.left - batch.pair.right + batch.extras["y"]

    names = ["batch.extras.y", "batch.pair.right", "batch.pair.left"]
    with prepared(taking(forward), dict.fromkeys(names, X)) as model:
        feed = [np.full((1, 4), value, np.float32) for value in (1, 10, 100)]
        assert model.run(feed)[0].tolist() == [[91] * 4]


@pytest.mark.parametrize(
    ("batch", "layers", "steps", "batch_first"),
    [(1, 1, 1, True), (1, 2, 5, True), (2, 2, 2, True), (3, 2, 5, False), (2, 2, 2, False)],
)
def test_the_batch_of_a_recurrent_state(batch, layers, steps, batch_first):
    x = randn(batch, steps, 8) if batch_first else randn(steps, batch, 8)
    state = torch.zeros(layers, batch, 6), torch.zeros(layers, batch, 6)
    assert shapes_of(Recurrent(layers, batch_first), (x, state)) == {
        "x": ["batch", steps, 8] if batch_first else [steps, "batch", 8],
        "state.0": [layers, "batch", 6],
        "state.1": [layers, "batch", 6],
    }


@pytest.mark.parametrize(("batch", "steps"), [(4, 4), (2, 5), (8, 8)])
def test_a_shared_mask_has_no_batch(batch, steps):
    inputs = {"bias": randn(steps, steps), "x": randn(batch, steps, 8)}
    assert shapes_of(Attention(True), inputs) == {"bias": [steps, steps], "x": ["batch", steps, 8]}


@pytest.mark.parametrize(("batch", "steps"), [(4, 4), (1, 5), (3, 5)])
def test_a_sequence_that_comes_first_is_no_batch(batch, steps):
    inputs = randn(steps, batch, 8), randn(batch, steps), None
    assert shapes_of(Attention(False), inputs) == {
        "x": [steps, "batch", 8],
        "mask": ["batch", steps],
    }


def test_one_input_whose_first_axis_cannot_change():
    positions = randn(5, 1, 8)
    model = Lambda(lambda x: (x + positions).softmax(0))
    assert shapes_of(model, randn(5, 3, 8)) == {"input": [5, "batch", 8]}


def test_plain_tensors_keep_a_first_axis_that_can_change():
    model, inputs = nn.GRU(8, 6), (randn(5, 3, 8), randn(1, 3, 6))
    assert shapes_of(model, inputs) == {
        "input_0": ["input_0_0", "batch", 8],
        "input_1": [1, "batch", 6],
    }
    assert shapes_of(model, inputs[0]) == {"input": ["input_0", "batch", 8]}
    assert shapes_of(model, inputs[0], dynamic="0=batch") == {"input": ["batch", 3, 8]}
    only_time = shapes_of(model, inputs[0], static=True, dynamic="input_0,1..9")
    assert only_time == {"input": ["input_0", 3, 8]}


@pytest.mark.parametrize(
    ("forward", "inputs", "shapes"),
    [
        (torch.mul, (randn(4, 4), randn(4)), [["batch", 4], [4]]),
        (torch.mul, (randn(4), randn(4, 4)), [[4], ["batch", 4]]),
        (torch.mul, (randn(()), randn(2, 4)), [[], ["batch", 4]]),
        (torch.matmul, (randn(6, 6), randn(2, 6, 4)), [["input_0_0", 6], ["batch", 6, 4]]),
    ],
)
def test_an_input_that_all_entries_share(forward, inputs, shapes):
    assert list(shapes_of(taking(lambda a, b: forward(a, b)), inputs).values()) == shapes


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Store(MutableMapping):
    def __init__(self, **items):
        self.held = items

    x = property(lambda self: self["x"])
    y = property(lambda self: self["y"])

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


@dataclasses.dataclass
class Derived:
    x: torch.Tensor

    def __post_init__(self):
        self.y = -self.x


@pytest.mark.parametrize("example", [OwnDict(x=X, y=-X), Store(x=X, y=-X), Derived(X)])
def test_no_tensor_of_the_example_stays_behind_in_a_container(example):
    with prepared(taking(lambda given: given.x - given.y), (example,)) as model:
        feed = [np.full((1, 4), value, np.float32) for value in (10, 1)]
        assert model.run(feed)[0].tolist() == [[9] * 4]
    assert example.x is X


def test_a_list_that_can_be_read_in_two_ways():
    assert "put it in a tuple" in export(taking(lambda x: x[0] * 2), [X], static=True).notices[0]


def test_a_cache_of_many_layers():
    def forward(x, cache):
        return sum((keys[0] + values[1]).sum(1) for keys, values in cache) + x.view(len(x), 2)

    shapes = shapes_of(taking(forward), (randn(2, 2), [(randn(2, 2, 2, 2),) * 2] * 20))
    assert shapes.pop("x") == ["batch", 2]
    assert list(shapes.values()) == [[2, "batch", 2, 2]] * 40


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_an_ordinary_model_is_run_once(batch):
    model, hook = Net(), Mock(return_value=None)
    model.register_forward_pre_hook(hook)
    with prepared(model, randn(batch, 3, 8, 8)) as found:
        assert found.sizes == {"batch": max(batch, 2)}
    assert hook.call_count == 1


def test_samples_are_cut_along_each_input_s_own_batch():
    model, state = Recurrent(), (randn(2, 2, 6), randn(2, 2, 6))
    x, h, c = randn(7, 5, 8), randn(2, 7, 6), randn(2, 7, 6)
    np.savez("stack.npz", **{"x": x, "state.0": h, "state.1": c})
    result = export(model, (randn(2, 5, 8), state), samples="stack.npz", dynamic="batch,1..4")
    labels = [probe.label for probe in result.verification.probes]
    assert labels.count("sample stack.npz") == 2
    output, (last_h, last_c) = model(x[:3], (h[:, :3], c[:, :3]))
    assert_gives([output, last_h, last_c], x[:3], h[:, :3], c[:, :3])


def test_a_sampler_knows_nested_inputs_by_name():
    def sampler(drawn, rng):
        return {"ends.1": drawn["ends.0"] + 1}

    inputs = Inputs({"ends": (Input([Axis("batch"), 3]),) * 2}, sampler=sampler)
    with prepared(taking(lambda ends: ends[1] - ends[0]), inputs) as model:
        np.testing.assert_allclose(model.run(model.example_inputs())[0], 1, atol=1e-6)


class PerImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net(2)

    def forward(self, images):
        return [{"scores": self.net(image[None])[0]} for image in images]


@pytest.mark.parametrize(
    ("inputs", "shape", "says"),
    [
        (torch.rand(1, 3, 8, 8), {"input": [1, 3, 8, 8]}, "a batch of exactly 1"),
        (([torch.rand(3, 8, 8)],), {"images.0": [3, 8, 8]}, "no axis of its inputs as a batch"),
    ],
)
def test_a_result_for_each_image(inputs, shape, says):
    from PIL import Image

    Image.effect_noise((20, 12), 60).save("photo.png")
    model = PerImage().eval()
    result = export(model, inputs, samples="photo.png", pixels="0..1")
    assert interface("model.onnx") == shape | {"output_0_scores": [2]}
    assert says in " ".join(result.notices)
    image = torch.rand(*shape.popitem()[1])
    assert_gives([model(image.view(1, 3, 8, 8))[0]["scores"]], image)


@pytest.mark.parametrize("batch", [1, 2])
def test_results_that_have_the_size_of_the_batch_by_chance(batch):
    model = Lambda(lambda x: tuple(row * 2 for row in x))
    assert shapes_of(model, randn(batch, 2, 4)) == {"input": [batch, 2, 4]}


def test_a_declared_batch_cannot_decide_the_number_of_outputs():
    with pytest.raises(VerificationError, match=r"for each entry along(?s:.*)with --static$"):
        export(PerImage(), Input([Axis("batch"), 3, 8, 8]))


@pytest.mark.parametrize(
    ("model", "inputs", "options", "says"),
    [
        (Net, X, {}, "is a class"),
        (torch.relu, X, {}, "not a torch.nn.Module"),
        (Net(), None, {}, "holds no tensor"),
        (Net(), (1, 3, 8, 8), {}, "holds no tensor"),
        (Net(), np.array(["text"]), {}, "text or objects"),
        (Net(), Input([2, "time"]), {}, "whole numbers"),
        (Net(), X.to_sparse(), {}, "no plain tensor"),
        (Net(), ({"images": [X]},), {}, "rejects its inputs"),
        (Net(), Inputs({"x": X}, sampler=lambda *_: 1 / 0), {}, "sampler"),
        (Lambda(abs, cached=nn.Linear(4, 4)(X)), X, {"random_weights": True}, "a copy"),
    ],
)
def test_no_error_speaks_of_plugins(model, inputs, options, says):
    with pytest.raises(InputError, match=says) as caught:
        onnxport.export(model, inputs, "model.onnx", **options)
    assert not any(word in str(caught.value) for word in ("plugin", "hook", "make_dummy"))


@dataclasses.dataclass(slots=True)
class Memory:
    layers: list
    last: torch.Tensor | None = None


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_an_empty_cache_is_empty_on_every_call(exporter):
    def function(x, cache):
        if cache.last is None:
            cache.last = x.sum(1, keepdim=True)
        cache.layers[0].keys = getattr(cache.layers[0], "keys", x * 3)
        cache.layers.append(x)
        return x + cache.last * cache.layers[0].keys

    def empty():
        return Memory([SimpleNamespace()])

    cache, x = empty(), randn(3, 4)
    export(taking(function), (randn(2, 4), cache), exporter=exporter)
    assert cache == empty()
    assert_gives([function(x, empty())], x)


def test_a_call_that_starts_with_a_scalar_needs_no_batch():
    model = Lambda(lambda gain, x: x.view(1, 4) * gain)
    assert shapes_of(model, (torch.tensor(0.5), randn(1, 4))) == {"input_0": [], "input_1": [1, 4]}


def test_a_batch_that_python_loops_over_stays_fixed():
    model = Lambda(lambda x: torch.stack([x.cumsum(0)[:, b].sum(0) for b in range(x.size(1))]))
    assert export(model, torch.randn(5, 3, 8)).inputs[0].shape == ["batch", 3, 8]


def test_an_object_may_hold_empty_and_sparse_tensors():
    def forward(x):
        return x.tanh(), SimpleNamespace(unused=torch.empty(0), table=torch.eye(2).to_sparse())

    assert len(export(Lambda(forward), torch.randn(2, 4)).outputs) == 1
