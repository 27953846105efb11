"""`onnxport verify`: the checks of an export, applied to a file that exists already."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import onnx

from onnxport._runner import errors, pipeline
from onnxport._runner import state as carrying
from onnxport._runner.steps.generation import Generate
from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport._torch.guards import size_guards
from onnxport.branching.regions import RegionChecks
from onnxport.building.inputs.plan import Plan, size_of
from onnxport.building.inputs.samples import Sample
from onnxport.building.model.program import Program
from onnxport.building.prepared import PreparedModel, prepare_model
from onnxport.building.steps import FileSteps
from onnxport.building.weights.tracking import origin_of_weights
from onnxport.end_to_end import wrapping
from onnxport.errors import InputError, OnnxportError, Suggestion, VerificationError, listing
from onnxport.exporting.jobs import try_capture
from onnxport.exporting.lifting.lifts import CannotLift
from onnxport.exporting.lifting.run import REGION
from onnxport.graph import editing, interface, metadata, opening, store
from onnxport.graph.exact_forms import EXACT_RULES
from onnxport.graph.packing import ModelFile
from onnxport.graph.regions import regions_in
from onnxport.graph.rules import rewritten
from onnxport.options import Options, flag_of, is_html
from onnxport.pipeline import end_to_end, parts, preflight
from onnxport.pipeline.check import Candidate, Checker, CheckResult, probe
from onnxport.pipeline.refusal import error_of
from onnxport.pipeline.run_setup import Conclusion, RunSetup
from onnxport.pipeline.sampling import Samples, gather_samples
from onnxport.pipeline.state import with_state_lifted
from onnxport.probing.assumptions.errors import leak_error, unforced_branch_error
from onnxport.probing.assumptions.lifting import Lifter
from onnxport.probing.assumptions.recording import Kind
from onnxport.probing.guards import add_sizes_past_guards
from onnxport.result import AxisInfo, StateInfo, TensorInfo
from onnxport.runtimes.protocol import Runtime
from onnxport.size_analysis.stage import analyse_sizes
from onnxport.spec import Axis
from onnxport.verifying.check import require_valid
from onnxport.verifying.pictures import draw_outputs


def verify(path: Path, setup: RunSetup) -> Conclusion:
    """Verify a file, or the folder of a model of several parts."""
    # A recipe may say `verify: false`, which is about its export.
    setup = replace(setup, options=setup.options.model_copy(update={"verify": True}))
    if setup.host.parts:
        return parts.verify_each(path, setup, _verify_file)
    parts.require_no_layout(path)
    return _verify_file(path, setup)


def _verify_file(path: Path, setup: RunSetup) -> Conclusion:
    options, graph = setup.options, opening.open_file(path)
    record = metadata.recorded(graph)
    if record and record.approximation and not options.tolerance:
        raise VerificationError(
            f"{path} is an {record.approximation.precision} approximation, and cannot be verified.",
            "onnxport inspect shows the gate that it passed.",
        )
    ranges, state = (record.axes, record.state) if record else ([], [])
    ranges = record.end_to_end.network_axes if record and record.end_to_end else ranges

    def verify_inner(inner: Path) -> tuple[Conclusion, Sequence[Sample]]:
        return _verify_network(inner, opening.open_file(inner), ranges, [], setup)

    if wrapping.is_wrapped(graph):
        conclusion = end_to_end.verify(path, graph, setup, verify_inner)
    else:
        conclusion = _verify_network(path, graph, ranges, state, setup)[0]
    if (error := conclusion.error) and record and (other := _other_options(record, options)):
        error.fix = f"The file was exported {other}, unlike this run.\n{error.fix}".strip()
    return conclusion


def _other_options(record: metadata.Record, options: Options) -> str:
    """Name the plugin's options that only the export had, or only this run."""
    own = [name for name in type(options).model_fields if name not in Options.model_fields]
    return " and ".join(
        f"{'with' if name in record.options else 'without'} {flag_of(name)}"
        for name in own
        if (name in record.options) != (name in options.model_fields_set)
    )


