"""Exports a trap, and judges the outcome without onnxport's verifier.

Each outcome is held to the trap's row in verdicts.tsv, or in verdicts_without_torchscript.tsv.
A row has the name, then "verified" with the exporter and the most nodes, or else the kind of error.
A new trap needs a row in both files, and a trap that gets better needs its row changed.
"""

import inspect
import re
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import verdicts

import onnxport
from helpers import assert_matches, export
from onnxport import Axis, Input
from onnxport.pipeline import advice
from traps import comparison, harmless_values

# An exact comparison cannot judge these, since their results depend on ties.
FULL_OF_TIES = (comparison.TiedTopK, comparison.RoundsToIntegers)

# The rows were recorded with these releases. Others write other nodes, so theirs are not counted.
RECORDED_WITH = {"torch": "2.16", "onnxscript": "0.7", "onnxsim": "0.8", "onnxoptimizer": "0.4"}
COUNTS_NODES = all(version(name).startswith(f"{known}.") for name, known in RECORDED_WITH.items())
IS_OLDER_TORCH = torch.__version__ < RECORDED_WITH["torch"]


def each(traps):
    return pytest.mark.parametrize("trap", traps, ids=lambda trap: trap.__name__)


def export_trap(model, **options):
    return export(model, Input((Axis("batch"), *model.shape[1:])), **options)


def recorded_verdict(trap):
    can_trace = hasattr(torch._C, "_create_graph_by_tracing")
    name = "verdicts.tsv" if can_trace else "verdicts_without_torchscript.tsv"
    return verdicts.read(Path(__file__).with_name(name))[trap.__name__]


def assert_as_recorded(trap, outcome):
    """Assert that a result or an error is the one in the trap's row."""
    recorded = recorded_verdict(trap)
    # An older dynamo captures and translates less, so it may refuse more, or in another way.
    if IS_OLDER_TORCH and recorded.exporter != "torchscript":
        return
    if isinstance(outcome, onnxport.OnnxportError):
        assert type(outcome).__name__ == recorded.verdict, outcome
        return
    assert (outcome.status, outcome.exporter) == (recorded.verdict, recorded.exporter)
    if COUNTS_NODES:
        assert outcome.nodes_after <= recorded.nodes


def assert_exported_and_right(trap):
    model = trap()
    result = export_trap(model)
    assert result.verified
    assert_as_recorded(trap, result)
    assert result.inputs[0].shape[0] == "batch"
    if trap in FULL_OF_TIES:
        assert result.verification.ties
        return result
    largest = 1 if trap is harmless_values.NeedsUnitRange else 255
    for batch, scale in ((1, 1), (5, largest), (41, 0.5)):
        values = torch.rand(batch, *trap.shape[1:]) * scale
        # A trap with `torch.compile` would otherwise run a C++ compiler for each size.
        with torch.compiler.set_stance("force_eager"):
            assert_matches("model.onnx", model, values, tolerance=1e-3)
    return result


def assert_right_or_refused(trap):
    """Assert that the trap is right, or refused with the line to blame, whichever its row says."""
    model = trap()
    try:
        # Only the verdict and the blame are judged here, and each cure would be exported again.
        with patch.object(advice, "_MAX_TRIALS", 0):
            result = export_trap(model)
    except onnxport.OnnxportError as error:
        assert_as_recorded(trap, error)
        assert error.exit_code == 1
        assert not Path("model.onnx").exists()
        _assert_blames_its_line(trap, error)
        return
    assert_as_recorded(trap, result)
    for batch, scale in ((1, 1), (3, 255), (17, 6500), (40, 1e5), (777, 1), (3001, 1), (20_001, 1)):
        assert_matches("model.onnx", model, torch.rand(batch, *trap.shape[1:]) * scale)


def _assert_blames_its_line(trap, error):
    source, first = inspect.getsourcelines(trap)
    blamed = [first + index for index, line in enumerate(source) if "# blamed" in line]
    file = Path(inspect.getsourcefile(trap)).name
    named = {int(line) for line in re.findall(rf"{file}:(\d+)", error.message)}
    # The first three lines are the decorator, the class and `def forward`.
    assert named & set(blamed or range(first + 3, first + len(source))), error.message
