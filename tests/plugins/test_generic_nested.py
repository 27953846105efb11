"""Nested inputs and saved example calls on the command line."""

import hashlib
import pickle
import subprocess
from argparse import Namespace
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import randn

import onnxport
from helpers import interface, record, run_file
from onnxport import InputError

SOURCE = """
import dataclasses
import types
import typing

import torch

class State(typing.NamedTuple):
    h: torch.Tensor
    c: torch.Tensor

@dataclasses.dataclass
class Features:
    ids: torch.Tensor
    scale: float = 1.0

    def __post_init__(self):
        open("constructed", "w").close()

class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 8)
        self.lstm = torch.nn.LSTM(8, 16, 2, batch_first=True)

    def forward(self, features, state):
        features = features if isinstance(features, dict) else vars(features)
        return self.lstm(self.table(features["ids"]) * features["scale"], state)[0]

class Cached(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(0), types.SimpleNamespace(keys=x + 1)

class Spare(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.noise = use, torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x + self.noise if self.use or self.training else x * 2
"""
LINE = "--plugin generic --model stream.py:Stream --weights stream.pt"
INTERFACE = {
    "features.ids": ["batch", "time"],
    "state.0": [2, "batch", 16],
    "state.1": [2, "batch", 16],
    "output": ["batch", "time", 16],
}


@pytest.fixture
def code(write):
    code = onnxport.import_code(write("stream.py", SOURCE))
    torch.save(code.Stream().state_dict(), "stream.pt")
    return code


def assert_is_the_model(code):
    model = code.Stream()
    model.load_state_dict(torch.load("stream.pt"))
    ids, h, c = torch.randint(50, (3, 9)), randn(2, 3, 16), randn(2, 3, 16)
    expected = model({"ids": ids, "scale": 0.5}, (h, c)).detach()
    np.testing.assert_allclose(run_file("model.onnx", ids, h, c)[0], expected, atol=1e-5)


def test_dotted_names_through_a_recipe_and_verify(cli, code):
    inputs = "--input features.ids:1x4:int64 --input state.0:2x1x16 --input state.1:2x1x16"
    more = "--call-arg features.scale=0.5 --dynamic features.ids:1=time --save-recipe r.yaml"
    assert cli(f"run {LINE} {inputs} {more}")[0] == 0
    assert interface("model.onnx") == INTERFACE
    assert_is_the_model(code)
    assert cli("verify model.onnx --recipe r.yaml")[0] == 0
    assert cli("verify model.onnx --recipe r.yaml --call-arg features.scale=2")[0] == 1


def test_a_saved_call(cli, code):
    features = code.Features(torch.randint(50, (1, 4)), 0.5)
    torch.save((features, [randn(2, 1, 16), randn(2, 1, 16)]), "call.pt")
    Path("constructed").unlink()
    assert cli(f"run {LINE} --example call.pt --dynamic features.ids:1=time")[0] == 0
    assert not Path("constructed").exists()
    assert interface("model.onnx") == INTERFACE
    digest = hashlib.sha256(Path("stream.pt").read_bytes()).hexdigest()
    assert record("model.onnx")["weights"]["sha256"] == digest
    assert_is_the_model(code)


def test_each_kind_of_example_file(code):
    h, c = randn(2, 3), randn(2, 3)
    torch.save({"state": code.State(h, c), "mask": None}, "call.pt")
    read = onnxport.read_example("call.pt", [code])
    assert type(read["state"]) is code.State and read["mask"] is None
    assert torch.equal(read["state"].c, c)
    torch.save((UserDict(ids=h), Namespace(scale=2)), "wrapped.pt")
    encoded, settings = onnxport.read_example("wrapped.pt")
    assert torch.equal(encoded["ids"], h) and settings.scale == 2
    np.savez("named.npz", **{"state.0": h, "state.1": c})
    safetensors.torch.save_file({"state.0": h, "state.1": c}, "named.safetensors")
    for name in ("named.npz", "named.safetensors"):
        np.testing.assert_array_equal(onnxport.read_example(name)["state.1"], c)
    np.savez("unnamed.npz", h, c)
    np.testing.assert_array_equal(onnxport.read_example("unnamed.npz"), (h, c))


class RunsCode:
    def __reduce__(self):
        return subprocess.call, (["touch", "ran"],)


def cut_short(path):
    torch.save(randn(100), path)
    path.write_bytes(path.read_bytes()[:600])


@pytest.mark.parametrize(
    ("save", "says"),
    [
        (lambda path: None, "Cannot read"),
        (lambda path: path.write_text('{"x": [1, 2]}'), "not an example call"),
        (lambda path: path.write_bytes(pickle.dumps(RunsCode())), "plain pickle"),
        (lambda path: torch.save((randn(1), RunsCode()), path), "could run code"),
        (lambda path: torch.save((randn(1), subprocess.call), path), "could run code"),
        (lambda path: np.save(path, np.array([RunsCode()])), "could run code"),
        (lambda path: torch.save({"size": 3}, path), "holds no tensor"),
        (cut_short, "cut short"),
    ],
)
def test_a_bad_example_file(code, save, says):
    save(Path("call.npy"))
    options = {"model": "stream.py:Stream", "weights": "stream.pt", "trust_pickle": True}
    with pytest.raises(InputError, match=says):
        onnxport.run("generic", example="call.npy", **options)
    assert not Path("ran").exists()


def test_a_file_without_the_cache_and_the_inner_batch_is_verified(code):
    options = {"model": "stream.py:Cached", "input": "x:5x3x8"}
    onnxport.run("generic", outputs="0", dynamic="0=batch", **options)
    result = onnxport.verify("model.onnx", "generic", **options)
    assert result.verified and "leaves out" in result.notices[0]


def test_a_weight_that_inference_never_uses_may_be_random(code):
    options = {"model": "stream.py:Spare", "input": "x:1x4"}
    result = onnxport.run("generic", arg="use=False", **options)
    assert len(result.notices) == 1 and "noise" in result.notices[0]
    with pytest.raises(InputError, match=r"noise(?s:.*)--random-weights"):
        onnxport.run("generic", arg="use=True", **options)
