"""Learns all that can be learnt from the model, before any file exists."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from onnxport._support import context
from onnxport.building.inputs.draw import takes_gain
from onnxport.building.inputs.samples import Sample, fit
from onnxport.building.prepared import Subject
from onnxport.comparing.compare import TOLERANCE, Comparison
from onnxport.errors import InputError
from onnxport.probing import shapes, soundness
from onnxport.probing.probes import Reference
from onnxport.probing.sizes import SizeSurvey
from onnxport.probing.trace_analysis.findings import Findings, examine
from onnxport.probing.trace_analysis.recorder import Forgeries, Run, watch
from onnxport.result import TensorInfo
from onnxport.spec import Feed

_EXTREME_GAIN = 100.0


@dataclass(frozen=True)
class Evidence:
    reference: Reference
    survey: SizeSurvey
    feed: Feed
    """What to trace with."""
    outputs: list[TensorInfo]
    comparison: Comparison | None = None
    findings: Findings = field(default_factory=Findings)
    unused_inputs: list[str] = field(default_factory=list)

    @property
    def subject(self) -> Subject:
        return self.reference.subject

    @property
    def inputs(self) -> list[TensorInfo]:
        return shapes.input_infos(self.subject.plan, self.feed)


def gather(subject: Subject, samples: list[Sample]) -> Evidence:
    options, plan, reference = subject.options, subject.plan, Reference(subject)
    context.progress("Probing the model")
    first, second = soundness.fresh_probes(reference)
    soundness.require_repeatable(reference, first, second)
    unused = soundness.unused_inputs(reference, first)
    if plan.example:
        with suppress(InputError):  # the user may have narrowed an axis past the example's size
            samples = [*fit("given as the example", list(plan.example), plan), *samples]
    for sample in samples:
        reference.add_sample(sample)

    context.progress("Looking for values and sizes that leave the graph")

    def observe(feed: Feed, traced: bool, forged: Forgeries) -> Run:
        with subject.patched(subject.rewrites(options.opset, traced)) as program:
            return watch(program, feed, traced, forged)

    feed = _tracing_feed(reference)
    findings = examine(observe, feed, options.accept)

    context.progress("Probing the model at other sizes")
    survey = SizeSurvey(reference, findings.run.cost)
    survey.standard()
    survey.conditions(lambda probe: observe(probe.feed, findings.traced, {}), findings.run)
    survey.sweep()
    # An accepted line is a promise about real inputs, which extreme ones would break.
    if any(map(takes_gain, plan.specs)) and not findings.accepted:
        reference.add("extreme values", subject.sizes, _extreme_feed(reference), extreme=True)

    names = list(subject.program.signature.outputs.values())
    comparison = Comparison(
        names, soundness.output_scales(reference), options.tolerance or TOLERANCE
    )
    outputs = shapes.output_infos(reference, [origin.ragged for origin in findings.run.outputs])
    return Evidence(reference, survey, feed, outputs, comparison, findings, unused)


def shapes_only(subject: Subject) -> Evidence:
    """For `--no-verify`: just enough runs to declare the shapes of the outputs."""
    reference = Reference(subject)
    soundness.fresh_probes(reference)
    survey = SizeSurvey(reference, 0)
    for name, size in subject.sizes.items():
        if not survey.nearest(name, size * 2):
            survey.nearest(name, size / 2)
    return Evidence(reference, survey, _tracing_feed(reference), shapes.output_infos(reference, []))


def _extreme_feed(reference: Reference) -> Feed:
    """Large values, and exact zeros, which noise never has and real data often does."""
    subject, rng = reference.subject, np.random.default_rng(0)
    feed = reference.draw(subject.sizes, _EXTREME_GAIN)
    for spec, array in zip(subject.plan.specs, feed, strict=True):
        if takes_gain(spec) and array.size >= 8 and not subject.plan.described.sampler:
            array[rng.random(array.shape) < 0.3] = 0
    return feed


def _tracing_feed(reference: Reference) -> Feed:
    """Noise takes a detector down its path for an empty image, so prefer a sample that fills it."""
    subject = reference.subject
    if any(not array.size for array in reference.probes[0].expected):
        for probe in reference.probes:
            if probe.sizes == subject.sizes and all(array.size for array in probe.expected):
                return probe.feed
    return subject.draw(subject.sizes, 0)
