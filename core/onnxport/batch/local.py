"""Runs jobs on this machine, each in a process of its own that is held to its limits.

On Linux the processes are forked, so the imports are paid once.
"""

from __future__ import annotations

import importlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxport._support import children
from onnxport._support.context import RunContext
from onnxport.batch import state
from onnxport.batch.job import Job, Limits, Outcome
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.host.usercode import imports_restored
from onnxport.optimizing.process import import_passes
from onnxport.pipeline import preflight
from onnxport.pipeline.runs import run_recipe
from onnxport.report.text import size_text
from onnxport.result import Result

_SECONDS_BETWEEN_MEMORY_CHECKS = 0.2
Progress = Callable[[dict[str, str]], None]
"""Is called with the current step of each running job, by its name."""


def run(
    jobs: Sequence[Job], count: int, limits: Limits, progress: Progress, forked: bool
) -> Generator[Outcome]:
    """Run `count` jobs at a time, and yield each outcome as it arrives."""
    waiting, running = list(jobs), list[_JobProcess]()
    try:
        while waiting or running:
            while waiting and len(running) < count:
                running.append(_JobProcess(waiting.pop(0), limits, forked))
            progress({process.job.name: process.step for process in running})
            time.sleep(0.02)
            for process in list(running):
                if outcome := process.poll():
                    running.remove(process)
                    yield outcome
    finally:
        for process in running:
            process.close()


def share_imports(jobs: Sequence[Job], modules: Sequence[str]) -> bool:
    """Import what the jobs will need, and return whether they can be forked to share it.

    What fails to import here fails again in its own job, which reports it.
    """
    if not children.can_fork():
        return False
    for module in ("onnxport.pipeline.stages", "onnxport.pipeline.existing_file", *modules):
        with suppress(Exception):
            importlib.import_module(module)
    import_passes()
    for job in jobs:
        with suppress(OnnxportError), chdir(job.folder), imports_restored():
            host = job.recipe.host()
            host.import_framework(host.options_class._parse(job.options))
    return True


class _JobProcess:
    def __init__(self, job: Job, limits: Limits, forked: bool) -> None:
        self.job, self.limits, self.started = job, limits, time.monotonic()
        self.step = "Starting"
        self._memory_checked_at = 0.0
        self._folder = tempfile.TemporaryDirectory(prefix="onnxport-log-")
        self._log = Path(self._folder.name) / "log"
        self._child = children.Child(
            partial(_run_job, job),
            fork=forked,
            log=self._log,
            is_job=True,
            on_message=partial(setattr, self, "step"),
        )

    def poll(self) -> Outcome | None:
        """Return the outcome and close the process, or return None while the job runs."""
        seconds = time.monotonic() - self.started
        outcome = self._result() if self._child.is_done() else self._past_a_limit(seconds)
        if outcome is None:
            return None
        self.close()
        return replace(outcome, seconds=round(seconds, 2))

    def close(self) -> None:
        self._child.stop()
        self._folder.cleanup()

    def _result(self) -> Outcome:
        try:
            return self._child.result(timeout=0)
        except children.Crashed as crash:
            was_killed = crash.signal_number is not None and crash.signal_number == signal.SIGKILL
            why = ", as the system does when memory runs out" if was_killed else ""
            return self._stopped("crashed", f"Its process ended ({crash}{why})", self._last_line())
        except MemoryError:
            return Outcome(self.job.name, "out of memory", "An allocation failed.")
        except Exception as error:
            return Outcome(self.job.name, "crashed", brief(error))

    def _past_a_limit(self, seconds: float) -> Outcome | None:
        limits = self.limits
        if limits.seconds and seconds > limits.seconds:
            return self._stopped("timed out", f"It passed --timeout {limits.seconds:g}")
        if (
            limits.memory_bytes
            and seconds > self._memory_checked_at + _SECONDS_BETWEEN_MEMORY_CHECKS
        ):
            self._memory_checked_at = seconds
            if (used := self._child.memory_bytes()) > limits.memory_bytes:
                return self._stopped("out of memory", f"It took {size_text(used)}, past --memory")
        return None

    def _stopped(self, status: str, what: str, more: str = "") -> Outcome:
        return Outcome(self.job.name, status, f"{what} at this step: {self.step}.\n{more}".strip())

    def _last_line(self) -> str:
        with suppress(OSError), self._log.open("rb") as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - 2000, 0))
            return stream.read().decode(errors="replace").strip().rpartition("\n")[2][-200:]
        return ""


def _run_job(job: Job) -> Outcome:
    """Export the job's model. This runs in the job's own process."""
    try:
        return _export(job)
    except OnnxportError as error:
        result = error.result.to_dict() if error.result else None
        return Outcome(job.name, "failed", str(error), result=result)


def _export(job: Job) -> Outcome:
    opened = state.watch_reads()
    run = RunContext(children.send, files_read=list(job.sources))
    with chdir(job.folder):
        host = job.recipe.host()
        result = run_recipe(job.recipe, host, run)
        # These import NumPy and onnx, which `onnxport batch --help` must not.
        from onnxport._runner.parts import LIST_NAME
        from onnxport.graph.store import data_files

        options = host.options_class._parse(job.options)
        written = [path.absolute() for path in preflight.destinations(options, True).values()]
        for file in (part.path for part in result.parts.values() or [result] if part.path):
            written += [file.absolute(), *data_files(file.resolve())]
        written += [result.path.absolute() / LIST_NAME] if result.path and result.parts else []
        read = {*opened, *state.imported(), *map(Path.absolute, run.files_read)} - set(job.sources)
        result = _with_absolute_paths(result)
    outcome = Outcome(job.name, result.status, "", result.seconds, result.to_dict())
    # The model is written. Without its state, the next batch only exports it again.
    with suppress(InputError, OSError):
        state.record(job, outcome, read, written)
    return outcome


def _with_absolute_paths(result: Result) -> Result:
    parts = {name: _with_absolute_paths(part) for name, part in result.parts.items()}
    return replace(result, path=result.path and result.path.absolute(), parts=parts)
