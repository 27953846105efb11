"""`onnxport verify`: the checks of an export, applied to a file that exists already."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from onnxport._runner import errors, pipeline, vocabulary
from onnxport._support import context
from onnxport._support.array_store import ArrayStore
from onnxport._torch.guards import size_guards
from onnxport.answers.stage import with_answers
from onnxport.building.inputs.plan import Plan, size_of
from onnxport.building.model.program import Program
from onnxport.building.prepared import PreparedModel, prepare_model
from onnxport.building.steps.assembly import FileSteps
from onnxport.building.upstream import Upstream
from onnxport.building.weights.tracking import origin_of_weights
from onnxport.errors import InputError, OnnxportError, Suggestion, VerificationError, listing
from onnxport.exporting.jobs import try_capture
from onnxport.graph import interface, metadata, opening, store
from onnxport.host.host import Host
from onnxport.options import Options, is_html
from onnxport.pipeline import preflight
from onnxport.pipeline.conclusion import Conclusion
from onnxport.pipeline.sampling import gather_samples
from onnxport.probing.baseline import Baseline, probe_model
from onnxport.probing.exact_values import with_exact_values
from onnxport.probing.faint_signals import with_larger_inputs
from onnxport.probing.size_guards import probe_past_guards
from onnxport.probing.soundness import IgnoresInput
from onnxport.probing.trace_analysis.leak_error import leak_error, unforced_branch_error
from onnxport.probing.value_ranges import with_stable_ranges
from onnxport.result import AxisInfo, TensorInfo
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.size_analysis.stage import SizeAnalysis, analyse_sizes
from onnxport.spec import Axis
from onnxport.targeting.check import Finding, check_targets
from onnxport.targeting.culprit import find_culprit
from onnxport.targeting.failure import TargetFailed, target_error
from onnxport.verifying.check import FileCheck, require_valid
from onnxport.verifying.explain.mismatch import mismatch_error
from onnxport.verifying.explain.operators import forbidden_operator
from onnxport.verifying.explain.pictures import draw_outputs
from onnxport.verifying.summary import describe_file


def verify_file(
    path: Path,
    host: Host,
    options: Options,
    targets: Sequence[TargetProcess],
    folder: Path,
    upstream: Upstream | None = None,
) -> Conclusion:
    """`folder` is for temporary files."""
    graph, arrays = opening.open_file(path), ArrayStore(folder)
    inputs, record = interface.inputs_of(graph), metadata.recorded(graph)
    if record and record.approximation and not options.tolerance:
        raise VerificationError(
            f"{path} is an {record.approximation.precision} approximation, and cannot be verified.",
            "onnxport inspect shows the gate that it passed.",
        )
    ranges = record.axes if record else []
    with prepare_model(
        host, options, lambda plan: _adapted(plan, inputs, ranges, options)
    ) as whole:
        model = whole if options.outputs else _without_absent_cache(whole, graph)
        gathered = gather_samples(model, options, arrays, upstream)
        samples = gathered.all
        preflight.require_no_input_overwritten(options, writes_model=False)
        _require_order(graph, model.output_names)
        try:
            baseline = probe_model(model, samples, options, arrays)
        except IgnoresInput as constant:
            if not (
                moving := with_larger_inputs(model) or with_exact_values(model, constant.sought)
            ):
                raise
            model, baseline = moving, probe_model(moving, samples, options, arrays)
        check, sizes, error = _check_file(path, graph, model, baseline, options)
        if check.is_model_too_noisy and (stable := with_stable_ranges(model, samples)):
            baseline = probe_model(stable, samples, options, arrays)
            check, sizes, error = _check_file(path, graph, stable, baseline, options)
        result = describe_file(host.adapter.name, graph, baseline, check, model.measure)
        if error is None:
            runtime, steps = OnnxRuntime.from_options(options), _recorded_steps(graph, model)
            result, error = with_answers(result, path, steps, model, samples, runtime, upstream)
        if error is None and targets:
            copy = store.save(store.load(path), folder / "targets" / "file.onnx")
            findings = check_targets(targets, check, sizes, copy)
            result = replace(result, targets=[finding.result for finding in findings])
            error = _target_error(findings, check, copy)
        pictures = draw_outputs(check, path) if options.report and is_html(options.report) else []
        passed_on = gathered.for_next_part(path, model, baseline)
    result = replace(
        result, size_bytes=store.size_of(path, graph), weights=origin_of_weights(options)
    )
    if error is None:
        result = replace(result, path=path, verified=True)
    return Conclusion(result, error=error, pictures=pictures, for_next_part=passed_on)


def _target_error(findings: list[Finding], check: FileCheck, copy: Path) -> TargetFailed | None:
    if not (failed := [finding for finding in findings if finding.has_failed]):
        return None
    failures = [(finding, find_culprit(finding, check, copy)) for finding in failed]
    fix = "onnxport run with the same --target rewrites an operator that has another exact form."
    return target_error(failures, {}, fix)


def _recorded_steps(graph: onnx.ModelProto, model: PreparedModel) -> FileSteps | None:
    """The file's own steps are checked, and not those that the plugin would write today."""
    if (text := metadata.facts(graph).get(vocabulary.METADATA_KEY)) is None:
        return None
    try:
        steps = pipeline.Pipeline(vocabulary.parse(vocabulary.entries_of(text)))
    except errors.BadModel as error:
        raise InputError(str(error)) from error
    return FileSteps(steps, model.steps.unlike_framework if model.steps else "")


