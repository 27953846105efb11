"""`onnxport quantize`: makes a language model's smaller file from its verified one."""

from __future__ import annotations

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import onnx

from onnxport._runner import parts, session
from onnxport._support import context
from onnxport._support.context import RunContext
from onnxport._support.files.replacing import (
    is_model_file,
    is_report,
    require_distinct,
    require_replaceable_file,
    require_writable,
)
from onnxport.errors import ExportError, InputError, OnnxportError, listing
from onnxport.fusing import stage as fusing
from onnxport.graph import fused, metadata, opening, store
from onnxport.graph.packing import ModelFile
from onnxport.graph.publishing import publish
from onnxport.options import Options, flag_of
from onnxport.pipeline import preflight
from onnxport.precision.language.search import approximate_language_model
from onnxport.precision.language.selection import is_language_model
from onnxport.precision.missed import missed_gate
from onnxport.report.saving import failure_of, save_report
from onnxport.result import Result
from onnxport.runtimes.onnx_runtime import OnnxRuntime

_OPTIONS = {
    *("precision", "output", "samples", "held_out", "max_perplexity", "min_agreement", "trials"),
    *("fuse", "provider", "seed", "report", "clobber"),
}
_FROM_THE_MODEL = "Pass --precision to onnxport run, which has the model to compare with."


def quantize(path: Path, options: Options, run: RunContext) -> Result:
    """Write the file at the precision of the options, or raise if none passes the gate."""
    started = time.monotonic()
    _check_destinations(path, options)
    preflight.check_options(options, writes_model=True)
    with context.recording(run):
        with tempfile.TemporaryDirectory(prefix="onnxport-") as folder:
            result, error = _quantize(path, options, Path(folder))
        seconds = round(time.monotonic() - started, 2)
        failure = failure_of(error) if error else None
        result = replace(result, notices=list(run.notices), seconds=seconds, failure=failure)
        result = run.as_shown(result)
        if options.report:
            result = save_report(result, options.report, error, (), [path])
    if error:
        error.result = result
        raise error
    return result


def _quantize(path: Path, options: Options, folder: Path) -> tuple[Result, OnnxportError | None]:
    runtime = OnnxRuntime.from_options(options)
    runtime.require_start()
    record, graph_path = _opened(path, folder)
    options, fusions = _with_recorded_limits(options, record), list[str]()
    if fusing.is_wanted(options):
        sizes = record.traced_sizes
        graph_path, fusions = fusing.fuse(
            graph_path, record.inputs, sizes, runtime.provider, options.forbid_op
        )
    elif any(map(fused.is_fused, store.nodes(store.load(graph_path, weights=False)))):
        raise InputError(f"The attention of {path} is fused already.", "Export it with --no-fuse.")
    exported_with = {name: value for name, value in record.options.items() if name != "target"}
    result = Result(
        next(iter(record.plugins), ""),
        inputs=record.inputs,
        outputs=record.outputs,
        axes=record.axes,
        exporter=record.exporter,
        repairs=fusions,
        verification=record.verification,
        answers=record.answers,
        options=exported_with | options._as_given(),
        weights=record.weights,
        state=record.state,
    )
    # The gate compares with the file as it was verified, and so covers the fusions too.
    try:
        found = approximate_language_model(ModelFile(path, graph_path), result, options, {})
    except ExportError as error:
        error.fix = "The attention was fused first. Try --no-fuse." if fusions else error.fix
        raise
    result = replace(result, approximation=found.approximation)
    if found.file is None:
        return result, missed_gate(found.approximation)
    if checked := result.verification:
        caveats = [*checked.caveats, *context.caveats()]
        result = replace(result, verification=replace(checked, caveats=caveats))
    text = metadata.record(found.file.path, result, result.status, record.plugins)
    context.start_writing()
    publish(found.file.path, text, [options.output], clobber=options.clobber)
    graph, size = found.file.graph(), store.size_of(found.file.path) + len(text)
    opset, nodes = store.opset_of(graph), len(store.nodes(graph))
    return replace(
        result, path=options.output, size_bytes=size, opset=opset, nodes_after=nodes
    ), None


def _with_recorded_limits(options: Options, record: metadata.Record) -> Options:
    """Keep to the operators that the export was held to, unless the user now says otherwise."""
    names = ("forbid_op", "fuse", "optimize", "target")
    earlier = Options._parse({name: record.options.get(name) for name in names})
    if earlier.target:
        context.notice(
            f"The new file was not checked on {listing(earlier.target)}. For that, pass "
            "--precision and --target to onnxport run."
        )
    fuses = options.fuse if "fuse" in options.model_fields_set else fusing.is_wanted(earlier)
    return options.model_copy(update={"fuse": fuses, "forbid_op": earlier.forbid_op})


def _check_destinations(path: Path, options: Options) -> None:
    if others := sorted(options.model_fields_set - _OPTIONS):
        raise InputError(f"{flag_of(others[0])} needs the model.", _FROM_THE_MODEL)
    if options.precision == "fp32":
        raise InputError("The file is float32 already.", "Pass --precision int4, int8 or fp16.")
    folders = options.output.absolute().parents[:2]
    if layout := next((f for f in folders if (f / parts.LIST_NAME).is_file()), None):
        raise InputError(
            f"{layout} is a folder that an export keeps the list of.",
            "Give an --output outside it, or add the file with onnxport run --precision.",
        )
    written = preflight.destinations(options, writes_model=True)
    for flag, destination in written.items():
        require_writable(destination, flag)
    require_distinct(written.values(), [path, *preflight.sources(options)])
    require_replaceable_file(options.output, "--output", "an ONNX file", is_model_file)
    if options.report:
        require_replaceable_file(options.report, "--report", "a report", is_report)


def _opened(path: Path, folder: Path) -> tuple[metadata.Record, Path]:
    """Return a verified file's record, and a copy of it with external data."""
    context.progress(f"Reading {path.name}")
    graph = opening.open_file(path)
    record = metadata.recorded(graph)
    if record is None or record.status != "verified":
        state = f"By its record, {path} is {record.status}" if record else f"{path} has no record"
        raise InputError(f"{state}.", "Start from a verified float32 file of onnxport run.")
    if not record.digest:
        raise InputError(f"{path} is too old to show that it is unchanged.", "Export it again.")
    if not record.is_about(path):
        raise InputError(f"{path} has {session.CHANGED}.", "Export it again.")
    if not is_language_model(metadata.recorded_steps(graph)):
        raise InputError(f"{path} is no language model that continues a text.", _FROM_THE_MODEL)
    _drop_record(graph)
    return record, store.save_copy(graph, path.parent, folder / "float32.onnx")


def _drop_record(graph: onnx.ModelProto) -> None:
    others = [entry for entry in graph.metadata_props if entry.key != metadata.KEY]
    del graph.metadata_props[:]
    graph.metadata_props.extend(others)
