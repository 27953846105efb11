"""One export, from the options to a finished file. `export_model` is the list of its stages."""

from __future__ import annotations

import gc
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport._support.this_process import release_free_memory
from onnxport.building.prepared import PreparedModel, prepare_model
from onnxport.building.weights.tracking import origin_of_weights
from onnxport.errors import InputError, Mismatch, OnnxportError
from onnxport.exporting.jobs import ExportJobs
from onnxport.exporting.strategies import (
    Constraints,
    why_not_the_cheapest,
    why_opset_is_out_of_reach,
)
from onnxport.fusing import stage as fusing
from onnxport.graph import store
from onnxport.optimizing import passes
from onnxport.options import Options, is_html
from onnxport.pipeline import parts, preflight
from onnxport.pipeline.attempts import Attempt, FileMaker, Strategy
from onnxport.pipeline.check import Checker, CheckResult, probe
from onnxport.pipeline.outputs import write_outputs
from onnxport.pipeline.refusal import refusal, tracing_strategy
from onnxport.pipeline.run_setup import Conclusion, RunSetup
from onnxport.pipeline.sampling import Samples, gather_samples
from onnxport.pipeline.search import History, search
from onnxport.pipeline.state import with_state_lifted
from onnxport.precision.language.selection import is_judged_on_texts
from onnxport.runtimes.protocol import CannotLoad
from onnxport.targeting.settings import fitted_to
from onnxport.verifying.pictures import draw_outputs

if TYPE_CHECKING:
    from onnxport.precision.search import Approximated


def export(setup: RunSetup) -> Conclusion:
    """Export a model and write it, as one file or as a set of parts."""
    if setup.host.parts and setup.options.data:
        raise InputError(
            "--data is not for a model of several parts, since the gate judges each alone.",
            "Drop it, and compare the finished folders with onnxport eval.",
        )
    if setup.host.parts:
        return parts.export_each(setup, export_model)
    conclusion = export_model(setup)
    if setup.trial:
        return conclusion
    try:
        return write_outputs(conclusion, setup.options.output_path(), setup.host, setup.options)
    except OnnxportError as error:
        return replace(conclusion, error=error)


def export_model(setup: RunSetup) -> Conclusion:
    """Build, export and verify the model, without writing the file."""
    setup = replace(setup, options=fitted_to(setup.targets, setup.options))
    conclusion, options = _with_the_model(setup), setup.options
    if options.precision == "fp32" or conclusion.error or conclusion.result.approximation:
        return conclusion
    # A language model is judged against its float32 file, so the model's memory is free by now.
    from onnxport.precision.language.search import approximate_language_model

    gc.collect()
    release_free_memory()
    assert conclusion.file
    targets = dict(zip(setup.targets, conclusion.result.targets, strict=True))
    try:
        found = approximate_language_model(conclusion.file, conclusion.result, options, targets)
    except OnnxportError as error:
        return replace(conclusion, file=None, error=error)
    return _approximated(conclusion, found)


def _with_the_model(setup: RunSetup) -> Conclusion:
    options, arrays = setup.options, ArrayStore(setup.folder)
    with prepare_model(setup.host, options) as model:  # build_model, make_dummy_inputs
        steps = model.steps.pipeline if model.steps else None
        if options.end_to_end:
            # Only this option pays for the import.
            from onnxport.pipeline import end_to_end

            end_to_end.require_possible(steps, options)
        on_texts = is_judged_on_texts(options, steps, model.network)
        if options.data and on_texts:
            raise InputError(
                "A language model is gated on its perplexity, and needs no labels.",
                "Give the texts as --samples in place of --data, and a limit as --max-perplexity.",
            )
        # That gate cuts a corpus up itself, whose lines may be too many and too long for probes.
        taken = options.model_copy(update={"samples": None, "held_out": None} if on_texts else {})
        samples = gather_samples(model, taken, arrays, setup.upstream)
        has_samples = samples.given or samples.held_out
        if options.precision != "fp32" and not (options.measure or has_samples):
            from onnxport.precision.detection_gate import require_samples

            require_samples(steps)
        preflight.require_no_input_overwritten(options, writes_model=True)
        stages = partial(_export, setup, arrays, on_texts)
        return with_state_lifted(stages, model, samples, arrays, setup)


def _export(
    setup: RunSetup, arrays: ArrayStore, on_texts: bool, model: PreparedModel, samples: Samples
) -> Conclusion:
    options, folder = setup.options, Path(tempfile.mkdtemp(dir=setup.folder))
    newest_opset = min((target.info.newest_opset for target in setup.targets), default=None)
    constraints = Constraints.from_options(options, newest_opset)
    likeliest = constraints.untried(constraints.strategies())[0]
    # The error for an operator that is forbidden, or that a target lacks, names its line.
    with_sources = bool(options.forbid_op or setup.targets)
    with ExportJobs(model, likeliest, folder, with_sources) as jobs:
        history = History(probe(setup, samples.all, arrays, model), constraints, setup.trial)
        maker = FileMaker(jobs, _skipped_passes(options, on_texts), options.output_path())
        # For each strategy: patch_for_export, export, optimize, post_process, verify,
        # check targets, check answers.
        search(history, maker.attempt, setup.retries)
        context.adopt(history.checker.notes)
        if (good := history.good) is None:
            return _refused(history, maker, options)
    assert good.outcome
    conclusion = _concluded(good, None, constraints, options)
    try:
        if options.precision != "fp32" and not on_texts:
            found = _search(conclusion, good.outcome, history.checker, samples, setup)
            conclusion = _approximated(conclusion, found)
    except OnnxportError as error:
        return replace(conclusion, file=None, error=error)
    passed_on = samples.for_next_part(good.outcome.candidate.file.path, history.checker.prober)
    conclusion = replace(_with_pictures(conclusion, good, options), for_next_part=passed_on)
    if options.end_to_end and not conclusion.error:
        from onnxport.pipeline import end_to_end

        return end_to_end.wrap(conclusion, samples.all, setup)
    return conclusion


