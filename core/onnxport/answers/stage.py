"""The stage that checks the answers: on which files, and what the record says about it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from onnxport._runner import adjusting, errors, network, pipeline, state
from onnxport._support import context
from onnxport.answers.comparison import FileComparison
from onnxport.answers.distance import Differs, is_empty
from onnxport.answers.generated import MOST_TEXTS, write_raw_files
from onnxport.answers.tokens import GenerationCheck, require_same_tokens, write_hard_texts
from onnxport.building.inputs.samples import Sample, each_text_as_a_file
from onnxport.building.model.inference import seeded
from onnxport.building.prepared import PreparedModel
from onnxport.building.steps import FileSteps
from onnxport.building.upstream import Upstream
from onnxport.errors import OnnxportError, VerificationError
from onnxport.result import AnswerCheck
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Feed, Reference

_MAX_FILES = 32
"""A fault in a step shows on almost any file, and calibration may bring hundreds."""
_FILES_WITH_VARIANTS = 3
_MOSTLY = 0.5
_OUT_OF_RANGE = "the size is one that the file does not take"
_BLANK = 1e-5
"""Scaling an even image by its own statistics leaves only rounding, which no two programs share."""


def raw_files(samples: Sequence[Sample], steps: pipeline.Pipeline) -> dict[Path, str]:
    """Return the samples' files that the steps can read, each with its label."""
    return {
        s.file: s.label for s in samples if s.file and steps.can_prepare and steps.takes(s.file)
    }


@contextmanager
def running(runtime: Runtime, path: Path, calls: network.Network) -> Iterator[network.Network]:
    """Load the file in the runtime, and yield a network that calls it."""
    with active(runtime, path):
        whole = replace(
            calls,
            infer=lambda feed: runtime.infer(feed)[: len(calls.outputs)],
            session=runtime.session if isinstance(runtime, OnnxRuntime) else None,
        )
        yield state.on_first_calls(whole)


def check_answers(
    path: Path,
    steps: FileSteps | None,
    model: PreparedModel,
    samples: Sequence[Sample],
    runtime: OnnxRuntime,
    upstream: Upstream | None,
    noise: float | None,
) -> AnswerCheck | None:
    """Compare the file's answers on raw files with the framework's, and raise if one differs.

    `noise` is the largest error of the file's outputs, or None if those were not verified.
    """
    if steps is None or (model.is_part and steps.pipeline.steps[-1] is steps.pipeline.inference):
        # A part whose steps end at its outputs has no answer. The part that it feeds has one.
        return None
    with ExitStack() as stack:
        calls = model.network
        if upstream and upstream.feeds(model):
            earlier = running(replace(runtime), upstream.path, upstream.calls)
            calls = replace(calls, upstream=_reusing_last_call(stack.enter_context(earlier)))
        files = raw_files(samples, steps.pipeline)
        if _generates_unprepared(steps.pipeline):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxport-")))
            files = _generated_files(steps.pipeline, folder)
        if noise is None:
            return AnswerCheck(raw_files=len(files), not_checked="--no-verify was given")
        if steps.pipeline.inference.kind == "generate":
            # The runner binds its cache to the session, and that is checked too. The file has
            # already run on all probes without a crash.
            runtime = replace(runtime, is_isolated=False)
        return _check(running(runtime, path, calls), steps, model, files, noise)


def _reusing_last_call(calls: network.Network) -> network.Network:
    """Return a network that does not run again on the inputs of its last call.

    Generation is compared with and without stop tokens, and the encoder's outputs serve both.
    """
    last_feed: Feed | None = None
    last_outputs: Feed = []

    def infer(feed: Feed) -> Feed:
        nonlocal last_feed, last_outputs
        if last_feed is None or not all(map(np.array_equal, feed, last_feed)):
            last_outputs = calls.infer(feed)
            last_feed = [array.copy() for array in feed]
        return last_outputs

    return replace(calls, infer=infer)


def _generates_unprepared(steps: pipeline.Pipeline) -> bool:
    """Return whether the steps generate tokens, but cannot prepare a raw file.

    Then the tokens are still compared, from the inputs that the framework makes of a file.
    """
    return steps.inference.kind == "generate" and not steps.can_prepare


