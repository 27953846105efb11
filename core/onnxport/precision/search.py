"""Looks for the cheapest approximation that passes the gate, within a number of trials."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from onnxport._support import context
from onnxport.building.inputs.samples import Sample
from onnxport.errors import ExportError, InputError, OnnxportError, brief
from onnxport.graph import store
from onnxport.precision import half, integer, ranges
from onnxport.precision.missed import missed_gate
from onnxport.precision.source import Layer, Setting, Source, nodes_of
from onnxport.precision.split import count, split
from onnxport.precision.trials import Trials
from onnxport.probing.baseline import Evidence
from onnxport.result import Approximation

_RANKING_PROBES = 8
_MOST_IN_FLOAT = 0.75


@dataclass(frozen=True)
class Approximated:
    path: Path
    light: Path
    approximation: Approximation


def approximate(
    evidence: Evidence, exact: Path, samples: list[Sample], held_out: list[Sample]
) -> Approximated:
    """`exact` is the verified light model. Raises `MissedGate` if no trial passes."""
    source, options = Source.open(exact), evidence.subject.options
    method = _method(evidence, source, has_samples=bool(samples or held_out))
    parts = split(evidence.reference, samples, held_out)
    trials = Trials(evidence, source, parts)
    with _library_errors():
        settings, layers, unfit = _choices(trials, method)
        for setting, kept in _candidates(trials, settings, layers):
            context.progress(
                f"Trial {len(trials.made) + 1} of at most {options.trials}: "
                f"{len(kept)} of {len(layers)} layers in float32"
                + (f", after {trials.made[-1].scores[0]}" if trials.made else "")
            )
            if trials.passes(setting, kept):
                break
    found = Approximation(
        options.precision,
        None if method == "fp16" else method,
        options.symmetric,
        str(trials.runtime),
        count(parts.calibration),
        count(parts.held_out),
        parts.is_generated,
        len(layers),
        sorted(unfit),
        store.weight(source.light),
        trials.made,
    )
    if not trials.made[-1].passed:
        raise missed_gate(found)
    return Approximated(trials.path, trials.light, found)


def _method(evidence: Evidence, source: Source, has_samples: bool) -> str:
    options = evidence.subject.options
    if not any(t.data_type == TensorProto.FLOAT and t.dims for t in store.tensors(source.light)):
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


def _choices(trials: Trials, method: str) -> tuple[list[Setting], list[Layer], frozenset[str]]:
    """The ways to convert, the layers that may stay in float32, and the nodes that must."""
    source, unfit = trials.source, frozenset[str]()
    feeds = [probe.feed for probe in trials.split.calibration]
    if method == "fp16":
        seen = ranges.observe(source, [*feeds, *(p.feed for p in trials.others)], trials.runtime)
        unfit = half.out_of_range(source, seen)
        settings, nodes = half.settings(source, unfit), list(source.light.graph.node)
    elif method == "dynamic":
        settings, nodes = integer.dynamic_settings(source), integer.dynamic_nodes(source)
    else:
        seen = ranges.observe(source, feeds, trials.runtime)
        settings = integer.static_settings(source, seen, trials.options.symmetric)
        nodes = integer.static_nodes(source)
    if not nodes:
        raise ExportError(
            f"The graph has no layer that {method} int8 applies to.",
            "Try the other --quantization, or --precision fp16.",
        )
    return settings, source.layers(nodes), unfit


def _candidates(
    trials: Trials, settings: list[Setting], layers: list[Layer]
) -> Iterator[tuple[Setting, list[Layer]]]:
    """Settings and layers are ranked on the calibration samples, never on the held-out ones."""
    best = _best(trials, settings, [])
    yield best, []
    most, steps = int(_MOST_IN_FLOAT * len(layers)), trials.options.trials - 1
    if most and steps:
        ranked = _most_sensitive_first(trials, best, layers)[:most]
        # The worst layers drown what the settings do to the others.
        best = _best(trials, settings, ranked[: math.ceil(len(layers) / 8) + 1])
        sizes = {round(most * (step / steps) ** 2) or 1 for step in range(1, steps + 1)}
        yield from ((best, ranked[:size]) for size in sorted(sizes))


def _best(trials: Trials, settings: list[Setting], kept: list[Layer]) -> Setting:
    """The first are the fastest, and give way only to one that is clearly better."""
    losses = []
    for number, setting in enumerate(settings if len(settings) > 1 else (), 1):
        context.progress(f"Trying {setting.label} ({number} of {len(settings)})")
        losses.append(trials.loss(setting, nodes_of(kept), 2 * _RANKING_PROBES))
    good = (s for s, loss in zip(settings, losses, strict=False) if loss <= 1.1 * min(losses))
    return next(good, settings[0])


def _most_sensitive_first(trials: Trials, setting: Setting, layers: list[Layer]) -> list[Layer]:
    every, losses = nodes_of(layers), {}
    for number, layer in enumerate(layers, 1):
        context.progress(f"Ranking the layers by their harm ({number} of {len(layers)})")
        losses[layer] = trials.loss(setting, every - layer.nodes, _RANKING_PROBES)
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
