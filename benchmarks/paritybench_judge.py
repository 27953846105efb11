"""Compares a written file with the module. It shares no code with onnxport, and reads no record."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from paritybench_cases import Arrays, Case, Trial

RELATIVE = 1e-4
"""Allowed error, as a fraction of the largest element of the output."""
ABSOLUTE = 1e-6
NOISE_FACTOR = 16
"""How many times the module's own rounding noise is allowed on top of those."""
NUDGE, NUDGED_RUNS = 2.0**-22, 6
DOES_NOT_LOAD = "the file does not load"


def fault(case: Case, trials: list[Trial], path: Path) -> str | None:
    """Where the file first differs from the module, or None."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        return f"{DOES_NOT_LOAD}: {_ending(error)}"
    # An exporter may drop an input that is not used, or rename one that is also an output.
    indices = {
        value.name: case.names.index(value.name) if value.name in case.names else index
        for index, value in enumerate(session.get_inputs())
    }
    for trial in trials:
        try:
            actual = session.run(None, {name: trial.inputs[i] for name, i in indices.items()})
        except Exception as error:
            return f"{trial.label}: the file fails: {_ending(error)}"
        if problem := _difference(case, trial, actual):
            return f"{trial.label}: {problem}"
    return None


def _ending(error: Exception) -> str:
    return " ".join(str(error).split())[-160:]


def _difference(case: Case, trial: Trial, actual: Arrays) -> str | None:
    if len(actual) != len(trial.outputs):
        return f"{len(actual)} outputs, not {len(trial.outputs)}"
    reruns: list[Arrays] | None = None
    for index, (wanted, got) in enumerate(zip(trial.outputs, actual, strict=True)):
        if not (problem := _mismatch(wanted, np.asarray(got), [])):
            continue
        reruns = list(_reruns(case, trial)) if reruns is None else reruns
        if problem := _mismatch(wanted, np.asarray(got), [rerun[index] for rerun in reruns]):
            return f"output {index} has {problem}"
    return None


def _mismatch(wanted: np.ndarray, got: np.ndarray, reruns: Arrays) -> str | None:
    """`reruns` are the module's other answers, which differ from `wanted` by rounding alone."""
    if any(rerun.shape != wanted.shape for rerun in reruns):
        return None  # Rounding decides even how many elements there are.
    if got.shape != wanted.shape:
        return f"shape {got.shape}, not {wanted.shape}"
    if wanted.dtype.kind == "f":
        exact = wanted.astype(np.float64)
        noise = max((np.abs(rerun - exact).max(initial=0) for rerun in reruns), default=0)
        allowed = RELATIVE * np.abs(exact).max(initial=0) + ABSOLUTE + NOISE_FACTOR * noise
        wrong = ~(np.abs(got - exact) <= allowed)
    else:
        wrong = got != wanted
        for rerun in reruns:
            wrong &= rerun == wanted
    if not wrong.any():
        return None
    return f"{got[wrong][0]}, not {wanted[wrong][0]}, and {wrong.sum() - 1} more of {wrong.size}"


def _reruns(case: Case, trial: Trial) -> Iterator[Arrays]:
    """The module's answers in float64, and with the last digits of inputs and weights changed."""
    with suppress(Exception):  # Not every module can be copied.
        doubles = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in trial.inputs]
        if precise := copy.deepcopy(case).double().answer(doubles):
            yield precise

    generator = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        return np.asarray(array * (1 + NUDGE * generator.standard_normal(array.shape)), array.dtype)

    weights = [(weight, weight.data) for weight in case.parameters()]
    for _ in range(NUDGED_RUNS):
        for weight, original in weights:
            weight.data = torch.from_numpy(nudged(original.numpy()))
        answer = case.answer([nudged(array) for array in trial.inputs])
        for weight, original in weights:
            weight.data = original
        if answer:
            yield answer