def _generated_files(steps: pipeline.Pipeline, folder: Path) -> dict[Path, str]:
    write_raw_files(steps.steps[0].to_dict(), folder)
    files = sorted(folder.iterdir())
    if steps.takes_text:
        files = [own for file in files for _, own in each_text_as_a_file(file, folder)]
    return {file: f"generated file {number}" for number, file in enumerate(files, 1)}


def _check(
    loading: AbstractContextManager[network.Network],
    steps: FileSteps,
    model: PreparedModel,
    files: dict[Path, str],
    noise: float,
) -> AnswerCheck:
    if reason := _why_not(steps, model, has_files=bool(files)):
        return AnswerCheck(raw_files=len(files), not_checked=reason)
    from_bytes = model.plan.converted.get(next(iter(model.plan.described.inputs)))
    picks = _picked(list(files), steps.pipeline)
    # Only small facts are kept of each file, since a reference may hold a whole volume.
    tied_shares, caveats, reasons, has_findings = list[float](), list[str](), list[str](), False
    details, varied = list[str](), 0
    with loading as calls:
        generation = GenerationCheck(steps.pipeline, calls, noise)
        for number, file in enumerate(picks, 1):
            label = files[file]
            context.progress(f"Comparing answers with the framework ({number} of {len(picks)})")
            try:
                reference = _reference(model, file)
                comparison = FileComparison(steps.pipeline, reference, noise, from_bytes)
                _compare(comparison, file, label, calls, generation)
            except _NotChecked as why:
                reasons.append(str(why))
                details.append(f"The first is {label}{why.detail}.")
                continue
            if reference.variants and varied < _FILES_WITH_VARIANTS:
                varied += 1
                has_findings |= _compare_variants(comparison, file, label, calls, generation)
            tied_shares.append(comparison.tied_share)
            caveats += filter(None, [reference.caveat])
            has_findings |= not is_empty(reference.answer)
        if generation.has_run:
            caveats += filter(None, [_compare_in_a_batch(generation)])
    if tied_shares:
        _compare_tokens(steps.pipeline, model)

    if reasons:
        text = f"The answers to {len(reasons)} files were not checked: {reasons[0]}."
        context.caveat(text, details[0])
    if not tied_shares:
        return AnswerCheck(raw_files=len(files), not_checked=reasons[0])
    if steps.pipeline.missing:
        what = f"{generation.compared} generated tokens" if generation.has_run else "the inputs"
        return AnswerCheck(
            raw_files=len(files),
            caveats=caveats if generation.has_run else [],
            not_checked=f"only {what} were compared, since a step is missing",
            tokens=generation.compared,
        )
    if not has_findings:
        caveats.append("The framework found nothing in any sample, so the last step is unproven.")
    return AnswerCheck(
        checked=len(tied_shares),
        raw_files=len(files),
        tied=sum(map(bool, tied_shares)),
        tied_share=max(tied_shares),
        caveats=list(dict.fromkeys(caveats)),
        tokens=generation.compared,
    )


def _picked(files: list[Path], steps: pipeline.Pipeline) -> list[Path]:
    """Choose the files to compare, spread evenly.

    Of texts, the last are all taken, since the generated ones come last.
    """
    spread = np.linspace(0, len(files) - 1, _MAX_FILES).astype(int)
    last = files[-MOST_TEXTS:] if steps.takes_text else []
    return list(dict.fromkeys([*(files[index] for index in spread), *last]))


def _compare_tokens(steps: pipeline.Pipeline, model: PreparedModel) -> None:
    with tempfile.TemporaryDirectory(prefix="onnxport-") as folder:
        for label, file in write_hard_texts(steps, Path(folder)):
            try:
                require_same_tokens(steps, file, partial(_reference, model))
            except _NotChecked as why:
                context.caveat(f"The tokens of {label} were not checked: {why}.")
            except Differs as error:
                raise _other_answer(label, error) from error


