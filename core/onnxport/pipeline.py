"""One export, from options to a written file."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path

from onnxport import journal, preflight, subject
from onnxport.errors import OnnxportError
from onnxport.exporting import Exporter
from onnxport.finishing import Outcome
from onnxport.graph import metadata, store, triton, writing
from onnxport.host.host import Host
from onnxport.inputs.samples import read_samples
from onnxport.options import Options
from onnxport.repair import Search
from onnxport.result import Result
from onnxport.verification import evidence as learning
from onnxport.verification.evidence import Evidence
from onnxport.verification.summary import describe_file


def export_model(host: Host, options: Options, result: Result, record: journal.Journal) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="onnxport-") as folder,
        subject.build(host, options) as built,  # build_model, make_dummy_inputs
        ExitStack() as stack,
    ):
        samples = read_samples(options.samples, built.plan) if options.samples else []
        writing.require_distinct(preflight.destinations(options, True).values(), record.files_read)
        exporter = Exporter(built, Path(folder))
        stack.enter_context(exporter.head_start())
        evidence = (
            learning.gather(built, samples) if options.verify else learning.shapes_only(built)
        )
        search = Search(evidence, exporter)
        try:
            attempt = search.run()  # patch_for_export, export, optimize, post_process, verify
        except OnnxportError:
            if outcome := search.rejected_file(make=bool(options.keep_failed)):
                _describe(result, evidence, outcome)
            if outcome and options.keep_failed:
                _write(evidence, outcome, result, options.keep_failed, "rejected", record)
                journal.notice(f"The rejected file is kept as {options.keep_failed}.")
            raise
        _describe(result, evidence, attempt.outcome)
        result.exporter, result.repairs = attempt.way.exporter, search.repairs(attempt)
        status = "verified" if options.verify else "unverified"
        _write(evidence, attempt.outcome, result, options.output_path(), status, record)
        result.path, result.verified = options.output_path(), options.verify


def _describe(result: Result, evidence: Evidence, outcome: Outcome) -> None:
    assert outcome.light is not None
    describe_file(result, store.load(outcome.light, weights=False), evidence, outcome.check)
    result.nodes_before = outcome.nodes_before


def _write(
    evidence: Evidence,
    outcome: Outcome,
    result: Result,
    path: Path,
    status: str,
    record: journal.Journal,
) -> None:
    journal.progress("Writing")
    assert outcome.path is not None
    host, options = evidence.subject.host, evidence.subject.options
    plugins = {plugin.name: plugin.version for plugin in host.plugins}
    tail = metadata.record(result, status, options, plugins, record.checkpoint)
    if options.triton and status != "rejected":
        triton.write(options.triton, outcome.path, tail, result)
    writing.publish(outcome.path, path, tail, options.clobber or status == "rejected")
    result.size_bytes = store.size_of(outcome.path) + len(tail)
