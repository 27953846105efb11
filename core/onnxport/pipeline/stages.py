"""One export, from options to a written file. `export_model` reads top to bottom."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path

from onnxport._support import context
from onnxport._support.files import writing
from onnxport.building import prepared as subject
from onnxport.building.inputs.samples import Sample, read_samples
from onnxport.building.prepared import Subject
from onnxport.building.weights import tracking
from onnxport.errors import OnnxportError
from onnxport.exporting.jobs import Exporter
from onnxport.graph import metadata, store, triton
from onnxport.graph.publishing import publish
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.pipeline import preflight
from onnxport.pipeline.attempts import Search
from onnxport.pipeline.candidates import Outcome
from onnxport.precision.missed import MissedGate
from onnxport.probing.baseline import Evidence, gather, shapes_only
from onnxport.result import Result
from onnxport.verifying.check import Check
from onnxport.verifying.explain import pictures
from onnxport.verifying.summary import describe_file


def export_model(host: Host, options: Options, result: Result, record: context.RunContext) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxport-")))
        built = stack.enter_context(subject.build(host, options))  # build_model, make_dummy_inputs
        approximates = options.precision != "fp32"
        samples = read_samples(options.samples, built.plan, singly=approximates)
        held_out = read_samples(options.held_out, built.plan, singly=approximates)
        writing.require_distinct(preflight.destinations(options, True).values(), record.files_read)
        exporter = Exporter(built, folder)
        stack.enter_context(exporter.head_start())
        evidence = gather(built, [*samples, *held_out]) if options.verify else shapes_only(built)
        # patch_for_export, export, optimize, post_process, verify
        outcome = exact = _good_file(Search(evidence, exporter), result, record)
        if approximates:
            outcome = _approximated(evidence, exact, samples, held_out, result)
        _draw(exact.check, outcome)
        result.verified = options.verify and not approximates
        _write(built, outcome, result, options.output_path(), result.status, record)
        result.path = options.output_path()


def _good_file(search: Search, result: Result, record: context.RunContext) -> Outcome:
    evidence, kept = search.evidence, search.options.keep_failed
    try:
        attempt = search.run()
    except OnnxportError:
        if outcome := search.rejected_file(make=bool(kept)):
            _describe(result, evidence, outcome)
            _draw(outcome.check, outcome)
        if outcome and kept:
            _write(evidence.subject, outcome, result, kept, "rejected", record)
            context.notice(f"The rejected file is kept as {kept}.")
        raise
    _describe(result, evidence, attempt.outcome)
    result.exporter, result.repairs = attempt.way.exporter, search.repairs(attempt)
    return attempt.outcome


def _approximated(
    evidence: Evidence,
    exact: Outcome,
    samples: list[Sample],
    held_out: list[Sample],
    result: Result,
) -> Outcome:
    from onnxport.precision.search import approximate  # a run at float32 need not import it

    assert exact.light is not None
    try:
        found = approximate(evidence, exact.light, samples, held_out)
    except MissedGate as error:
        result.approximation = error.approximation
        raise
    result.approximation = found.approximation
    result.nodes_after = len(store.nodes(store.load(found.light, weights=False)))
    return Outcome(found.path, found.light)


def _describe(result: Result, evidence: Evidence, outcome: Outcome) -> None:
    assert outcome.light is not None
    describe_file(result, store.load(outcome.light, weights=False), evidence, outcome.check)
    result.nodes_before = outcome.nodes_before


def _draw(check: Check | None, outcome: Outcome) -> None:
    if check and outcome.path:
        pictures.draw(check, outcome.path)


def _write(
    built: Subject,
    outcome: Outcome,
    result: Result,
    path: Path,
    status: str,
    record: context.RunContext,
) -> None:
    context.progress("Writing")
    assert outcome.path is not None
    options, plugins = built.options, {plugin.name: plugin.version for plugin in built.host.plugins}
    tail = metadata.record(result, status, options, plugins, tracking.weights_record(options))
    if options.triton and status != "rejected":
        triton.write(options.triton, outcome.path, tail, result)
    publish(outcome.path, path, tail, options.clobber or status == "rejected")
    result.size_bytes = store.size_of(outcome.path) + len(tail)
