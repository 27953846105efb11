"""Probes: inputs that a file is tried on, each with the model's own outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onnxport._support.array_store import ArrayStore
from onnxport.building.inputs.samples import Sample
from onnxport.building.inputs.syntax import format_sizes
from onnxport.building.model.randomness import seeded
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.compare import Reruns
from onnxport.errors import InputError, brief
from onnxport.probing.reruns import with_every_result_moved, with_other_rounding
from onnxport.probing.resized_samples import resized_like
from onnxport.probing.tie_breaks import with_other_tie_breaks, with_ties_as_wide_as_noise
from onnxport.result import ProbeKind
from onnxport.spec import Array, Feed, Sizes

_GAINS = (1.0, 1.5, 0.6)
"""Successive probes scale their noise by these in turn, so that its spread is not a constant."""


@dataclass(frozen=True, eq=False)
class Probe:
    kind: ProbeKind
    label: str
    """For people only."""
    sizes: Sizes
    feed: Feed
    expected: Sequence[Array]
    output_shapes: list[tuple[int, ...]]
    sample: Sample | None = None

    @property
    def is_usual(self) -> bool:
        """Whether its values are noise or real data, and not chosen to be hard."""
        return self.kind not in (ProbeKind.EXTREME, ProbeKind.SPECIAL)


@dataclass
class ProbeSet:
    """Makes the probes of one model. It grows as later stages ask about further sizes."""

    model: PreparedModel
    store: ArrayStore
    probes: list[Probe] = field(default_factory=list)
    rejected: list[tuple[Sizes, str]] = field(default_factory=list)
    """The sizes at which the model raised, with its error."""
    templates: Sequence[Feed] = ()
    """Samples that take the place of ordinary noise, once they are set."""
    _draws: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    _reruns: dict[Probe, list[Iterator[list[Array]]]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Probe]:
        return iter(self.probes)

    @property
    def first(self) -> Probe:
        return self.probes[0]

    def run(self, feed: Feed) -> list[Array]:
        """The outputs that the model gives on its first call, whatever has run since."""
        self.model.snapshot.restore()
        with seeded(self.model.seed):
            return self.model.run(feed)

    def draw(self, sizes: Sizes, gain: float | None = None) -> Feed:
        """Random inputs that no earlier call returned."""
        index = next(self._draws)
        noise = self.model.draw(sizes, index, gain or _GAINS[index % len(_GAINS)])
        return resized_like(noise, self.templates, index) if self.templates and not gain else noise

    def add(
        self, kind: ProbeKind, label: str, sizes: Sizes, feed: Feed, sample: Sample | None = None
    ) -> Probe | None:
        """The new probe, or None if the model raises on these inputs."""
        inputs = tuple(feed)
        try:
            outputs = self.run(inputs)
        except Exception as error:
            self.rejected.append((sizes, brief(error, 160)))
            return None
        expected = self.store.keep(outputs) if sample else outputs
        shapes = [output.shape for output in outputs]
        self.probes.append(Probe(kind, label, sizes, feed, expected, shapes, sample))
        return self.probes[-1]

    def add_random(self, sizes: Sizes) -> Probe | None:
        changed = format_sizes(sizes, unlike=self.model.sizes)
        kind = ProbeKind.SIZE if changed else ProbeKind.VALUES
        return self.add(kind, changed or "random values", sizes, self.draw(sizes))

    def add_sample(self, sample: Sample) -> None:
        label = f"sample {sample.label}"
        if not self.add(ProbeKind.SAMPLE, label, sample.sizes, sample.feed, sample):
            raise InputError(
                f"The model rejects the {label}: {self.rejected[-1][1]}",
                "Check its values, or remove it.",
            )

    def remove(self, probe: Probe) -> None:
        self.probes.remove(probe)

    def at(self, sizes: Sizes) -> Probe | None:
        """A probe at these sizes, made now if there is none. None if the model rejects them."""
        for probe in self.probes:
            if probe.sizes == sizes:
                return probe
        if any(sizes == other for other, _ in self.rejected):
            return None
        return self.add_random(sizes)

    def reruns(self, probe: Probe) -> Reruns:
        """Each is computed when it is first needed, and then kept for the next file to be checked.

        Those of samples are not kept, since there may be thousands.
        """
        kinds = (
            with_other_rounding,
            with_other_tie_breaks,
            with_every_result_moved,
            with_ties_as_wide_as_noise,
        )
        runs = [kind(self.model, probe.feed) for kind in kinds]
        if probe.sample:
            return Reruns(*runs)
        kept = self._reruns.setdefault(probe, runs)
        copies = []
        for index, source in enumerate(kept):
            kept[index], copy = itertools.tee(source)
            copies.append(copy)
        return Reruns(*copies)
