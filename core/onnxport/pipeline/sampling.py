"""Gathers the real inputs of a run: the user's, generated raw files, or an upstream part's."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxport._runner import pipeline
from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport.answers.generated import write_pair, write_raw_files
from onnxport.answers.questions import write_questions
from onnxport.building.inputs.samples import Sample, read_samples
from onnxport.building.prepared import PreparedModel
from onnxport.building.steps import network_for
from onnxport.building.upstream import Upstream
from onnxport.errors import InputError
from onnxport.evaluating.task import Task
from onnxport.options import Options
from onnxport.probing.prober import Prober
from onnxport.runtimes.onnx_runtime import OnnxRuntime

_PROBES_PASSED_ON = 3
_CALIBRATING, _COMPARED = 64, 50
"""How many of the labelled examples become samples, if the user gives none."""


@dataclass(frozen=True)
class Samples:
    given: list[Sample]
    held_out: list[Sample]
    generated: list[Sample]
    """They are verified like the others, but say nothing about real data, so no gate uses them."""
    data: Task[Any] | None = None
    """The labelled data of the gate."""

    @property
    def all(self) -> list[Sample]:
        return [*self.given, *self.held_out, *self.generated]

    def for_next_part(self, path: Path, prober: Prober) -> Upstream:
        """Hand on the verified file at `path` with its samples, or else with a few probes."""
        model, usual = prober.model, [] if self.all else prober.usual
        noise = [Sample(f"from upstream {p.label}", p.feed, p.sizes) for p in usual]
        generated = [*self.generated, *noise[:_PROBES_PASSED_ON]]
        calls = network_for(model.plan, model.output_names)
        return Upstream(path, calls, self.given, self.held_out, generated)


def gather_samples(
    model: PreparedModel, options: Options, arrays: ArrayStore, upstream: Upstream | None
) -> Samples:
    if upstream and upstream.feeds(model):
        runtime = OnnxRuntime.from_options(options)
        groups: Sequence[Sequence[Sample]] = upstream.samples, upstream.held_out, upstream.generated
        given, held_out, generated = (
            upstream.passed_on(group, model, runtime, arrays) for group in groups
        )
        return Samples(given, held_out, generated)
    if upstream:
        context.caveat(
            "No input has the name of an output of the part before, so none was fed by it."
        )
    # Calibration and the gate choose among single samples.
    singly = options.precision != "fp32"
    steps = model.steps.pipeline if model.steps else None
    given = read_samples(options.samples, model.plan, arrays, singly, steps)
    held_out = read_samples(options.held_out, model.plan, arrays, singly, steps)
    data = _labelled(model, options.data) if options.data and singly else None
    if data and not (given or held_out):
        given, held_out = _samples_among(data, model, arrays)
    needs_more = model.built.generates_samples and options.verify
    generated = _generated(model, arrays) if needs_more and not _suffice(given, steps) else []
    return Samples(given, held_out, generated, data)


def _labelled(model: PreparedModel, path: Path) -> Task[Any]:
    from onnxport.evaluating.reading import read_task

    context.file_read(path)
    return read_task(path, model.steps.pipeline if model.steps else None, model.metadata)


def _samples_among(data: Task[Any], model: PreparedModel, arrays: ArrayStore) -> list[list[Sample]]:
    """Take some inputs from each part of the labelled data, to calibrate and to compare on."""
    from onnxport.precision.division import Division, files_of

    steps, division = model.steps.pipeline if model.steps else None, Division.of(data, model.seed)
    folder = Path(tempfile.mkdtemp(dir=arrays.folder))

    def read(position: int) -> list[Sample]:
        example = data.examples[position]
        if len(files := files_of(example)) == 1:
            path = files[0]
        elif steps and steps.takes_text:
            (path := folder / f"{position}.jsonl").write_text(json.dumps(example.source))
        else:
            raise InputError("The inputs of --data cannot calibrate.", "Give --samples too.")
        samples = read_samples(path, model.plan, arrays, True, steps)
        return [replace(sample, label=example.name) for sample in samples]

    parts = division.choosing[:_CALIBRATING], division.held_out[:_COMPARED]
    return [[sample for position in part for sample in read(position)] for part in parts]


def _suffice(samples: list[Sample], steps: pipeline.Pipeline | None) -> bool:
    """Return whether the samples can check the steps. Texts never do: all may be alike."""
    if steps is None or steps.takes_text:
        return False
    return any(sample.file and steps.takes(sample.file) for sample in samples)


def _generated(model: PreparedModel, arrays: ArrayStore) -> list[Sample]:
    if not (model.steps and (steps := model.steps.pipeline).can_prepare):
        return []
    folder = Path(tempfile.mkdtemp(dir=arrays.folder)) / "generated"
    if not write_raw_files(steps.steps[0].to_dict(), folder):
        return []
    write_pair(steps, folder)
    write_questions(steps, folder)
    samples, misfit = list[Sample](), None
    for file in sorted(folder.iterdir()):
        try:
            samples += read_samples(file, model.plan, arrays, steps=steps)
        except InputError as error:
            misfit = error.__cause__ or error.message
    if not samples:
        context.notice(
            f"No generated sample fits the file, so the runner may refuse most inputs: {misfit}. "
            "Free the axis with --dynamic, or give --samples that fit."
        )
    return [replace(sample, label=f"generated {sample.label}") for sample in samples]
