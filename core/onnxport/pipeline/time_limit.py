"""`--timeout`: runs a recipe in a child process, which can be stopped even inside native code."""

from __future__ import annotations

import sys
import time
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnxport._support import children
from onnxport._support.context import RunContext, Setback
from onnxport.errors import ExportError, OnnxportError
from onnxport.host.host import Host
from onnxport.pipeline import preflight, runs
from onnxport.pipeline.recipe import Recipe
from onnxport.pipeline.run_setup import Conclusion
from onnxport.result import Result

_WRITING_SECONDS = 3600
_MESSAGE_SECONDS = 1
"""How long after the deadline the parent still listens for `_StartedWriting`."""


@dataclass(frozen=True)
class _StartedWriting:
    """The child's message that it is about to replace the outputs."""


@dataclass
class _Status:
    progress: runs.Progress | None
    step: str = "Starting"
    is_writing: bool = False
    refusal: OnnxportError | None = None
    """The run's error, once it is known and only the search for its cure goes on."""

    def update(self, message: str | _StartedWriting | OnnxportError) -> None:
        if isinstance(message, OnnxportError):
            self.refusal = message
            return
        if isinstance(message, _StartedWriting):
            self.is_writing = True
            return
        if not isinstance(message, Setback):
            self.step = message
        if self.progress:
            self.progress(message)


def run_within(
    seconds: float,
    recipe: Recipe,
    host: Host,
    progress: runs.Progress | None,
    existing: Path | None,
) -> Result:
    started, status = time.monotonic(), _Status(progress)
    options = runs.options_of(recipe, host)
    # Once torch has run anything, its thread pool would hang in a forked process.
    fork = children.can_fork() and "torch" not in sys.modules
    deadline = started + seconds
    work = partial(_run, recipe, existing, host if fork else None, deadline)
    with children.Child(work, fork=fork, is_job=True, on_message=status.update) as child:
        try:
            # The child starts to write only before the deadline, and is then left to finish.
            child.is_done(seconds + _MESSAGE_SECONDS)
            return child.result(_WRITING_SECONDS if status.is_writing else 0)
        except children.TimedOut:
            error = ExportError(
                f"The run passed --timeout {seconds:g} at this step: {status.step}.",
                "Allow more time, or give a smaller typical size or fewer samples.",
            )
        except children.Crashed as crash:
            error = ExportError(f"The run crashed ({crash}) at this step: {status.step}.")
    if status.refusal:
        status.refusal.fix = f"{status.refusal.fix}\n{error.message}".strip()
    with chdir(recipe.folder):
        run = RunContext(files_read=preflight.sources(options))
        conclusion = Conclusion.failed(host.adapter.name, status.refusal or error)
        taken = time.monotonic() - started
        return runs.conclude(conclusion, host, options, run, taken, writes_model=not existing)


def _run(recipe: Recipe, existing: Path | None, host: Host | None, deadline: float) -> Result:
    def start_writing() -> None:
        if time.monotonic() > deadline:
            raise children.TimedOut
        children.send(_StartedWriting())

    run = RunContext(children.send, start_writing, on_refusal=children.send)
    return runs.run_recipe(recipe, host or recipe.host(), run, existing)
