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
from onnxport.building.prepared import PreparedModel
from onnxport.errors import ExportError, OnnxportError, brief
from onnxport.graph import store
from onnxport.graph.model_file import ModelFile
from onnxport.options import Options
from onnxport.precision.answer_gate import answer_gate
from onnxport.precision.choices import Choices, choices_for, method_for
from onnxport.precision.cost import counting_elements
from onnxport.precision.example_check import example_check
from onnxport.precision.gate import build_gate, layouts_of
from onnxport.precision.islands import growing_choices, spread
from onnxport.precision.missed import passing_agreement
from onnxport.precision.paths import with_each_path
from onnxport.precision.size_probes import holds_columns, in_batches, probe_sizes
from onnxport.precision.source import Layer, Setting, Source, nodes_of
from onnxport.precision.speed import speed_in, speed_on
from onnxport.precision.split import count_samples, split_samples
from onnxport.precision.task import task_of
from onnxport.precision.trials import TrialRun, TrialRunner
from onnxport.probing.baseline import Baseline
from onnxport.result import Approximation, TargetCheck
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.verifying.check import CheckedPath

_RANKING_PROBES = 8
_MAX_SHARE_IN_FLOAT = 0.75


@dataclass(frozen=True)
class Approximated:
    approximation: Approximation
    file: ModelFile | None
    """That of the trial which passed the gate, if any did."""
    targets: list[TargetCheck]


def approximate(
    exact: ModelFile,
    model: PreparedModel,
    baseline: Baseline,
    paths: Sequence[CheckedPath],
    samples: list[Sample],
    held_out: list[Sample],
    options: Options,
    targets: Mapping[TargetProcess, TargetCheck],
) -> Approximated:
    """`targets` has each with its check of the float32 graph."""
    source = Source.open(exact.graph_path)
    method = method_for(source, options, list(targets), has_samples=bool(samples or held_out))
    split = split_samples(model, baseline.probes, samples, held_out)
    with _library_errors(), counting_elements(source, options) as cost_of:
        real = [] if split.is_generated and not model.plan.tensors else split.calibration
        sized = with_each_path(probe_sizes(baseline, real, cost_of), paths, method == "fp16")
    if method == "dynamic":
        sized = replace(sized, batches=in_batches(baseline, split.held_out))
    runtime, answers = OnnxRuntime.from_options(options), None
    task, example = task_of(model, split), example_check(baseline.probes, method == "static")
    if not (options.measure or task.is_answer):
        answers = answer_gate(model, split.held_out, exact.path, runtime, baseline.probes.store)
    gate_for = partial(build_gate, baseline, split, sized, example, task, answers)
    gate = gate_for(options.min_agreement)
    layouts = layouts_of(split.calibration, baseline.outputs)
    runner = TrialRunner(source, gate, split.calibration, layouts, options, list(targets))
    feed = split.held_out[0].feed
    timed = partial(speed_in, runtime, exact.path, feed=feed)
    with _library_errors():
        further = [*gate.other_sizes.probes, *example.probes]
        is_blind = split.is_generated and not example.is_varied
        unseen = [is_blind and holds_columns(spec) for spec in model.plan.specs]
        choices = choices_for(source, method, split.calibration, further, unseen, options)
        search = partial(_search, choices=choices, options=options)
        runs = search(runner, timed=timed)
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
        float32_bytes=store.total_bytes(source.model),
        trials=[run.trial for run in runs],
        positions=sorted(choices.positions),
        compared_sizes=sized.sizes(),
        passing_agreement=advised,
    )
    if not passed:
        return Approximated(approximation, None, list(targets.values()))
    file, checks = runs[-1].file, []
    for target, check in targets.items():
        if scores := runs[-1].on_targets.get(target.name):
            speed = speed_on(target, exact.path, file.path, feed)
            check = replace(check, verdict="approximation", gate=scores, speed=speed)
        checks.append(check)
    return Approximated(approximation, file, checks)


def _search(
    runner: TrialRunner,
    choices: Choices,
    options: Options,
    timed: Callable[[Path], float | None] = lambda path: None,
) -> list[TrialRun]:
    """Each trial, up to the first that passes. The first keeps no layer in float32."""
    runs: list[TrialRun] = []

    def run(setting: Setting, kept: list[Layer]) -> None:
        context.progress(
            f"Trial {len(runs) + 1} of at most {options.trials}: "
            f"{len(kept)} of {len(choices.layers)} layers in float32"
            + (f", after {runs[-1].trial.problem or runs[-1].trial.weakest}" if runs else "")
        )
        if outcome := runner.run(setting, kept):
            trial = replace(outcome.trial, speed=timed(outcome.file.path))
            runs.append(replace(outcome, trial=trial))

    run(_best_setting(runner, choices.settings, []), [])
    if not runs:
        raise ExportError(
            f"No weight of this graph can be held in {options.precision}.", "Drop --precision."
        )
    if not runs[0].trial.passed:
        for setting, kept in _candidates(runner, choices, runs[0], options.trials - 1):
            run(setting, kept)
            if runs[-1].trial.passed:
                break
    return runs


def _candidates(
    runner: TrialRunner, choices: Choices, first: TrialRun, steps: int
) -> Iterator[tuple[Setting, list[Layer]]]:
    """Each setting to try after the first, with ever more layers that stay in float32.

    Settings and layers are ranked on the calibration samples, never on the held-out ones.
    """
    count = len(choices.layers)
    if not (steps and (most := int(_MAX_SHARE_IN_FLOAT * count))):
        return
    growing = growing_choices(choices.blocks, _losses(runner, first, choices), most)
    # The error of the worst layers hides what a setting does to the others, so choose again.
    # Most layers must stay converted for that, or those that a setting harms are left out too.
    few = min(math.ceil(count / 8) + 1, math.ceil(count / 3))
    hidden = max((kept for kept in growing if len(kept) <= few), key=len, default=[])
    best = _best_setting(runner, choices.settings, hidden)
    yield from ((best, kept) for kept in spread(growing, steps))


def _best_setting(runner: TrialRunner, settings: list[Setting], kept: list[Layer]) -> Setting:
    """The fastest setting whose loss is within a tenth of the lowest."""
    losses = []
    for number, setting in enumerate(settings if len(settings) > 1 else (), 1):
        context.progress(f"Trying {setting.label} ({number} of {len(settings)})")
        losses.append(runner.loss(setting, nodes_of(kept), 2 * _RANKING_PROBES))
    good = (s for s, loss in zip(settings, losses, strict=False) if loss <= 1.1 * min(losses))
    return next(good, settings[0])


def _losses(runner: TrialRunner, first: TrialRun, choices: Choices) -> list[float]:
    """For each block, the loss when it alone is converted."""
    every, losses = nodes_of(choices.layers), []
    for number, block in enumerate(choices.blocks, 1):
        context.progress(f"Ranking the layers by their error ({number} of {len(choices.blocks)})")
        kept = every - nodes_of(block.layers)
        losses.append(runner.loss(first.setting, kept, _RANKING_PROBES, first.failed_probe))
    return losses


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except (OnnxportError, OSError):
        raise
    except Exception as error:
        raise ExportError(
            f"This graph cannot be converted: {brief(error)}",
            "Try another --precision or --quantization. -v shows the traceback.",
        ) from error
