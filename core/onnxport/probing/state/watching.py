"""Runs a stateful model on sequences of calls, and notes what each call leaves in its places."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from onnxport.building.inputs.plan import BATCH, nearest_allowed
from onnxport.building.inputs.samples import Sample
from onnxport.building.model.arguments import Nest
from onnxport.building.model.inference import seeded
from onnxport.building.model.places import ABSENT, Place
from onnxport.building.model.state import NUMBER_TYPES, mapped, nested
from onnxport.building.prepared import CallSequence, PreparedModel
from onnxport.errors import brief
from onnxport.following.numbers import unwrapped
from onnxport.probing.budget import Priority
from onnxport.spec import Feed, Sizes

MOST_FORMS = 17
_MOST_CALLS, _FEWEST_CALLS, _SHORT = 1024, 8, 24
_MOST_VALUES = 2**21
"""A sequence ends early once its inputs and outputs, or its state, hold this many values."""
_GAINS = (1.0, 0.01, 1.0, 30.0, 0.3, 3.0)
_CONSTANTS = (str, bytes, Enum, type(None), torch.dtype, torch.device, torch.nn.Module)


class UnliftableState(Exception):
    """The message is why the state cannot become inputs and outputs."""


@dataclass(frozen=True)
class Seen:
    """A tensor or a number that a place held."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    number: type | None
    low: float
    high: float
    value: Any = field(compare=False)
    """Of a tensor, it is kept only before the first call."""


@dataclass(frozen=True)
class Sighting:
    """What the places held after one call: each as a constant, a `Seen` or a `Nest` of those."""

    values: Sequence[Any]
    sizes: Sizes

    @property
    def leaves(self) -> dict[tuple[Any, ...], Any]:
        """Each by the position of its place and the keys that lead to it."""
        found: dict[tuple[Any, ...], Any] = {}
        for index, value in enumerate(self.values):
            mapped(found.__setitem__, value, (index,))
        return found

    @property
    def outline(self) -> Hashable:
        return tuple(map(outline_of, self.values))


def outline_of(value: Any) -> tuple[Any, ...]:
    """Return a key that is equal for values of the same form."""
    if isinstance(value, Nest):
        return type(value.original), tuple(value.keys), tuple(map(outline_of, value.items))
    if isinstance(value, Seen):
        return value.dtype, len(value.shape), value.number
    return type(value), value