def _skipped_passes(options: Options, on_texts: bool) -> frozenset[str]:
    skipped = set() if options.optimize else set(passes.PASSES)
    if not fusing.is_wanted(options):
        skipped.add(fusing.NAME)
    if options.precision == "int8" and not on_texts:
        # The quantizer needs each layer's own weight, and gives each its own scales.
        skipped.add(passes.SHARING)
    return frozenset(skipped)


def _refused(history: History, maker: FileMaker, options: Options) -> Conclusion:
    error, best = refusal(history)
    has_file = bool(best and best.outcome)
    if options.keep_failed and not has_file and history.checker.baseline.analysis.leaks:
        # This is the file that the analysis ruled out, for a user who wants to see it anyway.
        tracing = tracing_strategy(history.constraints)
        best = maker.attempt(Strategy(history.checker, tracing)) if tracing else None
    elif has_file and not options.keep_failed and isinstance(error, Mismatch | CannotLoad):
        # The error's own advice goes last, since it may end in a flag that is meant to be copied.
        error.fix = f"To look at the file, pass --keep-failed PATH.\n{error.fix}".strip()
    if best and best.outcome:
        return _with_pictures(_concluded(best, error, history.constraints, options), best, options)
    if options.keep_failed:
        context.notice("No file was exported, so --keep-failed has none to keep.")
    return Conclusion.failed(history.checker.plugin, error)


def _concluded(
    attempt: Attempt, error: OnnxportError | None, constraints: Constraints, options: Options
) -> Conclusion:
    """Describe an attempt's file, and tell the user what that attempt had to say."""
    outcome, strategy = attempt.outcome, attempt.strategy
    assert outcome and strategy.graph
    context.adopt(attempt.notes)
    repairs = [*([] if error else _beyond_a_plain_export(attempt, constraints)), *attempt.repairs]
    described = strategy.checker.describe(outcome)
    result = replace(
        described,
        verified=described.verified and not error,
        exporter=strategy.export.exporter.name,
        repairs=repairs,
        nodes_before=len(strategy.graph.sources),
        options=options._as_given(),
        weights=origin_of_weights(options),
    )
    return Conclusion(result, outcome.candidate.file, error)


def _beyond_a_plain_export(attempt: Attempt, constraints: Constraints) -> list[str]:
    export, leaks = attempt.strategy.export, attempt.strategy.checker.baseline.analysis.leaks
    done: list[str] = []
    if not constraints.is_exporter_required:
        frozen_at = leaks[0].location.short if leaks and not export.branches else None
        done += filter(None, [why_not_the_cheapest(export.exporter, frozen_at)])
    if export.opset != constraints.opset:
        done.append(f"raised the opset to {export.opset}")
        why = why_opset_is_out_of_reach(constraints.opset)
        context.notice(f"The file has opset {export.opset}, not {constraints.opset}. {why}".strip())
    if attempt.rewrites:
        done.append(f"rewrote {', '.join(attempt.rewrites)}")
    return done


def _search(
    exact: Conclusion, outcome: CheckResult, checker: Checker, samples: Samples, setup: RunSetup
) -> Approximated:
    # A run at float32 should not pay for these imports.
    from onnxport.precision.search import approximate

    assert exact.file and outcome.check
    release_free_memory()
    return approximate(
        exact.file,
        checker.prober,
        outcome.candidate.baseline,
        outcome.check.paths,
        samples.given,
        samples.held_out,
        samples.data,
        setup.options,
        dict(zip(setup.targets, exact.result.targets, strict=True)),
    )


def _approximated(exact: Conclusion, found: Approximated) -> Conclusion:
    from onnxport.precision.missed import missed_gate

    assert exact.result.verification
    result = replace(
        exact.result,
        verified=False,
        verification=replace(exact.result.verification, caveats=context.caveats()),
        approximation=found.approximation,
        targets=found.targets,
    )
    if found.file is None:
        return Conclusion(result, error=missed_gate(found.approximation))
    return Conclusion(replace(result, nodes_after=len(store.nodes(found.file.graph()))), found.file)


def _with_pictures(conclusion: Conclusion, attempt: Attempt, options: Options) -> Conclusion:
    check = attempt.outcome and attempt.outcome.check
    if not (conclusion.file and check and options.report and is_html(options.report)):
        return conclusion
    return replace(conclusion, pictures=draw_outputs(check, conclusion.file.path))
