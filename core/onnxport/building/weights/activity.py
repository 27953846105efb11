"""What `read_checkpoint` and `load_weights` did during one call of `build_model`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport._support import context
from onnxport.building.weights.file import CheckpointFile
from onnxport.errors import InputError, listing

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class UnloadedWeights:
    """Tensors of the model that got no value from the checkpoint."""

    tensors: Mapping[str, Tensor]
    error_for: Callable[[list[str]], InputError]
    """Makes the error from the names of those that inference reads."""
    ignored: Sequence[str] = ()
    """Those that were left out on purpose, and so need no notice."""

    def require_unused(self, unused: set[int]) -> None:
        """Raise if inference reads one of them. `unused` has the ids of those that it does not."""
        if needed := [name for name, tensor in self.tensors.items() if id(tensor) not in unused]:
            raise self.error_for(needed)

    def give_notice(self) -> None:
        if spare := [name for name in self.tensors if name not in self.ignored]:
            context.notice(f"Not loaded, and not used by inference: {listing(spare)}.")


@dataclass(frozen=True)
class Read:
    """A checkpoint that was handed to the plugin. Its tensors may be mapped from the file."""

    file: CheckpointFile
    contents: Any


@dataclass(frozen=True)
class Load:
    """A module that `load_weights` filled from a known file."""

    path: Path
    module: nn.Module
    glimpses: set[tuple[object, ...]]
    """Of its parameters just after the load."""


@dataclass
class Activity:
    """What `read_checkpoint` and `load_weights` did during one call of `build_model`."""

    reads: list[Read] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    unloaded: list[UnloadedWeights] = field(default_factory=list)
    bytes_read: int = 0

    def require_files_unchanged(self) -> None:
        for read in self.reads:
            read.file.require_unchanged()


_current: ContextVar[Activity | None] = ContextVar("weights_activity", default=None)


def glimpses_of(module: nn.Module) -> set[tuple[object, ...]]:
    """Return the first values of each parameter, which show at no cost that one was replaced."""
    from torch import nn, strided

    dense = (p for p in module.parameters() if not nn.parameter.is_lazy(p) and p.layout == strided)
    return {tuple(p.detach().flatten()[:4].tolist()) for p in dense if not p.is_meta}


def current() -> Activity | None:
    """Return the log of the running `build_model`, or None outside it."""
    return _current.get()


@contextmanager
def watching() -> Iterator[Activity]:
    activity = Activity()
    token = _current.set(activity)
    try:
        yield activity
    finally:
        _current.reset(token)