class Watcher:
    """Collects the sequences that a file is held to, and the sightings of the state on the way."""

    def __init__(self, model: PreparedModel, places: Sequence[tuple[str, Place]], cost: float):
        self._model, self._places = model, places
        self._count = int(np.clip(Priority.LIKELY.limit / cost, _FEWEST_CALLS, _MOST_CALLS))
        self._draws = 0
        self._outlines: set[Hashable] = set()
        self.sequences: list[CallSequence] = []
        self.sightings: list[Sighting] = []
        self.held_axes: list[str] = []
        """The axes that the state follows, and that keep their size within a sequence."""
        model.snapshot.restore()
        self.fresh = self.sighting(self._contents(), {}, keeps_values=True)

    def watch(self, samples: Sequence[Sample]) -> None:
        base, short = self._model.sizes, min(_SHORT, self._count)
        if failure := self._run("random values", self._noise([base] * self._count), needed=2):
            raise UnliftableState(f"the model fails on its second call: {failure}")
        others = {name: self._other_sizes(name) for name in base}
        for name, sizes in others.items():
            for size in sizes[:3]:
                self._run(f"{name}={size}", self._noise([base | {name: size}] * (short // 2)))
        self.held_axes = [name for name in base if self._is_held(name, others[name])]
        rng = np.random.default_rng(self._model.seed)
        free = {n: [base[n], *sizes] for n, sizes in others.items() if n not in self.held_axes}
        for _ in range(2 if free else 0):
            changing = [{n: int(rng.choice(s)) for n, s in free.items()} for _ in range(short)]
            self._run("changing sizes", self._noise(base | sizes for sizes in changing))
        self._run("loud and quiet values", self._noise([base] * short, _GAINS))
        if samples:
            first = samples[0].sizes
            alike = (s for s in samples if all(s.sizes[n] == first[n] for n in self.held_axes))
            calls = ((s.sizes, tuple(s.feed)) for s in islice(cycle(alike), self._count))
            self._run("the samples", calls, is_real=True)

    def sighting(self, values: Sequence[Any], sizes: Sizes, keeps_values: bool = False) -> Sighting:
        seen = [
            mapped(partial(_seen, name, keeps_values), value)
            for (name, _), value in zip(self._places, values, strict=True)
        ]
        sighting = Sighting(seen, sizes)
        self._outlines.add(sighting.outline)
        if len(self._outlines) > MOST_FORMS:
            raise UnliftableState(
                f"it takes more than {MOST_FORMS} forms, as a list that grows does. Keep it in one "
                "tensor, and extend that with torch.cat"
            )
        return sighting

    def _contents(self) -> list[Any]:
        return [nested(place.value) for _, place in self._places]

    def _noise(
        self, sizes: Iterable[Sizes], gains: Sequence[float] = (1.0,)
    ) -> Iterator[tuple[Sizes, Feed]]:
        for number, each in enumerate(sizes):
            self._draws += 1
            yield each, self._model.draw(each, self._draws, gains[number // 2 % len(gains)])

    def _run(
        self,
        label: str,
        calls: Iterable[tuple[Sizes, Feed]],
        needed: int = 1,
        is_real: bool = False,
    ) -> str:
        """Add a sequence, as far as the model takes it. Return its error if that is too early."""
        model, sequence, failure, values = self._model, CallSequence(label, [], [], is_real), "", 0
        sightings: list[Sighting] = []
        model.snapshot.restore()
        try:
            with seeded(model.seed):
                for sizes, feed in calls:
                    try:
                        outputs = model.run(feed)
                    except Exception as error:
                        failure = brief(error, 160)
                        # What the last call left is no state that the model takes: a full cache.
                        del sightings[max(len(sightings) - 1, 1) :]
                        break
                    sequence.feeds.append(feed)
                    sequence.expected.append(outputs)
                    sightings.append(self.sighting(self._contents(), sizes))
                    values += sum(array.size for array in (*feed, *outputs))
                    is_large = max(values, _size_of(sightings[-1])) > _MOST_VALUES
                    if is_large and len(sightings) >= _FEWEST_CALLS:
                        break
        finally:
            model.snapshot.restore()
        if len(sequence.feeds) < needed:
            return failure
        self.sequences.append(sequence)
        self.sightings += sightings
        return ""

    def _other_sizes(self, name: str) -> list[int]:
        """Return further sizes of an axis that the model takes on its first call."""
        base, axis = self._model.sizes, self._model.plan.axes[name]
        size, step = base[name], axis.multiple
        wanted = (size + step, axis.min, 2 * size, size - step, size // 2, size * 3 // 2 + step)
        sizes = dict.fromkeys(nearest_allowed(axis, max(target, 1)) for target in wanted)
        return [n for n in sizes if n != size and self._takes([base | {name: n}])]

    def _takes(self, sizes: Sequence[Sizes]) -> bool:
        try:
            for _, feed in self._noise(sizes):
                self._model.run(feed)
        except Exception:
            return False
        finally:
            self._model.snapshot.restore()
        return True

    def _is_held(self, name: str, others: Sequence[int]) -> bool:
        """Tell whether the state has an axis's size, and that is a batch or must not change."""
        model, follows = self._model, dict[Hashable, bool]()
        for sighting in self.sightings:
            for path, leaf in sighting.leaves.items():
                sizes = (leaf.shape or [leaf.value]) if isinstance(leaf, Seen) else ()
                for position, size in enumerate(sizes):
                    is_same = size == sighting.sizes[name]
                    follows[path, position] = follows.get((path, position), True) and is_same
        if not (others and any(follows.values())):
            return False
        changing = [model.sizes, model.sizes | {name: max(others)}]
        return name.startswith(BATCH) or not self._takes(changing)


def _seen(name: str, keeps_value: bool, path: object, leaf: Any) -> Any:
    leaf = unwrapped(leaf)
    if type(leaf) in NUMBER_TYPES:
        return Seen(NUMBER_TYPES[type(leaf)], (), type(leaf), leaf, leaf, leaf)
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_complex():
        values = leaf.detach().cpu()
        finite = values[values.isfinite()]
        low, high = (
            (finite.min().item(), finite.max().item()) if finite.numel() else (np.inf, -np.inf)
        )
        kept = values.clone() if keeps_value else None
        return Seen(leaf.dtype, tuple(leaf.shape), None, low, high, kept)
    if leaf is ABSENT or isinstance(leaf, _CONSTANTS) or callable(leaf):
        return leaf
    kind = f"{leaf.dtype} tensor" if isinstance(leaf, torch.Tensor) else type(leaf).__name__
    raise UnliftableState(
        f"{name} holds a value of type {kind}. Keep it in a real tensor or a number"
    )


def _size_of(sighting: Sighting) -> int:
    leaves = sighting.leaves.values()
    return sum(int(np.prod(leaf.shape)) for leaf in leaves if isinstance(leaf, Seen))