def _check_file(
    path: Path, graph: onnx.ModelProto, model: PreparedModel, baseline: Baseline, options: Options
) -> tuple[FileCheck, SizeAnalysis, OnnxportError | None]:
    assert baseline.comparison is not None
    require_valid(path)
    order = _input_order(model.plan, interface.inputs_of(graph))
    sizes = analyse_sizes(graph, baseline, order)
    runtime = OnnxRuntime.from_options(options)
    check = FileCheck(path, graph, runtime, baseline.probes, baseline.comparison, order)
    if error := _fault(check, model, baseline, options):
        return check, sizes, error
    try:
        sizes.require_right_as_it_is()
        return replace(check, coverage=sizes.coverage(graph)), sizes, None
    except VerificationError as error:
        return check, sizes, error


def _fault(
    check: FileCheck, model: PreparedModel, baseline: Baseline, options: Options
) -> OnnxportError | None:
    analysis, program = baseline.analysis, None
    needs_guards = analysis.is_eager and bool(model.sizes)
    if (analysis.leaks or needs_guards) and analysis.can_be_captured:
        program = try_capture(model, baseline.example, analysis.harmless_values)
    if needs_guards:
        guards = size_guards(program, model.plan.declared_shapes()) if program else None
        probe_past_guards(baseline.survey, guards)
    if failed := check.first_failure():
        unoptimized = OnnxRuntime.from_options(options, optimizes=False)
        error = mismatch_error(model, baseline, check, failed, None, unoptimized)
        error.suggestions = [
            spelled
            for found in error.suggestions
            for spelled in (found, _by_position(found, model))
        ]
        return error
    # If torch.export takes the model, its leaks only feed arithmetic, and a frozen one would have
    # shown on the probes. But a branch can hide from every probe, and a file does not say whether
    # its maker captured both sides.
    if analysis.leaks and program is None:
        has_if = any(node.op_type == "If" for node in store.nodes(check.onnx_model))
        is_branch = has_if and analysis.may_branch_on_values
        return unforced_branch_error(analysis.leaks) if is_branch else leak_error(analysis.leaks)
    return forbidden_operator(check.onnx_model, options.forbid_op, {})


