"""Starts a job's process, holds it to its limits, and says how it ended."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from onnxport.batch import worker
from onnxport.batch.job import Job, Limits, Outcome
from onnxport.report.text import size_text

_GRACE_SECONDS = 5


class JobProcess:
    def __init__(self, job: Job, limits: Limits, forked: bool) -> None:
        self.job, self.limits, self.started = job, limits, time.monotonic()
        self._temporary = tempfile.TemporaryDirectory(prefix="onnxport-job-")
        self.folder = Path(self._temporary.name)
        (self.folder / worker.TEMPORARY).mkdir()
        (self.folder / worker.JOB).write_bytes(pickle.dumps(job))
        self._weighed = 0.0
        with (self.folder / worker.LOG).open("wb") as log:
            self._process = self._fork(log.fileno()) if forked else self._spawn(log.fileno())

    def _spawn(self, log: int) -> psutil.Process:
        command = [sys.executable, "-P", "-m", worker.__name__, str(self.folder)]
        return psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )

    def _fork(self, log: int) -> psutil.Process:
        gc.freeze()  # or the child's collector would write to every page, and so copy it
        if child := os.fork():
            gc.unfreeze()
            return psutil.Process(child)
        try:
            os.setsid()  # a group of its own, to end its children with it
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for descriptor in (1, 2):
                os.dup2(log, descriptor)
            worker.work(self.folder)
        finally:
            os._exit(0)

    @property
    def step(self) -> str:
        return self._text(worker.STEP) or "Starting"

    def poll(self) -> Outcome | None:
        """How it ended, once it has. Then it is closed."""
        seconds = time.monotonic() - self.started
        outcome = self._ended() or self._past_a_limit(seconds)
        if outcome:
            self.close()
        return outcome and replace(outcome, seconds=round(seconds, 2))

    def _ended(self) -> Outcome | None:
        try:
            code = self._process.wait(0)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            return None
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads((self.folder / worker.OUTCOME).read_bytes())
        how = signal.strsignal(-code) if code and code < 0 else f"exit {code}"
        why = ", as the system does when memory runs out" if how == "Killed" else ""
        last = self._text(worker.LOG).strip().rpartition("\n")[2][-200:]
        return self._outcome("crashed", f"Its process ended ({how}{why})", last)

    def _past_a_limit(self, seconds: float) -> Outcome | None:
        limits = self.limits
        if limits.seconds and seconds > limits.seconds:
            return self._outcome("timed out", f"It passed --timeout {limits.seconds:g}")
        if limits.memory_bytes and seconds > self._weighed + 0.2:
            self._weighed = seconds
            if (used := self._memory()) > limits.memory_bytes:
                return self._outcome("out of memory", f"It took {size_text(used)}, past --memory")
        return None

    def _memory(self) -> int:
        with suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
            return sum(getattr(i := m.memory_full_info(), "pss", i.rss) for m in family)
        return 0

    def _outcome(self, status: str, what: str, more: str = "") -> Outcome:
        return Outcome(self.job.name, status, f"{what} at this step: {self.step}.\n{more}".strip())

    def _text(self, name: str) -> str:
        with suppress(OSError), (self.folder / name).open("rb") as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - 2000, 0))
            return stream.read().decode(errors="replace")
        return ""

    def close(self) -> None:
        """Asked first, it removes a half-written file."""
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(_GRACE_SECONDS)
        with suppress(OSError, AttributeError):  # Windows has no groups
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(psutil.Error):
            self._process.kill()
            self._process.wait()
        self._temporary.cleanup()
