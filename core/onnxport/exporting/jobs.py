"""Exports the model in a given way. The likeliest way starts early, beside the probing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._support.quiet import output_sent_to
from onnxport.building.prepared import Subject
from onnxport.errors import ExportError
from onnxport.exporting import dynamo, isolation, torchscript
from onnxport.exporting.base import Request
from onnxport.graph import store
from onnxport.options import first_opset
from onnxport.spec import Feed


@dataclass(frozen=True)
class Way:
    exporter: str
    opset: int
    strict: bool = False
    rewrites: bool = True

    def __str__(self) -> str:
        return f"{self.exporter}{' (strict)' if self.strict else ''} at opset {self.opset}"


@dataclass(frozen=True)
class Exported:
    path: Path
    """A light model, alone in its folder."""
    rewrites: list[str]


@dataclass
class Exporter:
    subject: Subject
    folder: Path
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _early: tuple[Way, Feed, Callable[[], Exported]] | None = None

    @contextmanager
    def head_start(self) -> Iterator[None]:
        options = self.subject.options
        way, feed = (
            Way("torchscript", first_opset(options)),
            self.subject.draw(self.subject.sizes, 0),
        )
        with ExitStack() as stack:
            if options.exporter != "dynamo":
                self._early = way, feed, stack.enter_context(self._started(way, feed, {}))
            yield

    def export(self, way: Way, feed: Feed, harmless: Mapping[Any, Any]) -> Exported:
        early, self._early = self._early, None
        if early and early[0] == way and all(map(np.array_equal, early[1], feed)):
            return early[2]()
        with self._started(way, feed, harmless) as wait:
            return wait()

    @contextmanager
    def _started(
        self, way: Way, feed: Feed, harmless: Mapping[Any, Any]
    ) -> Iterator[Callable[[], Exported]]:
        path = self.folder / str(next(self._numbers)) / "raw.onnx"
        work = partial(_export, self.subject, way, feed, harmless, path)
        with ExitStack() as stack:
            is_isolated = way.exporter == "torchscript"
            yield stack.enter_context(isolation.started(work)) if is_isolated else work


def _export(
    subject: Subject, way: Way, feed: Feed, harmless: Mapping[Any, Any], path: Path
) -> Exported:
    rewrites = subject.rewrites(way.opset, traced=way.exporter == "torchscript")
    with output_sent_to(), subject.patched(rewrites if way.rewrites else None) as program:
        with_sources = bool(subject.options.forbid_op)
        request = Request(program, subject.plan, feed, way.opset, harmless, with_sources)
        if way.exporter == "torchscript":
            torchscript.export(request, path)
        else:
            dynamo.export(request, path, way.strict)
    if (written := store.opset_of(store.load(path, weights=False))) != way.opset:
        raise ExportError(f"It writes opset {written}, which cannot be converted to {way.opset}.")
    return Exported(path, rewrites.used)
