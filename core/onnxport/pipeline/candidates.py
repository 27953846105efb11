"""From an exported graph to a checked file: optimize, post-process, verify."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from onnxport._support import context
from onnxport.errors import OnnxportError, VerificationError
from onnxport.graph import interface, metadata, packing, store
from onnxport.optimizing import passes
from onnxport.probing.baseline import Evidence
from onnxport.probing.probes import Probe
from onnxport.verifying.check import Check
from onnxport.verifying.explain.operators import forbidden_operator


@dataclass
class Outcome:
    """A file, or why there is none. It is good if it has neither an error nor a failed probe."""

    path: Path | None = None
    light: Path | None = None
    """The same model, with its weights in files of their own."""
    nodes_before: int | None = None
    check: Check | None = None
    error: OnnxportError | None = None
    failed: Probe | None = None
    stage: str = "export"

    @property
    def is_good(self) -> bool:
        return self.error is None and self.failed is None


def finish(evidence: Evidence, raw: Path) -> Outcome:
    """Works in the folder of `raw`, the exporter's file."""
    options, model = evidence.subject.options, store.load(raw, weights=False)
    sources = {node.name: node.doc_string for node in store.nodes(model)}
    interface.strip_sources(model)
    interface.declare(model, evidence.inputs, evidence.outputs)
    exported = store.save(model, raw.with_stem("export"))
    skipped = set() if options.optimize else set(passes.PASSES)
    while True:
        optimized = passes.optimize(exported, skipped, options.forbid_op)
        last = [exported, *optimized.values()][-1]
        outcome = _checked(evidence, _final(evidence, last, sources))
        outcome.nodes_before = len(sources)
        if outcome.is_good or not options.verify or outcome.check is None:
            return outcome
        if not (plain := _checked(evidence, Outcome(exported, exported), outcome.failed)).is_good:
            return plain
        for name, path in optimized.items():
            if not _checked(evidence, Outcome(path, path), outcome.failed).is_good:
                passes.dropped(name, "changed the results")
                skipped.add(name)
                break
        else:
            outcome.stage = "post-processing"
            return outcome


def _final(evidence: Evidence, source: Path, sources: dict[str, str]) -> Outcome:
    subject = evidence.subject
    model = store.load(source, weights=subject.host.implements("post_process"))
    interface.strip_sources(model)
    interface.declare(model, evidence.inputs, evidence.outputs)
    metadata.describe(model, subject.metadata)
    model = subject.host.post_process(subject.options, model, subject.model.context)
    error = forbidden_operator(model, subject.options.forbid_op, sources)
    light = store.save(model, source.with_stem(f"{source.stem}-final"))
    packed = light.with_suffix("") / subject.options.output_path().resolve().name
    return Outcome(packing.pack(light, packed), light, error=error)


def _checked(evidence: Evidence, outcome: Outcome, only: Probe | None = None) -> Outcome:
    if outcome.error or evidence.comparison is None:
        return outcome
    assert outcome.path is not None and outcome.light is not None
    outcome.check = Check(evidence, outcome.path, store.load(outcome.light, weights=False))
    try:
        if only is None:
            outcome.failed = outcome.check.run()
        else:
            context.progress("Looking for the stage at fault")
            outcome.failed = None if outcome.check.passes(only) else only
    except VerificationError as error:
        outcome.error = error
    return outcome
