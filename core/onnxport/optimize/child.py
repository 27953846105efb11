"""The parent's side of the optimizer's process, which is started again if a pass kills it."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

WORKER = "onnxport.optimize.worker"
_TIMEOUT_SECONDS = 1800


class Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        if self._process is None:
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
