"""The approximating stage: looks for the smallest fp16 or int8 file that passes the gate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxport._support import context
from onnxport.building.inputs.samples import Sample
from onnxport.errors import ExportError, OnnxportError, brief
from onnxport.evaluating.task import Task
from onnxport.graph.packing import ModelFile
from onnxport.options import Options
from onnxport.precision.choices import (
    Choices,
    choose_method,
    dynamic_choices,
    fp16_choices,
    static_choices,
)
from onnxport.precision.detection_gate import Detector
from onnxport.precision.float_layers import Layer
from onnxport.precision.gate_inputs import (
    count_samples,
    gather_inputs,
    holds_columns,
    split_samples,
)
from onnxport.precision.gate_maker import GateMaker
from onnxport.precision.missed import passing_agreement
from onnxport.precision.output_errors import layouts_of
from onnxport.precision.ranking import best_setting, candidates
from onnxport.precision.source import Setting, Source, counting_elements
from onnxport.precision.trials import TrialRun, TrialRunner, speed_of
from onnxport.probing.baseline import Baseline
from onnxport.probing.prober import Prober
from onnxport.result import Approximation, TargetCheck
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.targets.target_process import TargetProcess
from onnxport.verifying.check import CheckedPath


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
    data: Task[Any] | None,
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
    with library_errors(), counting_elements(source, replace(runtime, optimizes=False)) as cost_of:
        inputs = gather_inputs(prober, split, [path.probes for path in paths], method, cost_of)
    maker = GateMaker(
        prober,
        exact.path,
        runtime,
        baseline.outputs,
        _has_varying_shape(baseline),
        bool(options.measure),
        data,
        options.max_drop,
    )
    gates = (gates_for := maker.prepared(inputs))(options.min_agreement)
    detector = gates.held_out.detection_gate and gates.held_out.detection_gate.detector
    # Images in which nothing is detected say little about a layer.
    telling = list(filter(detector.count, split.calibration)) if detector else []
    runner = TrialRunner(
        model,
        source,
        gates,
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
            steps = model.steps.pipeline if model.steps else None
            choices = fp16_choices(source, feeds, runtime, Detector.of(steps) is not None)
        elif method == "static":
            choices = static_choices(
                source, feeds, runtime, options.symmetric, options.forbid_op, bool(options.target)
            )
        else:
            is_blind = split.is_generated and not inputs.example.is_varied
            unseen = [is_blind and holds_columns(spec) for spec in model.plan.specs]
            real = [] if split.is_generated else feeds
            choices = dynamic_choices(
                source, real, runtime, unseen, options.forbid_op, bool(options.target)
            )
        search = partial(_search, choices=choices, most_trials=options.trials)
        runs = search(runner, timed=partial(speed_of, runtime, exact.path, feed=feed))
        passed = runs[-1].trial.passed
        advised = None if passed else passing_agreement(runner, runs, gates_for, search)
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
        choosing_samples=count_samples(split.choosing) if gates.choosing else 0,
    )
    if not passed:
        return Approximated(approximation, None, list(targets.values()))
    _tell_doubts(approximation, runs, has_chosen=gates.choosing is not None)
    file, checks = runs[-1].file, []
    for target, check in targets.items():
        if scores := runs[-1].on_targets.get(target.name):
            speed = speed_of(target, exact.path, file.path, feed)
            check = replace(check, verdict="approximation", gate=scores, speed=speed)
        checks.append(check)
    return Approximated(approximation, file, checks)


def _tell_doubts(found: Approximation, runs: Sequence[TrialRun], has_chosen: bool) -> None:
    """Say where the figures of the file that passed may be too good."""
    if found.generated_samples:
        return
    if turned_down := sum(run.is_turned_down for run in runs):
        context.caveat(
            f"The held-out samples turned down {turned_down} of the files before this one, so its "
            "figures are a little flattering."
        )
    elif len(runs) > 1 and not has_chosen:
        context.caveat(
            "There are too few samples to choose on some and to report from others, so the figures "
            "are a little flattering."
        )
    if excused := runs[-1].excused:
        context.caveat(
            "The gate holds on --held-out. On --samples, which are harder, the file has only "
            f"{min(excused, key=lambda score: score.margin)}."
        )
    for score in runs[-1].trial.scores:
        worst = score.interval[score.at_most] if score.interval else score.value
        if replace(score, value=worst).margin >= 0:
            continue
        limit = f"is at least {score.required:g}: it may be {worst:.3f}"
        if score.float32 is not None:
            allowed, drop = (round(abs(end - score.float32), 6) for end in (score.required, worst))
            limit = f"is worse by at most {allowed:.3g}: it may be by {drop:.3f}"
        count = score.raw_files or found.held_out_samples
        context.caveat(
            f"{count} held-out samples are too few to tell whether {score.measure} {limit}."
        )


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

    run(best_setting(runner, choices.settings, []), [])
    if not runs:
        precision = "fp16" if runner.is_fp16 else "int8"
        raise ExportError(
            f"No weight of this graph can be held in {precision}.", "Drop --precision."
        )
    if not runs[0].trial.passed:
        remaining = candidates(runner, choices, runs[0], most_trials - 1)
        for candidate in remaining:
            # The very next file would pass by luck as often as by being better.
            run(*(next(remaining, candidate) if _just_missed(runs[-1]) else candidate))
            if runs[-1].trial.passed:
                break
    return runs


def _just_missed(run: TrialRun) -> bool:
    """Tell whether the held-out samples turned a file down that had layers in float32 already."""
    return run.is_turned_down and bool(run.kept) and not run.trial.problem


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
