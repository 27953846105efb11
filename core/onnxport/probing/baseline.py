"""The probing stage: all that is learnt from the model before any file exists."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from onnxport._support import context
from onnxport._support.array_store import ArrayStore
from onnxport.building.inputs.draw import takes_gain
from onnxport.building.inputs.samples import Sample, as_samples
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.compare import TOLERANCE, Comparison
from onnxport.errors import InputError
from onnxport.options import Options
from onnxport.probing import shapes, soundness
from onnxport.probing.compared_values import add_compared_values
from onnxport.probing.first_call import require_no_size_kept
from onnxport.probing.probes import ProbeSet
from onnxport.probing.range_ends import RangeEnds, probe_range_ends
from onnxport.probing.resized_samples import can_be_resized
from onnxport.probing.shape_runs import ShapeRunner
from onnxport.probing.size_conditions import ConditionSearch, SizeConditions
from onnxport.probing.sizes import SizeSurvey
from onnxport.probing.special_values import add_special_values
from onnxport.probing.steady_sizes import probe_unsteady_sizes
from onnxport.probing.trace_analysis.analysis import TraceAnalysis, analyse, notice_unused_accepts
from onnxport.result import AxisInfo, ProbeKind, TensorInfo
from onnxport.spec import Feed

_EXTREME_GAIN = 100.0
_SHARE_OF_ZEROS = 0.3


@dataclass(frozen=True)
class Baseline:
    probes: ProbeSet
    survey: SizeSurvey
    example: Feed
    """The inputs that the exporter gets."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    comparison: Comparison | None = None
    """None with `--no-verify`."""
    analysis: TraceAnalysis = field(default_factory=TraceAnalysis)
    size_conditions: SizeConditions = field(default_factory=SizeConditions)
    unused_inputs: list[str] = field(default_factory=list)
    range_ends: RangeEnds = field(default_factory=RangeEnds)

    def axis_infos(self) -> list[AxisInfo]:
        limits = self.size_conditions.upper_limits | self.range_ends.upper_limits
        return shapes.axis_infos(self.survey, limits)


def probe_model(
    model: PreparedModel, samples: Sequence[Sample], options: Options, store: ArrayStore
) -> Baseline:
    """Choose the probes, and record the model's outputs on them."""
    context.progress("Probing the model")
    probes = ProbeSet(model, store)
    first, second = soundness.add_first_probes(model, probes)
    kept = model.snapshot.changed()
    soundness.require_repeatable(model, probes, first, second)
    unused = soundness.unused_inputs(model, probes, first)
    for sample in (*_example_as_samples(model), *samples):
        probes.add_sample(sample)

    context.progress("Looking for values and sizes that leave the graph")
    templates = [sample.feed for sample in samples] if can_be_resized(model.plan) else []
    if templates and any(0 in shape for shape in first.output_shapes):
        probes.templates = templates
        probes.add_random(model.sizes)
    example = _example_for_export(model, probes)
    analysis, record = analyse(model, example, options.opset, options.accept)
    if any(analysis.has_data_dependent_shape):
        probes.templates = templates

    context.progress("Probing the model at other sizes")
    survey = SizeSurvey(probes, model.plan, model.sizes, analysis.recording.cost)
    survey.add_standard_sizes()
    conditions = ConditionSearch(survey, record).run(analysis.recording)
    notice_unused_accepts(analysis, options.accept)
    survey.add_sweep()
    runner = ShapeRunner(model, probes.first)
    ends = probe_range_ends(runner, survey)
    for name in survey.non_batch_axes():
        if name in conditions.with_steady_floats:
            probe_unsteady_sizes(runner, survey, name)
    if not analysis.accepted:
        add_compared_values(model, probes, analysis.recording.compared_integers)
    scales = soundness.output_scales(model, probes, analysis.recording)
    comparison = Comparison(
        model.output_names,
        scales,
        options.tolerance or TOLERANCE,
        any(analysis.has_data_dependent_shape),
    )
    soundness.notice_axes_without_findings(model, probes)
    require_no_size_kept(probes, comparison, kept)
    _add_hard_values(model, probes, analysis)
    return Baseline(
        probes,
        survey,
        example,
        shapes.input_infos(model.plan, example),
        shapes.output_infos(model, probes, analysis.has_data_dependent_shape),
        comparison,
        analysis,
        conditions,
        unused,
        ends,
    )


def probe_shapes_only(model: PreparedModel, store: ArrayStore) -> Baseline:
    """For `--no-verify`: just enough runs to declare the shapes of the outputs."""
    probes = ProbeSet(model, store)
    soundness.add_first_probes(model, probes)
    survey = SizeSurvey(probes, model.plan, model.sizes, cost=0)
    for name in model.sizes:
        survey.double_or_half(name, model.sizes)
    example = _example_for_export(model, probes)
    outputs = shapes.output_infos(model, probes, [False] * len(model.output_names))
    return Baseline(probes, survey, example, shapes.input_infos(model.plan, example), outputs)


def _example_as_samples(model: PreparedModel) -> list[Sample]:
    # The user may have narrowed an axis so that the example no longer fits.
    with suppress(InputError):
        if model.plan.example:
            return list(as_samples("given as the example", model.plan.example, model.plan))
    return []


def _add_hard_values(model: PreparedModel, probes: ProbeSet, analysis: TraceAnalysis) -> None:
    if analysis.accepted:
        # The user vouches for real inputs, and these would take the other path.
        context.caveat("With --accept, extreme and special values such as zeros are not probed.")
        return
    if any(map(takes_gain, model.plan.specs)):
        probes.add(ProbeKind.EXTREME, "extreme values", model.sizes, _extreme_values(model, probes))
    add_special_values(model, probes, analysis.recording.value_operators)


def _extreme_values(model: PreparedModel, probes: ProbeSet) -> Feed:
    """Large values and exact zeros, which noise never has and real data often does."""
    plan, rng = model.plan, np.random.default_rng(0)
    feed = probes.draw(model.sizes, _EXTREME_GAIN)
    for spec, array in zip(plan.specs, feed, strict=True):
        if takes_gain(spec) and array.size >= 8 and not plan.described.sampler:
            array[rng.random(array.shape) < _SHARE_OF_ZEROS] = 0
    return feed


def _example_for_export(model: PreparedModel, probes: ProbeSet) -> Feed:
    """Noise sends a detector down its path for an empty image. Then prefer a sample with hits."""
    if any(0 in shape for shape in probes.first.output_shapes):
        for probe in probes:
            if probe.sizes == model.sizes and all(0 not in shape for shape in probe.output_shapes):
                return tuple(probe.feed)
    return model.example_inputs()
