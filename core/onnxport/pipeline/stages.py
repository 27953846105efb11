"""One export, from the options to a finished file. `export_model` is the list of its stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxport._support import context
from onnxport._support.array_store import ArrayStore
from onnxport.answers.stage import with_answers
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel, prepare_model
from onnxport.building.upstream import Upstream
from onnxport.building.weights.tracking import origin_of_weights
from onnxport.errors import OnnxportError, Suggestion
from onnxport.exporting.jobs import ExportJobs
from onnxport.graph import store
from onnxport.host.host import Host
from onnxport.options import Options, is_html
from onnxport.pipeline import preflight
from onnxport.pipeline.attempts import ExportSearch
from onnxport.pipeline.candidates import Candidate
from onnxport.pipeline.conclusion import Conclusion
from onnxport.pipeline.sampling import Samples, gather_samples
from onnxport.probing.baseline import Baseline, probe_model, probe_shapes_only
from onnxport.probing.exact_values import with_exact_values
from onnxport.probing.faint_signals import with_larger_inputs
from onnxport.probing.soundness import IgnoresInput
from onnxport.probing.value_ranges import with_stable_ranges
from onnxport.result import Result
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.targeting.settings import fitted_to
from onnxport.verifying.check import CheckedPath
from onnxport.verifying.explain.pictures import draw_outputs
from onnxport.verifying.summary import describe_file


def export_model(
    host: Host,
    options: Options,
    targets: Sequence[TargetProcess],
    folder: Path,
    trial: Suggestion | None = None,
    upstream: Upstream | None = None,
) -> Conclusion:
    """All but the writing. The `trial` of a suggestion ends at the float32 file.

    `folder` is for temporary files.
    """
    arrays, options = ArrayStore(folder), fitted_to(targets, options)
    with prepare_model(host, options) as model:  # build_model, make_dummy_inputs
        samples = gather_samples(model, options, arrays, upstream)
        preflight.require_no_input_overwritten(options, writes_model=True)
        export = partial(_probe_and_export, samples.all, options, targets, arrays, trial)
        try:
            baseline, candidate = export(model, folder)
        except IgnoresInput as constant:
            if not (
                moving := with_larger_inputs(model) or with_exact_values(model, constant.sought)
            ):
                raise
            model, folder = moving, folder / "moving"
            baseline, candidate = export(model, folder)
        if candidate.is_model_too_noisy and (stable := with_stable_ranges(model, samples.all)):
            model, folder = stable, folder / "stable"
            baseline, candidate = export(model, folder)
        file = candidate.file
        passed_on = samples.for_next_part(file.path, model, baseline) if file else None
        if trial:
            plugin = host.adapter.name
            return Conclusion(Result(plugin), error=candidate.error, for_next_part=passed_on)
        conclusion = _describe(host.adapter.name, candidate, model, baseline, options)
        try:
            if not conclusion.error:
                conclusion = _with_answers_checked(conclusion, model, samples, upstream, options)
            if options.precision != "fp32" and not conclusion.error:
                paths = candidate.check.paths if candidate.check else ()
                conclusion = _approximate(
                    conclusion, model, baseline, paths, samples, options, targets
                )
            return replace(_with_pictures(conclusion, candidate, options), for_next_part=passed_on)
        except OnnxportError as error:
            return replace(conclusion, file=None, error=error)


def _probe_and_export(
    samples: list[Sample],
    options: Options,
    targets: Sequence[TargetProcess],
    arrays: ArrayStore,
    trial: Suggestion | None,
    model: PreparedModel,
    folder: Path,
) -> tuple[Baseline, Candidate]:
    with ExportJobs(model, options, folder) as jobs:
        if options.verify:
            baseline = probe_model(model, samples, options, arrays)
        else:
            baseline = probe_shapes_only(model, arrays)
        # For each strategy: patch_for_export, export, optimize, post_process, verify,
        # check targets.
        return baseline, ExportSearch(model, baseline, jobs, options, targets, trial).run()


def _describe(
    plugin: str, candidate: Candidate, model: PreparedModel, baseline: Baseline, options: Options
) -> Conclusion:
    if candidate.file is None:
        return Conclusion.failed(plugin, candidate.error)
    result = replace(
        describe_file(plugin, candidate.file.graph(), baseline, candidate.check, model.measure),
        targets=list(candidate.targets),
        verified=options.verify and candidate.error is None,
        exporter=candidate.exporter,
        repairs=list(candidate.repairs),
        nodes_before=candidate.nodes_before,
        options=options._as_given(),
        weights=origin_of_weights(options),
    )
    return Conclusion(result, candidate.file, candidate.error)


def _with_answers_checked(
    exact: Conclusion,
    model: PreparedModel,
    samples: Samples,
    upstream: Upstream | None,
    options: Options,
) -> Conclusion:
    assert exact.file is not None
    runtime = OnnxRuntime.from_options(options)
    result, error = with_answers(
        exact.result, exact.file.path, model.steps, model, samples.all, runtime, upstream
    )
    return replace(exact, result=result, error=error)


def _approximate(
    exact: Conclusion,
    model: PreparedModel,
    baseline: Baseline,
    paths: Sequence[CheckedPath],
    samples: Samples,
    options: Options,
    targets: Sequence[TargetProcess],
) -> Conclusion:
    # These import ONNX Runtime's quantizers, which a run at float32 should not pay for.
    from onnxport.precision.missed import missed_gate
    from onnxport.precision.search import approximate

    assert exact.file is not None and exact.result.verification is not None
    checks = dict(zip(targets, exact.result.targets, strict=True))
    found = approximate(
        exact.file, model, baseline, paths, samples.given, samples.held_out, options, checks
    )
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


def _with_pictures(conclusion: Conclusion, candidate: Candidate, options: Options) -> Conclusion:
    if not (conclusion.file and candidate.check and options.report and is_html(options.report)):
        return conclusion
    return replace(conclusion, pictures=draw_outputs(candidate.check, conclusion.file.path))
