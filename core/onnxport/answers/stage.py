"""The stage that checks the answers: on which files, and what the record says about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from onnxport._runner import errors, network, pipeline
from onnxport._support import context
from onnxport.answers.comparison import Differs, FileComparison
from onnxport.answers.distance import is_empty
from onnxport.building.inputs.samples import Sample
from onnxport.building.model.randomness import seeded
from onnxport.building.prepared import PreparedModel
from onnxport.building.steps.assembly import FileSteps, network_for
from onnxport.errors import OnnxportError, VerificationError
from onnxport.result import AnswerCheck, Result
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Reference

_MAX_FILES = 32
"""A fault in a step shows on almost any file, and calibration may bring hundreds."""


def raw_files(samples: Sequence[Sample], steps: pipeline.Pipeline) -> dict[Path, str]:
    """Those that the steps can read, each with its label."""
    return {
        s.file: s.label for s in samples if s.file and steps.can_prepare and steps.takes(s.file)
    }


@contextmanager
def running(runtime: Runtime, path: Path, calls: network.Network) -> Iterator[network.Network]:
    with active(runtime, path):
        yield replace(calls, infer=lambda feed: runtime.infer(feed)[: len(calls.outputs)])


def with_answers(
    result: Result,
    path: Path,
    steps: FileSteps | None,
    model: PreparedModel,
    samples: Sequence[Sample],
    runtime: Runtime,
) -> tuple[Result, VerificationError | None]:
    """The result with what was checked, and the error if an answer is not the framework's."""
    if steps is None:
        return result, None
    try:
        check = _check(path, steps, model, samples, result, runtime)
    except VerificationError as error:
        return replace(result, verified=False), error
    verification = result.verification and replace(result.verification, caveats=context.caveats())
    return replace(result, answers=check, verification=verification), None


def _check(
    path: Path,
    steps: FileSteps,
    model: PreparedModel,
    samples: Sequence[Sample],
    result: Result,
    runtime: Runtime,
) -> AnswerCheck:
    files = raw_files(samples, steps.pipeline)
    if reason := _why_not(steps, model, result, has_files=bool(files)):
        return AnswerCheck(raw_files=len(files), not_checked=reason)
    assert result.verification is not None
    noise = result.verification.largest_absolute_error
    from_bytes = model.plan.converted.get(next(iter(model.plan.described.inputs)))
    picks = np.unique(np.linspace(0, len(files) - 1, _MAX_FILES).astype(int))
    checked, tied, empty, reasons = 0, 0, 0, list[str]()
    with running(runtime, path, network_for(model.plan, model.output_names)) as calls:
        for number, (file, label) in enumerate((list(files.items())[i] for i in picks), 1):
            context.progress(f"Comparing answers with the framework ({number} of {len(picks)})")
            try:
                comparison = FileComparison(
                    steps.pipeline, _reference(model, file), noise, from_bytes
                )
                _compare(comparison, file, label, calls)
            except _NotChecked as reason:
                reasons.append(f"for {label}, {reason}")
                continue
            checked, tied = checked + 1, tied + comparison.is_tied
            empty += is_empty(comparison.reference.answer)
    if checked and empty == checked:
        context.caveat("The framework found nothing in any sample, so the last step is unproven.")
    if reasons:
        context.caveat(f"The answers to {len(reasons)} files were not checked: {reasons[0]}.")
    only = (
        "only the inputs were compared, since a step is missing" if steps.pipeline.missing else ""
    )
    return AnswerCheck(
        checked=0 if only else checked,
        raw_files=len(files),
        tied=tied,
        not_checked=(only if checked else reasons[0]),
    )


class _NotChecked(Exception):
    """The message is why one file says nothing about the steps."""


def _why_not(steps: FileSteps, model: PreparedModel, result: Result, has_files: bool) -> str:
    if result.verification is None:
        return "--no-verify was given"
    if not steps.pipeline.can_prepare:
        return f"no step can express {steps.pipeline.missing[0].name}"
    if model.infer_with_framework is None:
        return "the plugin has no inference of its own to compare with"
    return steps.unlike_framework or ("" if has_files else "--samples has no raw files")


def _reference(model: PreparedModel, file: Path) -> Reference:
    assert model.infer_with_framework is not None
    model.snapshot.restore()
    try:
        with torch.no_grad(), seeded(model.seed):
            reference = model.infer_with_framework(file)
    except OnnxportError as error:
        raise _NotChecked(f"the framework's inference failed ({error.message})") from error
    finally:
        model.snapshot.restore()
    if reference is None:
        raise _NotChecked("the plugin gives no answer of the framework")
    return reference


def _compare(comparison: FileComparison, file: Path, label: str, calls: network.Network) -> None:
    if not (comparison.reference.answer or comparison.steps.missing):
        raise _NotChecked("the plugin gives an empty answer")
    try:
        comparison.run(file, calls)
    except errors.BadModel as error:
        raise _NotChecked(str(error).removesuffix(".")) from error
    except (Differs, errors.BadFile) as error:
        if isinstance(error.__cause__, errors.DoesNotFit):
            raise _NotChecked(str(error.__cause__)) from error
        raise VerificationError(
            f"On {label}, the file's steps do not give the framework's own answer. {error}.",
            "The graph itself is right. The steps are the plugin's, so report this to its author.",
        ) from error
    if comparison.reference.caveat:
        context.caveat(comparison.reference.caveat)
    if comparison.decodes_otherwise:
        context.caveat(
            "The runner's decoder and the framework's give slightly other pixels for some "
            "videos. Those were compared from the framework's frames on."
        )
    if comparison.is_undecided:
        raise _NotChecked("rounding alone changes the answer")
