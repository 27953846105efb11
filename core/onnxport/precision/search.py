"""The approximating stage: looks for the smallest fp16 or int8 file that passes the gate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onnxport._support import context
from onnxport.building.inputs.samples import Sample
from onnxport.errors import ExportError, OnnxportError, brief
from onnxport.graph.packing import ModelFile
from onnxport.options import Options
from onnxport.precision.answer_gate import answer_gate
from onnxport.precision.choices import (
    Choices,
    choose_method,
    dynamic_choices,
    fp16_choices,
    static_choices,
)
from onnxport.precision.detection_gate import Detector, detector_for
from onnxport.precision.float_layers import Layer, growing_choices, nodes_of, spread
from onnxport.precision.gate import build_gate
from onnxport.precision.gate_inputs import (
    count_samples,
    gather_inputs,
    holds_columns,
    split_samples,
)
from onnxport.precision.missed import passing_agreement
from onnxport.precision.output_errors import layouts_of
from onnxport.precision.requirements import task_of
from onnxport.precision.source import Setting, Source, counting_elements
from onnxport.precision.trials import TrialRun, TrialRunner, speed_of
from onnxport.probing.baseline import Baseline
from onnxport.probing.prober import Probe, Prober
from onnxport.result import Approximation, TargetCheck
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.targets.target_process import TargetProcess
from onnxport.verifying.check import CheckedPath

_RANKING_PROBES = 8
_MAX_SHARE_IN_FLOAT = 0.75
_WORTH_A_SLOWER_SETTING = 2
"""It must have so many times less loss. Otherwise layers in float32 gain as much, for less time."""


@dataclass(frozen=True)
class Approximated:
    approximation: Approximation
    file: ModelFile | None
    """The file of the trial which passed the gate, if any did."""
    targets: list[TargetCheck]


def approximate(
    exact: ModelFile,
    prober: Prober,
    baseline: Baseline,
    paths: Sequence[CheckedPath],
    samples: list[Sample],
    held_out: list[Sample],
    options: Options,
    targets: Mapping[TargetProcess, TargetCheck],
) -> Approximated:
    """Search for a file at the precision of the options. `targets` have checked the `exact` one.

    This is the one function of the package that reads the options.
    """
    model = prober.model
    source, runtime = Source.open(exact.graph_path), OnnxRuntime.from_options(options)
    has_samples = bool(samples or held_out)
    is_wanted_by_target = has_samples and any(target.info.int8 == "static" for target in targets)
    prefers_static = options.symmetric or is_wanted_by_target
    method = choose_method(
        source, options.precision, options.quantization, prefers_static, has_samples
    )

    split = split_samples(prober, samples, held_out)
    steps = model.steps.pipeline if model.steps else None
    varying = _has_varying_shape(baseline)
    detector = None if options.measure else detector_for(steps, split, varying)
    with library_errors(), counting_elements(source, replace(runtime, optimizes=False)) as cost_of:
        inputs = gather_inputs(prober, split, [path.probes for path in paths], method, cost_of)
    task, answers = task_of(model, split), None
    if not (options.measure or task.is_answer or detector):
        answers = answer_gate(model, split.held_out, exact.path, runtime, prober.store)
    gate_for = partial(build_gate, inputs, baseline.outputs, varying, task, answers, detector)
    # Images in which nothing is detected say little about a layer.
    telling = list(filter(detector.count, split.calibration)) if detector else []
    runner = TrialRunner(
        model,
        source,
        gate_for(options.min_agreement),
        telling or split.calibration,
        layouts_of(split.calibration, baseline.outputs, detector.outputs if detector else ()),
        runtime,
        is_fp16=method == "fp16",
        forbidden=options.forbid_op,
        output=options.output_path(),
        targets=list(targets),
    )

    feed, feeds = split.held_out[0].feed, [probe.feed for probe in split.calibration]
    with library_errors():
        if method == "fp16":
            further = [*runner.gate.other_sizes.probes, *inputs.example.probes]
            feeds += [probe.feed for probe in further]
            choices = fp16_choices(source, feeds, runtime, Detector.of(steps) is not None)
        elif method == "static":
            choices = static_choices(
                source, feeds, runtime, options.symmetric, options.forbid_op, bool(options.target)
            )
        else:
            is_blind = split.is_generated and not inputs.example.is_varied
            unseen = [is_blind and holds_columns(spec) for spec in model.plan.specs]
            choices = dynamic_choices(source, unseen, is_portable=bool(options.target))
        search = partial(_search, choices=choices, most_trials=options.trials)
        runs = search(runner, timed=partial(speed_of, runtime, exact.path, feed=feed))
        passed = runs[-1].trial.passed
        advised = None if passed else passing_agreement(runner, runs, gate_for, search)
    approximation = Approximation(
        precision=options.precision,
        quantization=None if method == "fp16" else method,
        symmetric=options.symmetric,
        runtime=runtime.description,
        calibration_samples=count_samples(split.calibration),
        held_out_samples=count_samples(split.held_out),
        generated_samples=split.is_generated,
        layers=len(choices.layers),
        out_of_range=sorted(choices.out_of_range),
        float32_bytes=source.size_bytes,
        trials=[run.trial for run in runs],
        positions=sorted(choices.positions),
        compared_sizes=inputs.sized.sizes(),
        passing_agreement=advised,
    )
    if not passed:
        return Approximated(approximation, None, list(targets.values()))
    file, checks = runs[-1].file, []
    for target, check in targets.items():
        if scores := runs[-1].on_targets.get(target.name):
            speed = speed_of(target, exact.path, file.path, feed)
            check = replace(check, verdict="approximation", gate=scores, speed=speed)
        checks.append(check)
    return Approximated(approximation, file, checks)


def _has_varying_shape(baseline: Baseline) -> list[bool]:
    """Tell for each output whether its shape depends on the values of the inputs."""
    assert baseline.comparison is not None
    both = zip(baseline.comparison.scales, baseline.analysis.has_data_dependent_shape, strict=False)
    return [scale.variable_length or is_data_dependent for scale, is_data_dependent in both]


def _search(
    runner: TrialRunner,
    choices: Choices,
    most_trials: int,
    timed: Callable[[Path], float | None] = lambda path: None,
) -> list[TrialRun]:
    """Run trials until one passes, and return them all. The first keeps no layer in float32."""
    runs: list[TrialRun] = []

    def run(setting: Setting, kept: list[Layer]) -> None:
        context.progress(
            f"Trial {len(runs) + 1} of at most {most_trials}: "
            f"{len(kept)} of {len(choices.layers)} layers in float32"
            + (f", after {runs[-1].trial.problem or runs[-1].trial.weakest}" if runs else "")
        )
        if outcome := runner.run(setting, kept):
            trial = replace(outcome.trial, speed=timed(outcome.file.path))
            runs.append(replace(outcome, trial=trial))

    run(_best_setting(runner, choices.settings, []), [])
    if not runs:
        precision = "fp16" if runner.is_fp16 else "int8"
        raise ExportError(
            f"No weight of this graph can be held in {precision}.", "Drop --precision."
        )
    if not runs[0].trial.passed:
        for setting, kept in _candidates(runner, choices, runs[0], most_trials - 1):
            run(setting, kept)
            if runs[-1].trial.passed:
                break
    return runs


def _candidates(
    runner: TrialRunner, choices: Choices, first: TrialRun, steps: int
) -> Iterator[tuple[Setting, list[Layer]]]:
    """Yield each setting to try after the first, with ever more layers that stay in float32.

    Settings and layers are ranked on the calibration samples, never on the held-out ones.
    """
    count, setting, settings = len(choices.layers), first.setting, choices.settings
    if steps and (slower := choices.slower_settings()):
        other = _best_setting(runner, slower, [])
        losses = [runner.loss(each, frozenset(), 2 * _RANKING_PROBES) for each in (setting, other)]
        if losses[0] > _WORTH_A_SLOWER_SETTING * losses[1]:
            setting, settings, steps = other, slower, steps - 1
            yield setting, []
    if not (steps and (most := int(_MAX_SHARE_IN_FLOAT * count))):
        return
    losses = _losses(runner, setting, first.failed_probe, choices)
    growing = growing_choices(choices.blocks, losses, most)
    # The error of the worst layers hides what a setting does to the others, so choose again.
    # Most layers must stay converted for that, or those that a setting harms are left out too.
    few = min(math.ceil(count / 8) + 1, math.ceil(count / 3))
    hidden = max((kept for kept in growing if len(kept) <= few), key=len, default=[])
    best = _best_setting(runner, settings, hidden)
    yield from ((best, kept) for kept in spread(growing, steps))


def _best_setting(runner: TrialRunner, settings: list[Setting], kept: list[Layer]) -> Setting:
    """Return the fastest setting whose loss is within a tenth of the lowest."""
    losses = []
    for number, setting in enumerate(settings if len(settings) > 1 else (), 1):
        context.progress(f"Trying {setting.label} ({number} of {len(settings)})")
        losses.append(runner.loss(setting, nodes_of(kept), 2 * _RANKING_PROBES))
    good = (s for s, loss in zip(settings, losses, strict=False) if loss <= 1.1 * min(losses))
    return next(good, settings[0])


def _losses(
    runner: TrialRunner, setting: Setting, failed_probe: Probe | None, choices: Choices
) -> list[float]:
    """Return for each block the loss when it alone is converted."""
    every, losses = nodes_of(choices.layers), []
    for number, block in enumerate(choices.blocks, 1):
        context.progress(f"Ranking the layers by their error ({number} of {len(choices.blocks)})")
        kept = every - nodes_of(block.layers)
        losses.append(runner.loss(setting, kept, _RANKING_PROBES, failed_probe))
    return losses


@contextmanager
def library_errors() -> Iterator[None]:
    """Turn a library's failure on an unusual graph into a short error."""
    try:
        yield
    except (OnnxportError, OSError):
        raise
    except Exception as error:
        raise ExportError(
            f"This graph cannot be converted: {brief(error)}",
            "Try another --precision or --quantization. -v shows the traceback.",
        ) from error
