"""Exports a trap, and judges the outcome without onnxport's verifier."""

import inspect
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import onnxport
from helpers import Lambda, assert_matches, export
from onnxport import Axis, Input
from onnxport.pipeline import advice
from traps import comparison, harmless_values, operators

# An exact comparison cannot judge these, since their results depend on ties.
FULL_OF_TIES = (comparison.TiedTopK, comparison.RoundsToIntegers)
USE_FFT = (operators.Spectrum, harmless_values.AssertsAndNeedsDynamo)


def captures_fft_on_a_dynamic_axis():
    """torch 2.6 does not, and the TorchScript exporter has no FFT at all."""
    shapes = (({0: torch.export.Dim.AUTO},),)
    model = Lambda(lambda x: torch.fft.rfft(x).abs())
    try:
        torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=shapes, strict=False)
    except RuntimeError as error:
        assert "_fft_r2c" in str(error)
        return False
    return True


def each(traps):
    return pytest.mark.parametrize("trap", traps, ids=lambda trap: trap.__name__)


def export_trap(model, **options):
    return export(model, Input((Axis("batch"), *model.shape[1:])), **options)


def assert_exported_and_right(trap):
    model = trap()
    if trap in USE_FFT and not captures_fft_on_a_dynamic_axis():
        with pytest.raises(onnxport.ExportError, match="fft"):
            export_trap(model)
        result = export(model, Input((2, *trap.shape[1:])))
        assert_matches("model.onnx", model, torch.rand(2, *trap.shape[1:]), tolerance=1e-3)
        return result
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
