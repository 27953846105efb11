"""What a result says about a file and its check."""

from __future__ import annotations

import itertools
import math
from dataclasses import asdict, replace

from onnx import ModelProto

from onnxport._support import context
from onnxport.comparing.measures import agreement
from onnxport.errors import listing
from onnxport.graph import interface, store
from onnxport.probing.baseline import Baseline
from onnxport.probing.prober import Probe, Prober
from onnxport.result import AxisInfo, ProbeInfo, Result, StateInfo, Verification
from onnxport.size_analysis.stage import Coverage
from onnxport.spec import Measure
from onnxport.verifying.check import FileCheck

_MANY_TIES = 0.05
_MANY_SET_ASIDE = 0.05
_LOOSE_ERROR = 1e-3


def describe_file(
    plugin: str,
    onnx_model: ModelProto,
    prober: Prober,
    baseline: Baseline,
    check: FileCheck | None,
) -> Result:
    order = check.input_order if check else range(len(baseline.inputs))
    verdicts = check.verdicts if check else {}
    passed = [probe for probe, verdict in verdicts.items() if verdict.passed]
    coverage = check.coverage if check else Coverage()
    for caveat in (*prober.caveats, *coverage.caveats):
        context.caveat(caveat)
    if check and check.undecided:
        context.caveat(
            "The model's own rounding is too large to check the file on some probes.",
            _naming(check.undecided),
        )
    if check and passed:
        _notice_weak_check(check, passed)
    usual = [probe for probe in passed if probe.is_usual]
    values = sum(math.prod(shape) for probe in usual for shape in probe.output_shapes)
    if (ties := sum(verdicts[probe].ties for probe in usual)) > _MANY_TIES * values:
        context.caveat(
            f"{ties / values:.0%} of the output values differ from the model's through the order "
            "of tied values, which torch leaves open, or through values on the edge of a rounding "
            "step. If that order matters, break the ties."
        )
    return Result(
        plugin,
        inputs=[
            replace(info, range=baseline.inputs[index].range)
            for info, index in zip(interface.inputs_of(onnx_model), order, strict=False)
        ],
        outputs=interface.read(onnx_model.graph.output),
        axes=[_as_checked(axis, passed, coverage) for axis in prober.axis_infos()],
        state=[StateInfo(**asdict(pair)) for pair in prober.model.state],
        opset=store.opset_of(onnx_model),
        nodes_after=len(store.nodes(onnx_model)),
        verification=_verification(check, baseline, prober.model.measure) if check else None,
    )


def _notice_weak_check(check: FileCheck, passed: list[Probe]) -> None:
    """Say plainly if the model's own rounding left little to compare."""
    values = sum(math.prod(shape) for probe in passed for shape in probe.output_shapes)
    aside = sum(check.verdicts[probe].set_aside for probe in passed) / max(values, 1)
    error = max((verdict.error or 0.0 for verdict in check.comparable), default=0.0)
    facts = [f"{aside:.0%} of the values were set aside"] if aside > _MANY_SET_ASIDE else []
    if error > max(_LOOSE_ERROR, check.comparison.tolerance):
        facts.append(f"an error of {error:.1%} of an output's variation had to be allowed")
    if facts:
        context.caveat(
            f"This check is weak: {' and '.join(facts)}, since the model's own rounding moves its "
            "outputs that far. A fault of that size would have passed.",
            "Trained weights usually cure that. So do real --samples, and a declared range.",
        )


def _naming(probes: list[Probe]) -> str:
    return f"They are {listing(f'({probe.label})' for probe in probes)}."


def _as_checked(axis: AxisInfo, passed: list[Probe], coverage: Coverage) -> AxisInfo:
    run = sorted({probe.sizes[axis.name] for probe in passed})
    analysed = sorted(set(coverage.analysed.get(axis.name, ())))
    return replace(axis, verified=run, analysed=_spans(analysed, axis))


def _spans(sizes: list[int], axis: AxisInfo) -> list[tuple[int, int]]:
    """Return the runs of neighbouring sizes. Of scattered single ones, only the end stays."""
    groups = itertools.groupby(enumerate(sizes), lambda item: item[1] - item[0] * axis.multiple)
    runs = [[size for _, size in group] for _, group in groups]
    last = axis.max and axis.max // axis.multiple * axis.multiple
    return [(run[0], run[-1]) for run in runs if run is runs[0] or run[-1] == last]


def _verification(check: FileCheck, baseline: Baseline, measure: Measure | None) -> Verification:
    comparison, verdicts = check.comparison, check.verdicts
    usual = [verdict for probe, verdict in verdicts.items() if probe.is_usual]
    score = agreement(measure, check.sample_pairs()) if measure else None
    scales = zip(comparison.names, comparison.scales, strict=True)
    return Verification(
        runtime=check.runtime.description,
        tolerance=comparison.tolerance,
        probes=[
            ProbeInfo(probe.label, probe.sizes, verdict.error, verdict.passed, probe.kind)
            for probe, verdict in verdicts.items()
        ],
        largest_error=max((verdict.error or 0.0 for verdict in check.comparable), default=0.0),
        largest_absolute_error=check.largest_absolute_error,
        ties=sum(verdict.ties for verdict in usual),
        agreement={} if score is None else {str(measure): score},
        constant_outputs=[name for name, scale in scales if scale.constant],
        unused_inputs=list(baseline.unused_inputs),
        accepted_lines=baseline.analysis.accepted_lines,
        set_aside=sum(verdict.set_aside for verdict in verdicts.values()),
        caveats=context.caveats(),
        paths=[path.info for path in check.paths] if len(check.paths) > 1 else [],
        sequences=list(check.sequences),
    )