def _verify_network(
    path: Path,
    graph: onnx.ModelProto,
    ranges: list[AxisInfo],
    state: Sequence[StateInfo],
    setup: RunSetup,
) -> tuple[Conclusion, Sequence[Sample]]:
    options, arrays, inputs = setup.options, ArrayStore(setup.folder), interface.inputs_of(graph)
    inputs = [info for info in inputs if all(info.name != pair.input for pair in state)]
    with prepare_model(
        setup.host, options, lambda plan: _adapted(plan, inputs, ranges, options)
    ) as whole:
        model = whole if options.outputs else _without_absent_cache(whole, graph, len(state))
        samples = gather_samples(model, options, arrays, setup.upstream)
        preflight.require_no_input_overwritten(options, writes_model=False)
        _require_order(graph, model.output_names)
        require_valid(path)
        stages = partial(_check_file, path, graph, state, setup, arrays)
        if not state:
            return stages(model, samples), samples.all
        return with_state_lifted(stages, model, samples, arrays, setup), samples.all


def _check_file(
    path: Path,
    graph: onnx.ModelProto,
    state: Sequence[StateInfo],
    setup: RunSetup,
    arrays: ArrayStore,
    model: PreparedModel,
    samples: Samples,
) -> Conclusion:
    options = setup.options
    # Only the search for a target's fault edits the graph, and needs a copy for that.
    copy = (
        store.save(store.load(path), setup.folder / "copy" / "file.onnx") if setup.targets else path
    )
    file = ModelFile(path, copy)
    checker = probe(setup, samples.all, arrays, _starting_as_recorded(model, state))
    if state:
        _require_same_state(checker.prober.model, state)
    with context.set_aside() as notes:
        outcome = checker.check(_candidate(file, graph, checker))
    if outcome.is_model_too_noisy and (stable := checker.with_stable_inputs()):
        with context.set_aside() as notes:
            checker, outcome = stable, stable.check(_candidate(file, graph, stable))
    context.adopt(checker.notes, notes)
    error = None if outcome.passed else _error(outcome, checker)
    result = replace(
        checker.describe(outcome),
        path=None if error else path,
        size_bytes=store.size_of(path, graph),
        weights=origin_of_weights(options),
    )
    wants_pictures = options.report and is_html(options.report)
    pictures = draw_outputs(outcome.check, path) if outcome.check and wants_pictures else []
    passed_on = samples.for_next_part(path, checker.prober)
    return Conclusion(result, error=error, pictures=pictures, for_next_part=passed_on)


def _starting_as_recorded(model: PreparedModel, state: Sequence[StateInfo]) -> PreparedModel:
    """Give the model the file's own initial state, which the sequences then check."""
    if _names(model.state) != _names(state):
        return model
    try:
        return replace(model, state=carrying.read_pairs(map(asdict, state), model.network))
    except (errors.BadFile, ValueError) as error:
        raise InputError("The file's initial state is damaged.", "Export it again.") from error


def _require_same_state(model: PreparedModel, state: Sequence[StateInfo]) -> None:
    if _names(model.state) != _names(state):
        raise VerificationError(
            f"The file's state is {listing(pair.input for pair in state)}, and the model's is "
            f"{listing(pair.input for pair in model.state) or 'none'}."
        )


def _names(state: Sequence[StateInfo | carrying.StatePair]) -> list[tuple[str, str]]:
    return [(pair.input, pair.output) for pair in state]


def _candidate(file: ModelFile, graph: onnx.ModelProto, checker: Checker) -> Candidate:
    """Learn of a finished file what an export knows of its own."""
    prober, baseline, analysis = checker.prober, checker.baseline, checker.baseline.analysis
    model, program = prober.model, None
    order = _input_order(model.plan, interface.inputs_of(graph))
    floats = analysis.recording.python_floats
    converted = editing.from_proto(graph, file.path.parent)
    sizes = analyse_sizes(converted, prober, floats, order)
    for rule in rewritten(converted, EXACT_RULES)[1]:
        context.caveat(
            "The file has a node that ONNX Runtime computes loosely on rare values, which the "
            f"probes may miss. onnxport run would have {rule.description}."
        )
    as_it_is, steps = replace(sizes, is_repaired=False), _recorded_steps(graph, model)
    if checks := _checks_of_regions(graph, checker, order):
        return Candidate(file, graph, checks.baseline, as_it_is, steps, order, {}, checks.check)
    if (analysis.leaks or analysis.needs_guards) and analysis.can_be_captured:
        program = try_capture(model, baseline.example, analysis.harmless_values)
    if analysis.needs_guards:
        guards = size_guards(program, model.plan.declared_shapes()) if program else None
        add_sizes_past_guards(prober, guards)

    has_if = any(node.op_type == "If" for node in store.nodes(graph))
    unseen = (
        *(() if program else analysis.leaks),
        *(analysis.bypassed if analysis.must_not_bypass else ()),
    )
    if has_if:
        # The probes on each side of a branch on sizes show whether the file has that branch.
        frozen = tuple(b for b in analysis.on_sizes if b.condition.kind is not Kind.COMPARED)
        baseline = replace(baseline, analysis=replace(analysis, on_sizes=frozen))

    def refuse_unseen_paths(file: ModelFile, runtime: Runtime) -> NoReturn:
        is_branch = has_if and (analysis.may_branch_on_values or not analysis.leaks)
        raise unforced_branch_error(unseen) if is_branch else leak_error(unseen)

    # If torch.export takes the model, its leaks only feed arithmetic, and a frozen one would show
    # on the probes. But a branch can hide from every probe, and a file does not say whether its
    # maker captured both sides.
    paths = refuse_unseen_paths if unseen else None
    return Candidate(file, graph, baseline, as_it_is, steps, order, {}, paths, program is None)


