"""The approximating stage: looks for the smallest fp16 or int8 file that passes the gate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from onnx import TensorProto

from onnxport._support import context
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel
from onnxport.errors import ExportError, InputError, OnnxportError, brief
from onnxport.graph import store
from onnxport.graph.model_file import ModelFile
from onnxport.options import Options
from onnxport.precision import half, integer, ranges
from onnxport.precision.answer_gate import answer_gate
from onnxport.precision.cost import counting_elements
from onnxport.precision.gate import build_gate, layouts_of
from onnxport.precision.missed import passing_agreement
from onnxport.precision.paths import with_each_path
from onnxport.precision.positions import position_nodes
from onnxport.precision.size_probes import probe_sizes
from onnxport.precision.source import Layer, Setting, Source, nodes_of
from onnxport.precision.split import count_samples, split_samples
from onnxport.precision.trials import TrialRun, TrialRunner
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.result import Approximation
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.verifying.check import CheckedPath

_RANKING_PROBES = 8
_MAX_SHARE_IN_FLOAT = 0.75


@dataclass(frozen=True)
class _Choices:
    settings: list[Setting]
    """The ways to convert, fastest first."""
    layers: list[Layer]
    """The layers that may stay in float32."""
    out_of_range: frozenset[str]
    """The nodes that must, since fp16 cannot hold their values."""
    positions: frozenset[str]
    """The nodes that must, since fp16 would round their positions or indices."""


def approximate(
    exact: ModelFile,
    model: PreparedModel,
    baseline: Baseline,
    paths: Sequence[CheckedPath],
    samples: list[Sample],
    held_out: list[Sample],
    options: Options,
) -> tuple[Approximation, ModelFile | None]:
    """All trials, and the file of the one that passed the gate, if any did."""
    source = Source.open(exact.graph_path)
    method = _method(source, options, has_samples=bool(samples or held_out))
    split = split_samples(model, baseline.probes, samples, held_out)
    with _library_errors(), counting_elements(source, options) as cost_of:
        real = [] if split.is_generated else split.calibration
        sized = with_each_path(probe_sizes(baseline, real, cost_of), paths, method == "fp16")
    runtime, answers = OnnxRuntime.from_options(options), None
    if not options.measure:
        answers = answer_gate(model, split.held_out, exact.path, runtime, baseline.probes.store)
    gate_for = partial(build_gate, baseline, split.held_out, sized, model.measure, answers)
    gate = gate_for(options.min_agreement)
    layouts = layouts_of(split.calibration, baseline.outputs)
    runner = TrialRunner(source, gate, split.calibration, layouts, options)
    with _library_errors():
        choices = _choices(source, method, split.calibration, gate.other_sizes.probes, options)
        search = partial(_search, choices=choices, options=options)
        runs = search(runner)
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
    return approximation, runs[-1].file if passed else None


def _search(runner: TrialRunner, choices: _Choices, options: Options) -> list[TrialRun]:
    """Each trial, up to the first that passes. The first keeps no layer in float32."""
    runs: list[TrialRun] = []

    def run(setting: Setting, kept: list[Layer]) -> None:
        context.progress(
            f"Trial {len(runs) + 1} of at most {options.trials}: "
            f"{len(kept)} of {len(choices.layers)} layers in float32"
            + (f", after {runs[-1].trial.problem or runs[-1].trial.weakest}" if runs else "")
        )
        if outcome := runner.run(setting, kept):
            runs.append(outcome)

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


def _method(source: Source, options: Options, has_samples: bool) -> str:
    """One of "fp16", "static" and "dynamic"."""
    if not any(t.data_type == TensorProto.FLOAT and t.dims for t in store.tensors(source.model)):
        raise InputError(
            "--precision converts float32 weights, and this graph has none.",
            "Drop it, or give the model float32 weights and inputs.",
        )
    if options.precision == "fp16":
        return "fp16"
    method = options.quantization
    if method == "auto":
        method = "static" if options.symmetric or integer.is_convolutional(source) else "dynamic"
    if method == "static" and not has_samples:
        raise InputError(
            "Static int8 needs real inputs. It fixes the range of every tensor from them, and the "
            "ranges of noise are not those of your data.",
            "Pass --samples with a few hundred, or --precision fp16, which needs none.",
        )
    return method


def _choices(
    source: Source,
    method: str,
    calibration: Sequence[Probe],
    other_sizes: Sequence[Probe],
    options: Options,
) -> _Choices:
    runtime = OnnxRuntime.from_options(options, optimizes=False)
    out_of_range = positions = frozenset[str]()
    if method == "fp16":
        feeds = [probe.feed for probe in (*calibration, *other_sizes)]
        seen = ranges.observe(source, feeds, runtime)
        out_of_range = half.out_of_range(source, seen)
        positions = position_nodes(source.model.graph, seen)
        settings = half.settings(source, out_of_range | positions)
        nodes = list(source.model.graph.node)
    elif method == "dynamic":
        settings, nodes = integer.dynamic_settings(source), integer.dynamic_nodes(source)
    else:
        seen = ranges.observe(source, [probe.feed for probe in calibration], runtime)
        settings = integer.static_settings(source, seen, options.symmetric)
        nodes = integer.static_nodes(source)
    if not nodes:
        raise ExportError(
            f"The graph has no layer that {method} int8 applies to.",
            "Try the other --quantization, or --precision fp16.",
        )
    return _Choices(settings, source.layers(nodes), out_of_range, positions)


def _candidates(
    runner: TrialRunner, choices: _Choices, first: TrialRun, steps: int
) -> Iterator[tuple[Setting, list[Layer]]]:
    """Each setting to try after the first, with ever more layers that stay in float32.

    Settings and layers are ranked on the calibration samples, never on the held-out ones.
    """
    settings, layers = choices.settings, choices.layers
    most = int(_MAX_SHARE_IN_FLOAT * len(layers))
    if most and steps:
        ranked = _most_sensitive_first(runner, first, layers)[:most]
        # The error of the worst layers hides what a setting does to the others, so choose again.
        # Most layers must stay converted for that, or those that a setting harms are left out too.
        hidden = min(math.ceil(len(layers) / 8) + 1, math.ceil(len(layers) / 3))
        best = _best_setting(runner, settings, ranked[:hidden])
        # The counts grow quadratically, since a few layers usually cause most of the error.
        counts = {round(most * (step / steps) ** 2) or 1 for step in range(1, steps + 1)}
        yield from ((best, ranked[:count]) for count in sorted(counts))


def _best_setting(runner: TrialRunner, settings: list[Setting], kept: list[Layer]) -> Setting:
    """The fastest setting whose loss is within a tenth of the lowest."""
    losses = []
    for number, setting in enumerate(settings if len(settings) > 1 else (), 1):
        context.progress(f"Trying {setting.label} ({number} of {len(settings)})")
        losses.append(runner.loss(setting, nodes_of(kept), 2 * _RANKING_PROBES))
    good = (s for s, loss in zip(settings, losses, strict=False) if loss <= 1.1 * min(losses))
    return next(good, settings[0])


def _most_sensitive_first(runner: TrialRunner, first: TrialRun, layers: list[Layer]) -> list[Layer]:
    """By the loss when that layer alone is converted."""
    every, losses = nodes_of(layers), {}
    for number, layer in enumerate(layers, 1):
        context.progress(f"Ranking the layers by their error ({number} of {len(layers)})")
        kept = every - layer.nodes
        losses[layer] = runner.loss(first.setting, kept, _RANKING_PROBES, first.failed_size)
    return sorted(layers, key=lambda layer: -losses[layer])


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except (OnnxportError, OSError):
        raise
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime's tools cannot convert this graph: {brief(error)}",
            "Try another --precision or --quantization. -v shows the traceback.",
        ) from error
