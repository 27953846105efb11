"""Models that keep a number which they work out from the size of their first input."""

import math

import pytest
import torch
from torch import nn

from helpers import assert_matches, export
from onnxport import Axis, Input, OnnxportError

SEQUENCES = Input([1, 2, Axis("time", 64)])


class KeepsFirstScale(nn.Module):
    scale = None

    def __init__(self, scale_for):
        super().__init__()
        self.scale_for = scale_for

    def forward(self, x):
        if self.scale is None:
            self.scale = self.scale_for(x.shape[2:].numel())
        return x.tanh() * self.scale


def test_a_guess_that_fails_only_on_a_tiny_first_input_narrows_the_range():
    model = KeepsFirstScale(lambda length: 2 ** round(math.log2((length + 7) // 8 * 8 / length)))
    with pytest.raises(
        OnnxportError, match=r"at time=1 .* first input(?s:.*)--dynamic time,\d+\.\.$"
    ):
        export(model, SEQUENCES)
    export(model, SEQUENCES, dynamic="time,12..600")
    assert_matches("model.onnx", model, torch.randn(1, 2, 500))


def test_a_number_that_differs_between_ordinary_sizes_is_refused():
    with pytest.raises(OnnxportError, match=r"at time=\d+ .* first input.*scale") as caught:
        export(KeepsFirstScale(lambda length: 1 / math.sqrt(length)), SEQUENCES)
    assert caught.value.fix.endswith("--static")


class KeepsLongestScale(nn.Module):
    longest = 0

    def forward(self, x):
        if x.size(2) > self.longest:
            self.longest, self.scale = x.size(2), 1 / math.sqrt(x.size(2))
        return x * self.scale


def test_a_number_that_only_a_longer_input_renews_is_refused():
    with pytest.raises(OnnxportError, match=r"at time=1 .* first input"):
        export(KeepsLongestScale(), SEQUENCES)


class SwitchesOnAShortInput(nn.Module):
    """Like BigBird, which changes to full attention on a short text, and stays with it."""

    full = False

    def forward(self, x):
        # No tracer follows the size of an array, so this branch cannot become an If.
        if not self.full and x.detach().numpy().shape[2] <= 200:
            self.full = True
        return x.sigmoid() if self.full else x.tanh()


def test_a_mode_that_the_example_switches_on_is_not_taken_for_longer_inputs():
    with pytest.raises(OnnxportError) as caught:
        export(SwitchesOnAShortInput(), SEQUENCES)
    assert "--dynamic time,1..200" in caught.value.fix
