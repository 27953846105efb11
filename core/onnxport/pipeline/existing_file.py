"""`onnxport verify`: the checks of an export, applied to a file that exists already."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx

from onnxport._support import context
from onnxport._support.files import writing
from onnxport._support.quiet import output_sent_to
from onnxport.building import prepared as subject
from onnxport.building.inputs.plan import Plan, size_of
from onnxport.building.inputs.samples import read_samples
from onnxport.errors import InputError, VerificationError
from onnxport.exporting import dynamo
from onnxport.exporting.base import Request
from onnxport.graph import interface, metadata, opening, store
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.pipeline import preflight
from onnxport.probing.baseline import Evidence, gather
from onnxport.probing.trace_analysis.findings import leak_error
from onnxport.result import AxisInfo, Result, TensorInfo
from onnxport.spec import Axis
from onnxport.verifying.check import Check
from onnxport.verifying.explain import pictures
from onnxport.verifying.explain.mismatch import mismatch
from onnxport.verifying.explain.operators import forbidden_operator
from onnxport.verifying.summary import describe_file


def verify_file(
    path: Path, host: Host, options: Options, result: Result, record: context.RunContext
) -> None:
    model = opening.open_file(path)
    inputs, told = interface.inputs_of(model), metadata.recorded(model)
    if told and told.approximation and not options.tolerance:
        raise VerificationError(
            f"{path} is an {told.approximation.precision} approximation, and cannot be verified.",
            "onnxport inspect shows the gate that it passed.",
        )
    ranges = told.axes if told else []
    with subject.build(
        host, options, lambda plan: _adapted(plan, inputs, ranges, options)
    ) as built:
        samples = read_samples(options.samples, built.plan)
        writing.require_distinct(preflight.destinations(options, False).values(), record.files_read)
        _require_order(model, list(built.program.signature.outputs.values()))
        evidence = gather(built, samples)
        check = Check(evidence, path, model, _fed(built.plan, inputs))
        failed = check.run()
        describe_file(result, model, evidence, check)
        result.size_bytes = store.size_of(path, model)
        pictures.draw(check, path)
        if failed:
            raise mismatch(check, failed, None)
        if evidence.findings.leaks and not _has_one_path(evidence):
            raise leak_error(evidence.findings.leaks)
        if error := forbidden_operator(model, options.forbid_op, {}):
            raise error
    result.path, result.verified = path, True


def _fed(plan: Plan, inputs: list[TensorInfo]) -> list[int]:
    """The model's input for each of the file's: by name, or else in order."""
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
    declared = dict(zip(_fed(plan, inputs), inputs, strict=True))
    freed: dict[str, Axis] = {}

    def adapt(index: int, position: int, dim: int | Axis) -> int | Axis:
        shape = declared[index].shape if index in declared else []
        if position >= len(shape):
            return dim
        has, is_free = shape[position], isinstance(dim, Axis) and dim.dynamic
        if isinstance(has, int):
            if isinstance(dim, Axis) and is_free:
                raise VerificationError(
                    f"The file fixes the axis {dim.name} at {has}.",
                    "To verify it at that size alone, pass --static.",
                )
            return replace(dim, size=has) if isinstance(dim, Axis) else dim
        if is_free or options.static:
            return dim
        name = dim.name if isinstance(dim, Axis) else has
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


def _require_order(model: onnx.ModelProto, wanted: list[str]) -> None:
    names = [value.name for value in model.graph.output]
    if names != wanted and set(names) <= set(wanted):
        raise VerificationError(
            f"The file returns {', '.join(names)}, and the model returns {', '.join(wanted)}.",
            f"If that is meant, pass --outputs {','.join(names)}",
        )


def _has_one_path(evidence: Evidence) -> bool:
    """Whether the escaped values only feed arithmetic, where probes show a frozen one.

    A branch could hide from every probe, and a file does not say whether its maker captured it.
    """
    built = evidence.subject
    for strict in (False, True) if evidence.findings.can_be_captured else ():
        with built.patched(built.rewrites(built.options.opset, False)) as program, output_sent_to():
            request = Request(program, built.plan, evidence.feed, 0, evidence.findings.harmless)
            try:
                dynamo.capture(request, strict)
            except Exception:
                continue
            return True
    return False
