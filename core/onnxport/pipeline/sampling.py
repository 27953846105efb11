"""Gathers the real inputs of a run: the user's, generated raw files, or an upstream part's."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxport._runner import pipeline
from onnxport._support import context
from onnxport._support.array_store import ArrayStore
from onnxport.answers.generated import write_harder_texts, write_raw_files
from onnxport.building.inputs.samples import Sample, read_samples
from onnxport.building.prepared import PreparedModel
from onnxport.building.steps.assembly import network_for
from onnxport.building.upstream import Upstream
from onnxport.errors import InputError
from onnxport.options import Options
from onnxport.probing.baseline import Baseline
from onnxport.runtimes.onnx_runtime import OnnxRuntime

_PROBES_PASSED_ON = 3


@dataclass(frozen=True)
class Samples:
    given: list[Sample]
    held_out: list[Sample]
    generated: list[Sample]
    """They are verified like the others, but say nothing about real data, so no gate uses them."""

    @property
    def all(self) -> list[Sample]:
        return [*self.given, *self.held_out, *self.generated]

    def for_next_part(self, path: Path, model: PreparedModel, baseline: Baseline) -> Upstream:
        """`path` is the model's verified file. A few probes stand in where there is no sample."""
        usual = [] if self.all else [probe for probe in baseline.probes if probe.is_usual]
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
        return Samples(*(upstream.passed_on(group, model, runtime, arrays) for group in groups))
    if upstream:
        context.caveat(
            "No input has the name of an output of the part before, so none was fed by it."
        )
    # Calibration and the gate choose among single samples.
    singly = options.precision != "fp32"
    steps = model.steps.pipeline if model.steps else None
    given = read_samples(options.samples, model.plan, arrays, singly, steps)
    held_out = read_samples(options.held_out, model.plan, arrays, singly, steps)
    needs_more = model.built.generates_samples and options.verify
    generated = _generated(model, arrays) if needs_more and not _suffice(given, steps) else []
    return Samples(given, held_out, generated)


def _suffice(samples: list[Sample], steps: pipeline.Pipeline | None) -> bool:
    """Texts must differ in length, or no batch of them has padding."""
    if steps is None:
        return False
    shapes = {s.feed[0].shape for s in samples if s.file and steps.takes(s.file)}
    return len(shapes) >= (2 if steps.takes_text else 1)


def _generated(model: PreparedModel, arrays: ArrayStore) -> list[Sample]:
    if not (model.steps and (steps := model.steps.pipeline).can_prepare):
        return []
    folder = Path(tempfile.mkdtemp(dir=arrays.folder)) / "generated"
    if not write_raw_files(steps.steps[0].to_dict(), folder):
        return []
    write_harder_texts(steps, folder)
    try:
        return read_samples(folder, model.plan, arrays, steps=steps)
    except InputError as error:
        context.notice(f"No sample could be generated, so give --samples. {error.message}")
        return []
