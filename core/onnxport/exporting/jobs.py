"""Runs an export strategy on the patched model. The likeliest starts during the probing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch

from onnxport._support import children
from onnxport._support.this_process import output_sent_to
from onnxport._torch.guards import Guard
from onnxport.building.prepared import PreparedModel
from onnxport.errors import ExportError
from onnxport.exporting import dynamo
from onnxport.exporting.lifting.lifts import Lifts
from onnxport.exporting.protocol import ExportStrategy, HarmlessValues, Request
from onnxport.exporting.rewrites.standard import StandardRewrites
from onnxport.exporting.steering.program import SteeredProgram, SteeredRun
from onnxport.graph import store
from onnxport.spec import Feed

_TIME_LIMIT_SECONDS = 3600


@dataclass(frozen=True)
class ExportedGraph:
    path: Path
    """A model with external data, in a folder of its own."""
    rewrites: list[str]
    """What was rewritten, in words."""
    guards: list[Guard] | None
    """The conditions on sizes that the graph assumes, if the exporter tells them."""


@dataclass(frozen=True)
class _EarlyExport:
    strategy: ExportStrategy
    example: Feed
    child: children.Child


class ExportJobs:
    """Exports one model with any strategy.

    Entering it starts the likeliest strategy at once. Probing and exporting take about as long as
    each other, and do not depend on each other unless the probing rules that strategy out or finds
    a better example.
    """

    def __init__(
        self, model: PreparedModel, likeliest: ExportStrategy, folder: Path, with_sources: bool
    ) -> None:
        """With `with_sources`, each node's doc string holds the stack trace that made it."""
        self._model, self._likeliest = model, likeliest
        self._folder, self._with_sources = folder, with_sources
        self._numbers = itertools.count()
        self._early: _EarlyExport | None = None

    def __enter__(self) -> Self:
        if _is_forked(first := self._likeliest):
            example = self._model.example_inputs()
            self._early = _EarlyExport(first, example, _fork(self._work(first, example, {})))
        return self

    def __exit__(self, *error: object) -> None:
        self._drop_early_export()

    def export(
        self,
        strategy: ExportStrategy,
        example: Feed,
        harmless_values: HarmlessValues,
        steered: SteeredRun | None = None,
        lifts: Lifts | None = None,
    ) -> ExportedGraph:
        """Export the model, or with a `steered` one path through its branches."""
        early = self._early
        if (
            early
            and early.strategy == strategy
            and all(map(np.array_equal, early.example, example))
        ):
            self._early = None
            return _wait_for(early.child)
        self._drop_early_export()
        work = self._work(strategy, example, harmless_values, steered, lifts)
        return _wait_for(_fork(work)) if _is_forked(strategy) else work()

    def new_folder(self) -> Path:
        return self._folder / f"export-{next(self._numbers)}"

    def _work(
        self,
        strategy: ExportStrategy,
        example: Feed,
        harmless_values: HarmlessValues,
        steered: SteeredRun | None = None,
        lifts: Lifts | None = None,
    ) -> Callable[[], ExportedGraph]:
        path = self.new_folder() / "raw.onnx"
        with_sources = self._with_sources
        return partial(
            _export,
            self._model,
            strategy,
            example,
            harmless_values,
            steered,
            lifts,
            with_sources,
            path,
        )

    def _drop_early_export(self) -> None:
        if self._early:
            self._early.child.stop()
            self._early = None


def try_capture(
    model: PreparedModel, example: Feed, harmless_values: HarmlessValues
) -> torch.export.ExportedProgram | None:
    """Capture the model with `torch.export`. Return None if that fails."""
    for strict in (False, True):
        rewrites = StandardRewrites(model.plan, dynamo.OLDEST_OPSET, traced=False)
        with model.patched(rewrites.active) as program, output_sent_to(), suppress(Exception):
            return dynamo.captured(Request(program, model.plan, example, harmless_values), strict)
    return None


def _export(
    model: PreparedModel,
    strategy: ExportStrategy,
    example: Feed,
    harmless_values: HarmlessValues,
    steered: SteeredRun | None,
    lifts: Lifts | None,
    with_sources: bool,
    path: Path,
) -> ExportedGraph:
    exporter = strategy.exporter
    rewrites = StandardRewrites(model.plan, strategy.opset, exporter.tracer.sizes_are_tensors)
    patched = model.patched(rewrites.active) if strategy.rewrites else model.patched()
    with output_sent_to(), patched as program:
        program = lifts.applied_to(program) if lifts else program
        program = SteeredProgram(program, steered) if steered else program
        request = Request(program, model.plan, example, harmless_values, with_sources)
        guards = exporter.export(request, strategy, path)
    written = store.opset_of(store.load(path, weights=False))
    if written != strategy.opset:
        raise ExportError(
            f"It writes opset {written}, which cannot be converted to {strategy.opset}."
        )
    return ExportedGraph(path, rewrites.used, guards)


def _is_forked(strategy: ExportStrategy) -> bool:
    # A model need not pickle, so it can only reach a child process by a fork.
    return strategy.exporter.runs_in_child and children.can_fork()


def _fork(work: Callable[[], ExportedGraph]) -> children.Child:
    def on_one_thread() -> ExportedGraph:
        # torch's thread pool does not survive a fork, and waiting for it would hang.
        torch.set_num_threads(1)
        return work()

    return children.Child(on_one_thread, fork=True)


def _wait_for(child: children.Child) -> ExportedGraph:
    with child:
        try:
            return child.result(_TIME_LIMIT_SECONDS)
        except children.Crashed as crash:
            raise ExportError(f"The exporter crashed ({crash}).") from crash
        except children.TimedOut as timeout:
            raise ExportError(f"The exporter hung: {timeout}.") from timeout
