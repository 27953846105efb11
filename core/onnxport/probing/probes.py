"""The model's own answers, which the file is held to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from onnxport.building.inputs.samples import Sample
from onnxport.building.model.randomness import seeded
from onnxport.building.prepared import Subject
from onnxport.comparing.compare import Reruns
from onnxport.errors import InputError, brief
from onnxport.probing.rounding import rounded_otherwise, ties_broken_otherwise
from onnxport.spec import Array, Feed, Sizes

_GAINS = (1.0, 1.5, 0.6)


@dataclass(eq=False)
class Probe:
    label: str
    sizes: Sizes
    feed: Feed
    expected: list[Array]
    extreme: bool = False
    """Its values are far larger than usual, so only gross errors count."""
    sample: Sample | None = None
    _reruns: list[Iterator[list[Array]]] = field(default_factory=list)


@dataclass
class Reference:
    subject: Subject
    probes: list[Probe] = field(default_factory=list)
    rejected: list[tuple[Sizes, str]] = field(default_factory=list)
    _draws: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def run(self, feed: Feed) -> list[Array]:
        """The outputs of a first call."""
        self.subject.snapshot.restore()
        with seeded(self.subject.options.seed):
            return self.subject.run(feed)

    def draw(self, sizes: Sizes, gain: float | None = None) -> Feed:
        index = next(self._draws)
        return self.subject.draw(sizes, index, gain or _GAINS[index % len(_GAINS)])

    def add(self, label: str, sizes: Sizes, feed: Feed, extreme: bool = False) -> Probe | None:
        """A new probe, or None if the model rejects it."""
        try:
            self.probes.append(Probe(label, sizes, feed, self.run(feed), extreme))
        except Exception as error:
            self.rejected.append((sizes, brief(error, 160)))
            return None
        return self.probes[-1]

    def at(self, sizes: Sizes) -> Probe | None:
        """The probe at these sizes, made if there is none yet."""
        for probe in self.probes:
            if probe.sizes == sizes:
                return probe
        if any(sizes == other for other, _ in self.rejected):
            return None
        changed = (f"{n}={s}" for n, s in sizes.items() if s != self.subject.sizes[n])
        return self.add(", ".join(changed) or "fresh values", sizes, self.draw(sizes))

    def add_sample(self, sample: Sample) -> None:
        if (probe := self.add(f"sample {sample.label}", sample.sizes, sample.feed)) is None:
            raise InputError(
                f"The model rejects the sample {sample.label}: {self.rejected[-1][1]}",
                "Check its values, or remove it.",
            )
        probe.sample = sample

    def reruns(self, probe: Probe) -> Reruns:
        """Computed when first wanted, and kept for the next file that is checked."""
        if not probe._reruns:
            kinds = (rounded_otherwise, ties_broken_otherwise)
            probe._reruns = [itertools.tee(kind(self.subject, probe.feed))[0] for kind in kinds]
        return Reruns(*(itertools.tee(source)[1] for source in probe._reruns))
