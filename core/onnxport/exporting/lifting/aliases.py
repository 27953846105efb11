"""Knows which tensors may be one and the same in Python, though the graph holds copies.

After `best = state` on one side of a branch, a later `state += x` changes `best` on that side
alone. The graph cannot follow that, so `best` is stale from then on, and may not be read.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor

from onnxport._torch.dispatch import address, reserve_address, unobserved


@dataclass(frozen=True)
class Identity:
    memory: frozenset[int] = frozenset()
    """The addresses of all that the tensor may share its memory with."""
    is_stale: bool = False


class Aliases:
    def __init__(self) -> None:
        self.stale: set[int] = set()
        self.writes = 0
        self._known: dict[int, tuple[object, frozenset[int]]] = {}

    def identity_of(self, tensor: Tensor, stale: Collection[int] | None = None) -> Identity:
        """Return what a tensor is now, or what it was while only those were `stale`."""
        with unobserved():
            own = address(tensor)
            known = self._known.setdefault(own, (reserve_address(tensor), frozenset([own])))
        return Identity(known[1], own in (self.stale if stale is None else stale))

    def joined(self, tensor: Tensor, sources: Iterable[Identity]) -> Tensor:
        """Note that a new tensor is, or holds, one of the sources."""
        with unobserved():
            own, reservation, sources = address(tensor), reserve_address(tensor), list(sources)
        self._known[own] = reservation, frozenset([own]).union(*(s.memory for s in sources))
        if any(source.is_stale for source in sources):
            self.stale.add(own)
        return tensor

    def note_write(self, tensor: Tensor) -> None:
        written = self.identity_of(tensor).memory
        with unobserved():
            others = self._known.keys() - {address(tensor)}
        self.stale.update(own for own in others if not written.isdisjoint(self._known[own][1]))
        self.writes += 1

    def is_any_stale(self, tensors: Iterable[Tensor]) -> bool:
        with unobserved():
            return bool(self.stale) and not self.stale.isdisjoint(map(address, tensors))
