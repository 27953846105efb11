"""The parent's side of the optimizer's process, which is started again if a pass kills it."""

from __future__ import annotations

import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

WORKER = "onnxport.optimizing.worker"
_TIMEOUT_SECONDS = 1800
_serve_forked: Callable[[IO[str], IO[str]], None] | None = None


def fork_from_now_on() -> None:
    """For a process that is forked for many runs: import the passes once, here."""
    global _serve_forked
    worker = importlib.import_module(WORKER)
    worker.import_passes()
    _serve_forked = worker.serve


class _Forked:
    """As much of `subprocess.Popen` as `Child` uses."""

    def __init__(self, serve: Callable[[IO[str], IO[str]], None]) -> None:
        requests, answers = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(requests[1])
                serve(os.fdopen(requests[0]), os.fdopen(answers[1], "w"))
            finally:
                os._exit(0)
        os.close(requests[0])
        os.close(answers[1])
        self.stdin, self.stdout = os.fdopen(requests[1], "w"), os.fdopen(answers[0])

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def communicate(self) -> None:
        os.waitpid(self.pid, 0)
        with suppress(BrokenPipeError), self.stdout, self.stdin:
            pass


class Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | _Forked | None = None

    def start(self) -> subprocess.Popen[str] | _Forked:
        if self._process is None and _serve_forked:
            self._process = _Forked(_serve_forked)
        elif self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        return self._process

    def run(self, function: str, source: Path, destination: Path) -> str | None:
        """What went wrong, if anything."""
        process = self.start()
        assert process.stdin and process.stdout
        timer = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        timer.start()
        try:
            with suppress(BrokenPipeError):
                request = json.dumps([function, str(source), str(destination)])
                print(request, file=process.stdin, flush=True)
                if answer := process.stdout.readline():
                    return json.loads(answer)
        except BaseException:
            self.stop()  # or its next answer would be to this request
            raise
        finally:
            timer.cancel()
        self.stop()
        return "crashed or ran out of time"

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


_current: ContextVar[Child | None] = ContextVar("optimizer", default=None)


@contextmanager
def ready() -> Iterator[Child]:
    """Nested uses share one process, which the outermost ends."""
    if outer := _current.get():
        yield outer
        return
    token = _current.set(child := Child())
    try:
        yield child
    finally:
        _current.reset(token)
        child.stop()