def _checks_of_regions(
    graph: onnx.ModelProto, checker: Checker, order: list[int]
) -> RegionChecks | None:
    """Lift the model, if the file's Loop and If nodes are named after its own lines."""
    names, baseline = {name for *_, name in regions_in(graph)}, checker.baseline
    if order != sorted(order) or not any(name.startswith(REGION) for name in names):
        return None
    analysis = baseline.analysis
    with suppress(CannotLift):
        lifted = Lifter(
            checker.prober, analysis, baseline.example, analysis.must_not_bypass
        ).lifted()
        if not (lifted.analysis.leaks or names.isdisjoint(s.name for s in lifted.report.regions)):
            return RegionChecks(checker.prober, lifted, baseline)
    return None


def _error(outcome: CheckResult, checker: Checker) -> OnnxportError:
    error = error_of(outcome, checker, stage=None)
    error.suggestions = [
        spelled
        for found in error.suggestions
        for spelled in (found, _by_position(found, checker.prober.model))
    ]
    return error


def _recorded_steps(graph: onnx.ModelProto, model: PreparedModel) -> FileSteps | None:
    if (steps := metadata.recorded_steps(graph)) is None:
        return None
    if model.steps is None:
        return FileSteps(steps, "")
    if (record := metadata.recorded(graph)) and record.options.get("pixels"):
        return FileSteps(steps, "the file was made with --pixels")
    left_out = _left_out(steps, model.steps.pipeline)
    why = f"its steps leave out {listing(left_out)}, which a new export follows" if left_out else ""
    return FileSteps(steps, model.steps.unlike_framework or why)


def _left_out(own: pipeline.Pipeline, today: pipeline.Pipeline) -> list[str]:
    """Name what the framework's generation does, and a file's steps never claimed to."""
    if not (isinstance(own.inference, Generate) and isinstance(today.inference, Generate)):
        return []
    has_chat = [any(s.kind == "chat_template" for s in each.steps) for each in (own, today)]
    settings = set(own.inference.not_followed) - set(today.inference.not_followed)
    return [*["the chat template"] * (has_chat == [False, True]), *sorted(settings)]


def _by_position(suggestion: Suggestion, model: PreparedModel) -> Suggestion:
    """Name each axis by its position, since `--dynamic` lacks the names that the file gives."""
    if not suggestion.options.get("dynamic"):
        return suggestion
    places: dict[int | str, str] = {}
    for name, shape in zip(model.plan.names, model.plan.declared_shapes(), strict=True):
        for position, dim in enumerate(shape):
            places.setdefault(dim, f"{name}:{position}")
    dynamic = [f"{places[text.split(',')[0]]}={text}" for text in suggestion.options["dynamic"]]
    return replace(suggestion, options={**suggestion.options, "dynamic": dynamic})


def _input_order(plan: Plan, inputs: list[TensorInfo]) -> list[int]:
    """Return for each input of the file the model's input: matched by name, or else in order."""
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


def _without_absent_cache(
    model: PreparedModel, graph: onnx.ModelProto, state_count: int
) -> PreparedModel:
    """Leave out the tensors of an output that is no tensor, if the file's exporter did so."""
    signature = model.program.signature
    held = [name for index, name in signature.outputs.items() if index in model.held_outputs]
    kept = {index: name for index, name in signature.outputs.items() if name not in held}
    names = [value.name for value in graph.graph.output]
    if not held or len(names) - state_count != len(kept) or set(names) & set(held):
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
