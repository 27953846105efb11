"""A model that finds nothing in noise is probed at other sizes with its samples."""

import numpy as np
import pytest
import torch
from torch.jit import is_tracing

from helpers import Lambda, assert_matches, export
from onnxport import Axis, Input, VerificationError

PICTURES = Input((1, 1, Axis("height", 16, max=64), Axis("width", 16, max=64)))


def spots(image):
    return (image[0, 0] > 1000).nonzero().float()


@pytest.fixture(autouse=True)
def sample():
    image = np.zeros((1, 1, 16, 16), np.float32)
    image[..., 4:12, 4:12] = 5000
    np.save("sample.npy", image)


def test_what_it_finds_is_right_at_other_sizes():
    model = Lambda(lambda x: spots(x) / x.size(3))
    export(model, PICTURES, samples="sample.npy")
    assert_matches("model.onnx", model, torch.rand(1, 1, 50, 7) * 2000)


def test_a_frozen_size_shows_although_the_only_sample_has_the_example_s():
    model = Lambda(lambda x: spots(x) / (16 if is_tracing() else x.size(3)))
    with pytest.raises(VerificationError, match="is wrong at width="):
        export(model, PICTURES, samples="sample.npy", exporter="torchscript")


def test_a_model_with_two_inputs_is_told_where_nothing_was_found():
    np.savez("pair.npz", np.load("sample.npy"), np.ones(2, np.float32))
    model = Lambda(lambda x, scale: spots(x) * scale)
    result = export(model, [PICTURES, Input((2,))], samples="pair.npz")
    assert "was empty except at height=16" in str(result.verification.caveats)
