"""Exports a trap, and judges the outcome without onnxport's verifier."""

import inspect
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import onnxport
from helpers import assert_matches, export
from onnxport import Axis, Input
from onnxport.pipeline import advice
from traps import comparison, harmless_values

# An exact comparison cannot judge these, since their results depend on ties.
FULL_OF_TIES = (comparison.TiedTopK, comparison.RoundsToIntegers)


def each(traps):
    return pytest.mark.parametrize("trap", traps, ids=lambda trap: trap.__name__)


def export_trap(model, **options):
    return export(model, Input((Axis("batch"), *model.shape[1:])), **options)


def assert_exported_and_right(trap):
    model = trap()
    result = export_trap(model)
    assert result.verified
    assert result.inputs[0].shape[0] == "batch"
    if trap in FULL_OF_TIES:
        assert result.verification.ties
        return result
    largest = 1 if trap is harmless_values.NeedsUnitRange else 255
    for batch, scale in ((1, 1), (5, largest), (41, 0.5)):
        values = torch.rand(batch, *trap.shape[1:]) * scale
        assert_matches("model.onnx", model, values, tolerance=1e-3)
    return result


def assert_right_or_refused(trap):
    model = trap()
    try:
        # Only the verdict and the blame are judged here, and each cure would be exported again.
        with patch.object(advice, "_MAX_TRIALS", 0):
            export_trap(model)
    except onnxport.OnnxportError as error:
        assert error.exit_code == 1
        assert not Path("model.onnx").exists()
        source, first = inspect.getsourcelines(trap)
        blamed = [first + index for index, line in enumerate(source) if "# blamed" in line]
        file = Path(inspect.getsourcefile(trap)).name
        named = {int(line) for line in re.findall(rf"{file}:(\d+)", error.message)}
        # The first three lines are the decorator, the class and `def forward`.
        assert named & set(blamed or range(first + 3, first + len(source))), error.message
        return
    for batch, scale in ((1, 1), (3, 255), (17, 6500), (40, 1e5), (777, 1), (3001, 1), (20_001, 1)):
        assert_matches("model.onnx", model, torch.rand(batch, *trap.shape[1:]) * scale)