def _by_position(suggestion: Suggestion, model: PreparedModel) -> Suggestion:
    """`--dynamic` cannot find an axis by a name that only the file gives it."""
    if not suggestion.options.get("dynamic"):
        return suggestion
    places: dict[int | str, str] = {}
    for name, shape in zip(model.plan.names, model.plan.declared_shapes(), strict=True):
        for position, dim in enumerate(shape):
            places.setdefault(dim, f"{name}:{position}")
    dynamic = [f"{places[text.split(',')[0]]}={text}" for text in suggestion.options["dynamic"]]
    return replace(suggestion, options={**suggestion.options, "dynamic": dynamic})


def _input_order(plan: Plan, inputs: list[TensorInfo]) -> list[int]:
    """For each input of the file, the model's input: matched by name, or else in order."""
    if all(info.name in plan.names for info in inputs):
        return [plan.names.index(info.name) for info in inputs]
    if len(inputs) != len(plan.names):
        raise InputError(
            f"The file takes {', '.join(info.name for info in inputs)}, "
            f"and the model takes {', '.join(plan.names)}.",
            "Match them with --input-names.",
        )
    return list(range(len(inputs)))


def _adapted(
    plan: Plan, inputs: list[TensorInfo], ranges: list[AxisInfo], options: Options
) -> Plan:
    """Hold the file to every axis that it declares as free, within the range that it records."""
    declared = dict(zip(_input_order(plan, inputs), inputs, strict=True))
    freed: dict[str, Axis] = {}

    def adapt(index: int, position: int, dim: int | Axis) -> int | Axis:
        shape = declared[index].shape if index in declared else []
        if position >= len(shape):
            return dim
        in_file, is_free = shape[position], isinstance(dim, Axis) and dim.dynamic
        if isinstance(in_file, int):
            if isinstance(dim, Axis) and is_free:
                others = [name for name in plan.axes if name != dim.name]
                fixed = {"static": True, "dynamic": others}
                raise VerificationError(
                    f"The file fixes the axis {dim.name} at {in_file}.",
                    suggestions=[Suggestion("To verify it at that size alone, pass", fixed)],
                )
            return replace(dim, size=in_file) if isinstance(dim, Axis) else dim
        if is_free or options.static:
            return dim
        name = dim.name if isinstance(dim, Axis) else in_file
        if name == "?" or (name in freed and freed[name].size != size_of(dim)):
            name = f"{plan.names[index]}_{position}"
        axis = replace(dim, dynamic=True) if isinstance(dim, Axis) else Axis(name, dim)
        return plan.axes.get(name) or freed.setdefault(name, axis)

    plan = plan.map_dims(adapt)
    for entry in ranges if not options.dynamic else ():
        if axis := plan.axes.get(entry.name):
            limits = {key: getattr(entry, key) for key in ("min", "max", "multiple")}
            plan = plan.with_axis(axis.name, replace(axis, **limits))
    return plan


def _without_absent_cache(model: PreparedModel, graph: onnx.ModelProto) -> PreparedModel:
    """Most exporters drop an output that is no tensor, and with it the tensors that it holds."""
    signature = model.program.signature
    held = [name for index, name in signature.outputs.items() if index in model.held_outputs]
    kept = {index: name for index, name in signature.outputs.items() if name not in held}
    names = [value.name for value in graph.graph.output]
    if not held or len(names) != len(kept) or set(names) & set(held):
        return model
    context.notice(f"The file leaves out these outputs of the model: {listing(held)}.")
    return replace(model, program=Program(model.program.model, replace(signature, outputs=kept)))


def _require_order(model: onnx.ModelProto, wanted: list[str]) -> None:
    names = [value.name for value in model.graph.output]
    if names != wanted and set(names) <= set(wanted):
        raise VerificationError(
            f"The file returns {', '.join(names)}, and the model returns {', '.join(wanted)}.",
            suggestions=[Suggestion("If that is meant, pass", {"outputs": names})],
        )
