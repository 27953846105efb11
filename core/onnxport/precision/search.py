"""The approximating stage: looks for the smallest fp16 or int8 file that passes the gate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnx import TensorProto

from onnxport._support import context
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel
from onnxport.errors import ExportError, InputError, OnnxportError, brief
from onnxport.graph import store
from onnxport.graph.model_file import ModelFile
from onnxport.options import Options
from onnxport.precision import half, integer, ranges
from onnxport.precision.gate import build_gate
from onnxport.precision.source import Layer, Setting, Source, nodes_of
from onnxport.precision.split import count_samples, split_samples
from onnxport.precision.trials import TrialRunner
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.result import Approximation, Trial
from onnxport.runtimes.onnx_runtime import OnnxRuntime

_RANKING_PROBES = 8
_MAX_SHARE_IN_FLOAT = 0.75


@dataclass(frozen=True)
class _Choices:
    settings: list[Setting]
    """The ways to convert, fastest first."""
    layers: list[Layer]
    """The layers that may stay in float32."""
    out_of_range: frozenset[str]
    """The nodes that must."""


def approximate(
    exact: ModelFile,
    model: PreparedModel,
    baseline: Baseline,
    samples: list[Sample],
    held_out: list[Sample],
    options: Options,
) -> tuple[Approximation, ModelFile | None]:
    """All trials, and the file of the one that passed the gate, if any did."""
    source = Source.open(exact.graph_path)
    method = _method(source, options, has_samples=bool(samples or held_out))
    split = split_samples(model, baseline.probes, samples, held_out)
    gate = build_gate(baseline, split.held_out, model.measure, options.min_agreement)
    runner = TrialRunner(source, gate, split.calibration, options)
    with _library_errors():
        choices = _choices(source, method, split.calibration, gate.generated, options)
        trials, file = _search(runner, choices, options)
    approximation = Approximation(
        precision=options.precision,
        quantization=None if method == "fp16" else method,
        symmetric=options.symmetric,
        runtime=OnnxRuntime.from_options(options).description,
        calibration_samples=count_samples(split.calibration),
        held_out_samples=count_samples(split.held_out),
        generated_samples=split.is_generated,
        layers=len(choices.layers),
        out_of_range=sorted(choices.out_of_range),
        float32_bytes=store.total_bytes(source.model),
        trials=trials,
    )
    return approximation, file


def _search(
    runner: TrialRunner, choices: _Choices, options: Options
) -> tuple[list[Trial], ModelFile | None]:
    trials: list[Trial] = []
    for setting, kept in _candidates(runner, choices, options.trials):
        context.progress(
            f"Trial {len(trials) + 1} of at most {options.trials}: "
            f"{len(kept)} of {len(choices.layers)} layers in float32"
            + (f", after {trials[-1].scores[0]}" if trials else "")
        )
        if outcome := runner.run(setting, kept):
            trial, file = outcome
            trials.append(trial)
            if trial.passed:
                return trials, file
        elif not trials:
            raise ExportError(
                f"No weight of this graph can be held in {options.precision}.", "Drop --precision."
            )
    return trials, None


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
    generated: Sequence[Probe],
    options: Options,
) -> _Choices:
    runtime, out_of_range = OnnxRuntime.from_options(options, optimizes=False), frozenset[str]()
    if method == "fp16":
        seen = ranges.observe(source, [probe.feed for probe in (*calibration, *generated)], runtime)
        out_of_range = half.out_of_range(source, seen)
        settings, nodes = half.settings(source, out_of_range), list(source.model.graph.node)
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
    return _Choices(settings, source.layers(nodes), out_of_range)


def _candidates(
    runner: TrialRunner, choices: _Choices, max_trials: int
) -> Iterator[tuple[Setting, list[Layer]]]:
    """Each setting to try with the layers that stay in float32: first none, then ever more.

    Settings and layers are ranked on the calibration samples, never on the held-out ones.
    """
    settings, layers = choices.settings, choices.layers
    best = _best_setting(runner, settings, [])
    yield best, []
    most, steps = int(_MAX_SHARE_IN_FLOAT * len(layers)), max_trials - 1
    if most and steps:
        ranked = _most_sensitive_first(runner, best, layers)[:most]
        # The error of the worst layers hides what a setting does to the others, so choose again.
        best = _best_setting(runner, settings, ranked[: math.ceil(len(layers) / 8) + 1])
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


def _most_sensitive_first(
    runner: TrialRunner, setting: Setting, layers: list[Layer]
) -> list[Layer]:
    """By the loss when that layer alone is converted."""
    every, losses = nodes_of(layers), {}
    for number, layer in enumerate(layers, 1):
        context.progress(f"Ranking the layers by their error ({number} of {len(layers)})")
        losses[layer] = runner.loss(setting, every - layer.nodes, _RANKING_PROBES)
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
