"""The probing stage: all that is learnt from the model before any file exists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from onnxport._support import context
from onnxport._support.arrays import ArrayStore, as_real
from onnxport.building.inputs.samples import Sample, as_samples
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.compare import TOLERANCE, Comparison
from onnxport.errors import InputError
from onnxport.probing import range_ends, sizes, soundness, special_values
from onnxport.probing.assumptions.analysis import Analyser, Assumptions
from onnxport.probing.assumptions.randomness import require_repeatable
from onnxport.probing.assumptions.recorder import Call
from onnxport.probing.assumptions.state import require_no_size_kept
from onnxport.probing.input_values import can_be_resized
from onnxport.probing.prober import Probe, Prober
from onnxport.result import ProbeKind, TensorInfo
from onnxport.spec import Feed

PROBES: tuple[Callable[[Prober, Analyser], None], ...] = (
    sizes.add_standard_sizes,
    sizes.add_sizes_around_conditions,
    sizes.add_sweep,
    range_ends.add_range_ends,
    special_values.add_compared_values,
    special_values.add_extreme_values,
    special_values.add_special_values,
    special_values.add_non_finite_values,
)
"""Each adds one kind of probe to the noise and the samples. A file is tried in this order."""


@dataclass(frozen=True)
class Baseline:
    """What the probing found out about a model. The probes themselves stay with the prober."""

    example: Feed
    """The inputs that the exporter gets."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    comparison: Comparison | None = None
    """None with `--no-verify`."""
    analysis: Assumptions = field(default_factory=Assumptions)
    unused_inputs: tuple[str, ...] = ()


def probe_model(
    model: PreparedModel,
    samples: Sequence[Sample],
    store: ArrayStore,
    opset: int,
    accept: Sequence[str] = (),
    tolerance: float | None = None,
) -> tuple[Prober, Baseline]:
    """Choose the probes, and record the model's outputs on them."""
    context.progress("Probing the model")
    prober = Prober(model, store)
    first, second = soundness.add_first_probes(prober)
    kept = model.snapshot.changed()
    rough = Comparison(model.output_names, soundness.measure_scales([first, second]))
    for sample in (*example_as_samples(model), *samples):
        prober.add_sample(sample)

    context.progress("Looking for values and sizes that leave the graph")
    templates = [sample.feed for sample in samples] if can_be_resized(model.plan) else []
    if templates and any(0 in shape for shape in first.output_shapes):
        prober.templates = templates
        prober.add_random(model.sizes)
    example = _example_for_export(prober)
    analyser = Analyser(prober, Call(example), rough, opset, accept)
    prober.cost = analyser.as_run.cost
    require_repeatable(prober, rough, first, second, lambda: analyser.record(Call(example)))
    analyser.find_values_and_state()
    unused = soundness.unused_inputs(prober, first)
    has_own_shape = analyser.result().has_data_dependent_shape
    if any(has_own_shape):
        prober.templates = templates

    context.progress("Probing the model at other sizes")
    for add_probes in PROBES:
        add_probes(prober, analyser)
    analyser.meet_bypassed_branches()
    analyser.notice_unused_accepts()

    scales = soundness.output_scales(prober, analyser.recording)
    comparison = Comparison(model.output_names, scales, tolerance or TOLERANCE, any(has_own_shape))
    soundness.notice_axes_without_findings(prober)
    require_no_size_kept(prober, comparison, kept)
    inputs = _input_infos(model, example)
    outputs = output_infos(model, list(prober), has_own_shape)
    return prober, Baseline(example, inputs, outputs, comparison, analyser.result(), tuple(unused))


def probe_shapes_only(model: PreparedModel, store: ArrayStore) -> tuple[Prober, Baseline]:
    """Run the model just often enough to declare the shapes of its outputs, for `--no-verify`."""
    prober = Prober(model, store)
    soundness.add_first_probes(prober)
    for name in model.sizes:
        prober.double_or_half(name, model.sizes)
    example = _example_for_export(prober)
    outputs = output_infos(model, list(prober), [False] * len(model.output_names))
    return prober, Baseline(example, _input_infos(model, example), outputs)


def example_as_samples(model: PreparedModel) -> list[Sample]:
    # The user may have narrowed an axis so that the example no longer fits.
    with suppress(InputError):
        if model.plan.example:
            return list(as_samples("given as the example", model.plan.example, model.plan))
    return []


def _example_for_export(prober: Prober) -> Feed:
    """Choose the exporter's inputs. Noise would send a detector down its path for no findings."""
    if any(0 in shape for shape in prober.first.output_shapes):
        for probe in prober:
            if probe.sizes == prober.base and all(0 not in shape for shape in probe.output_shapes):
                return tuple(probe.feed)
    example = prober.model.example_inputs()
    # A drawn state may be one that the model does not go on from, as a full cache is.
    is_rejected = prober.model.state and not prober.make(ProbeKind.VALUES, "", prober.base, example)
    return prober.first.feed if is_rejected else example


def _input_infos(model: PreparedModel, feed: Feed) -> tuple[TensorInfo, ...]:
    plan, starts, infos = model.plan, {pair.input: pair.shape for pair in model.state}, []
    for name, spec, shape, array in zip(
        plan.names, plan.specs, plan.declared_shapes(), feed, strict=True
    ):
        values = (0, 1) if spec.padding_mask else spec.range
        if name in starts:
            # Where the state follows the batch it starts at 1, so that axis is not the batch's.
            shape = [f"state_{d}" if isinstance(d, str) and d in starts[name] else d for d in shape]
            values = None
        shape = [*shape, 2] if array.dtype.kind == "c" else shape
        infos.append(TensorInfo(name, as_real(array).dtype.name, shape, values))
    return tuple(infos)


def output_infos(
    model: PreparedModel, probes: Sequence[Probe], is_data_dependent: Sequence[bool]
) -> tuple[TensorInfo, ...]:
    """Describe the outputs as the probes showed them.

    `is_data_dependent` marks those whose shape may depend on values, seen to or not.
    """
    infos = []
    fed_back = {pair.output for pair in model.state}
    for index, name in enumerate(model.output_names):
        shape = _output_shape(model, probes, index)
        has_own_axis = any(isinstance(dim, str) and dim not in model.sizes for dim in shape)
        fixed = [position for position, dim in enumerate(shape) if isinstance(dim, int)]
        if is_data_dependent[index] and not has_own_axis and fixed and name not in fed_back:
            # No probe showed which axis depends on the values. It is nearly always the first.
            shape[fixed[0]] = f"{name}_{fixed[0]}"
        infos.append(TensorInfo(name, probes[0].expected[index].dtype.name, shape))
    return tuple(infos)


def _output_shape(model: PreparedModel, probes: Sequence[Probe], index: int) -> list[int | str]:
    """Give each axis its size if that never changed, or else the name of the axis it equals."""
    name, rank = model.output_names[index], len(probes[0].output_shapes[index])
    same_rank = [probe for probe in probes if len(probe.output_shapes[index]) == rank]
    if len(same_rank) < len(probes):
        context.notice(f"The model gives {name} another rank at some sizes, and so does the file.")
    shape: list[int | str] = []
    for position in range(rank):
        seen = [probe.output_shapes[index][position] for probe in same_rank]
        equal_axes = (axis for axis in model.sizes if seen == [p.sizes[axis] for p in same_rank])
        own_name = model.output_axis_names(index).get(position, f"{name}_{position}")
        shape.append(seen[0] if len(set(seen)) == 1 else next(equal_axes, own_name))
    return shape
