"""Splits the samples into those that calibrate an approximation and those that judge it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxport._support import context
from onnxport.building.inputs.example import drawing_like_example
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel
from onnxport.errors import InputError
from onnxport.probing.probes import Probe, ProbeSet
from onnxport.result import ProbeKind

_MAX_CALIBRATION = 128
_FEWEST_FILES = 4
_ENOUGH = 50
_GENERATED = 32


@dataclass(frozen=True)
class Split:
    calibration: list[Probe]
    held_out: list[Probe]
    is_generated: bool = False


def count_samples(probes: Sequence[Probe]) -> int:
    return sum(probe.sample.count if probe.sample else 1 for probe in probes)


def split_samples(
    model: PreparedModel, probes: ProbeSet, samples: list[Sample], held_out: list[Sample]
) -> Split:
    if not samples and not held_out:
        return _generated(model, probes)
    probe_of = {probe.sample: probe for probe in probes}
    rng = np.random.default_rng(model.seed)
    if not samples or not held_out:
        samples, held_out = _divided(samples or held_out, rng)
    # Copies of one image count once, and not at all if calibration has seen it.
    seen, fresh = {row for sample in samples for row in sample.row_hashes()}, []
    for sample in held_out:
        if seen.isdisjoint(rows := sample.row_hashes()):
            fresh.append(sample)
            seen |= rows
    if len(fresh) < 2:
        raise InputError(
            "Too few samples are left for the gate: it needs some that calibration has not seen.",
            f"Give more, and different ones; {_ENOUGH} held out is a fair start. One array counts "
            "as several samples only if its first axis is named batch, as by --dynamic 0=batch",
        )
    picks = sorted(rng.permutation(len(samples))[:_MAX_CALIBRATION])
    parts = Split([probe_of[samples[i]] for i in picks], [probe_of[s] for s in fresh])
    if count_samples(parts.held_out) < _ENOUGH:
        context.notice(f"With under {_ENOUGH} samples held out, the gate's figure is rough.")
    return parts


def _divided(samples: list[Sample], rng: np.random.Generator) -> tuple[list[Sample], list[Sample]]:
    """By file where there are several, since patches of one image resemble each other."""
    by_file = len({sample.label for sample in samples}) >= _FEWEST_FILES
    keys = [sample.label if by_file else str(index) for index, sample in enumerate(samples)]
    shuffled = rng.permutation(sorted(set(keys)))
    chosen = set(shuffled[: min(-(-len(shuffled) // 4), _MAX_CALIBRATION)])
    return (
        [sample for key, sample in zip(keys, samples, strict=True) if key in chosen],
        [sample for key, sample in zip(keys, samples, strict=True) if key not in chosen],
    )


def _generated(model: PreparedModel, probes: ProbeSet) -> Split:
    context.notice("The gate ran on generated inputs. Give --samples for a figure on real ones.")
    made = ProbeSet(model, probes.store)
    like_example = drawing_like_example(model.plan)
    add = partial(made.add, ProbeKind.VALUES, "generated", model.sizes)
    for number in range(_GENERATED + _GENERATED // 4):
        # A model may reject columns that were drawn apart, such as an end before its start.
        if not (model.plan.tensors and add(like_example(model.sizes, (model.seed, number, 1)))):
            add(probes.draw(model.sizes))
    if not (fifth := len(made.probes) // 5):
        raise InputError(
            "The model rejects most generated inputs.", "Give real ones with --samples."
        )
    return Split(made.probes[:fifth], made.probes[fifth:], is_generated=True)