def _compare_in_a_batch(generation: GenerationCheck) -> str:
    try:
        return generation.run_together()
    except (Differs, errors.BadFile) as error:
        raise VerificationError(
            f"In a padded batch, the file does not generate what the framework does: {error}.",
            "Alone it does. So fix the batch at 1, with --dynamic batch,1..1",
        ) from error


class _NotChecked(Exception):
    """One raw file says nothing about the steps. The message is why, and goes into the record."""

    @property
    def detail(self) -> str:
        """The words of the error behind it, which may name files, and so stay out of the record."""
        cause = self.__cause__
        words = cause.message if isinstance(cause, OnnxportError) else str(cause or "")
        return f": {words.removesuffix('.')}" if words else ""


def _why_not(steps: FileSteps, model: PreparedModel, has_files: bool) -> str:
    """Return why no answer can be checked, or else ""."""
    if not (steps.pipeline.can_prepare or has_files):
        return f"no step can express {steps.pipeline.missing[0].name}"
    if model.infer_with_framework is None:
        return "the plugin has no inference of its own to compare with"
    return steps.unlike_framework or ("" if has_files else "--samples has no raw files")


def _reference(model: PreparedModel, file: Path) -> Reference:
    """Run the framework's own inference on a raw file."""
    assert model.infer_with_framework is not None
    model.snapshot.restore()
    try:
        with torch.no_grad(), seeded(model.seed):
            reference = model.infer_with_framework(file)
    except VerificationError:
        raise
    except OnnxportError as error:
        raise _NotChecked("the framework's inference failed") from error
    finally:
        model.snapshot.restore()
    if reference is None:
        raise _NotChecked("the plugin gives no answer of the framework")
    return reference


def _compare(
    comparison: FileComparison,
    file: Path,
    label: str,
    calls: network.Network,
    generation: GenerationCheck,
) -> None:
    if not (comparison.reference.answer or comparison.steps.missing):
        raise _NotChecked("the plugin gives an empty answer")
    if np.ptp(comparison.reference.inputs) < _BLANK:
        raise _NotChecked("the input is blank")
    try:
        comparison.run(file, calls, generation)
    except errors.BadModel as error:
        raise _NotChecked("the steps cannot be run here") from error
    except errors.DoesNotFit as error:
        raise _NotChecked(_OUT_OF_RANGE) from error
    except (Differs, errors.BadFile) as error:
        if isinstance(error.__cause__, errors.DoesNotFit):
            raise _NotChecked(_OUT_OF_RANGE) from error.__cause__
        raise _other_answer(label, error) from error
    if comparison.tied_share > _MOSTLY:
        raise _NotChecked("rounding alone changes the answer")


def _compare_variants(
    usual: FileComparison,
    file: Path,
    label: str,
    calls: network.Network,
    generation: GenerationCheck,
) -> bool:
    """Compare the answers with each of the other settings that the reference offers.

    Returns whether one that was checked had a finding.
    """
    has_findings = False
    for settings, infer in usual.reference.variants:
        names = ", ".join(settings)
        try:
            steps = pipeline.Pipeline(adjusting.adjusted(usual.steps.steps, settings))
        except errors.BadModel:  # As for a file that is older than the setting.
            context.caveat(f"No answer with {names} was checked, since the file refuses that.")
            continue
        try:
            comparison = replace(usual, steps=steps, reference=_variant(infer), tied_share=0.0)
            _compare(comparison, file, f"{label} with {dict(settings)}", calls, generation)
            has_findings |= not is_empty(comparison.reference.answer)
        except _NotChecked as why:
            text = f"An answer with {names} was not checked: {why}."
            context.caveat(text, f"It is that to {label}{why.detail}.")
    return has_findings


def _variant(infer: Callable[[], Reference]) -> Reference:
    try:
        with torch.no_grad():
            return infer()
    except Exception as error:
        raise _NotChecked("the framework's inference failed") from error


def _other_answer(label: str, error: Exception) -> VerificationError:
    return VerificationError(
        f"On {label}, the file's steps do not give the framework's own answer. {error}.",
        "The graph itself is right. The steps are the plugin's, so report this to its author.",
    )
