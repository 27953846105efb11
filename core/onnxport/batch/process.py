"""Starts a job's process, holds it to its limits, and says how it ended."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxport._support import children
from onnxport.batch import worker
from onnxport.batch.job import Job, Limits, Outcome
from onnxport.errors import brief
from onnxport.report.text import size_text

_SECONDS_BETWEEN_MEMORY_CHECKS = 0.2


class JobProcess:
    def __init__(self, job: Job, limits: Limits, forked: bool) -> None:
        self.job, self.limits, self.started = job, limits, time.monotonic()
        self.step = "Starting"
        self._memory_checked_at = 0.0
        self._folder = tempfile.TemporaryDirectory(prefix="onnxport-log-")
        self._log = Path(self._folder.name) / "log"
        self._child = children.Child(
            partial(worker.run_job, job),
            fork=forked,
            log=self._log,
            is_job=True,
            on_message=partial(setattr, self, "step"),
        )

    def poll(self) -> Outcome | None:
        """How the job ended, once it has. The process is then closed."""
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
