"""The table of the core's rewrites, which the files beside this one fill with `@rewrite`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from onnxport.exporting.rewrites.calls import Rewrite
from onnxport.exporting.rewrites.selections import Selections
from onnxport.spec import Axis

ExporterName = Literal["torchscript", "dynamo"]
_Function = TypeVar("_Function", bound=Rewrite)


@dataclass(frozen=True)
class Target:
    """What a rewrite may know about the export. It gets this as its first argument."""

    exporter: ExporterName
    opset: int
    only_batch_varies: bool
    selections: Selections
    free_axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Entry:
    function: Rewrite
    description: str
    """What the summary calls it."""
    only: ExporterName | None


TABLE: dict[str, Entry] = {}
"""By the name of a torch function, as `spellings.py` gives it."""


def rewrite(
    name: str, description: str = "", only: ExporterName | None = None
) -> Callable[[_Function], _Function]:
    """Register a function as the rewrite of `name`, for both exporters or `only` for one.

    It takes a `Target` and then the arguments of the call. It returns the result, never changes
    an argument, and reads no value into Python. It returns `NotImplemented` for a call that the
    exporter gets right. The calls that it makes itself are not rewritten.
    """

    def register(function: _Function) -> _Function:
        assert name not in TABLE, f"{name} has a rewrite already."
        TABLE[name] = Entry(function, description or name, only)
        return function

    return register
