"""The child process in which ONNX Runtime runs, so that its crash is only a failed attempt."""

from __future__ import annotations

import importlib
import itertools
import pickle
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport._support import children
from onnxport._support.children import Keeper
from onnxport._support.this_process import reuse_large_blocks
from onnxport.runtimes.protocol import CannotLoad, as_inference_failure
from onnxport.spec import Array

if TYPE_CHECKING:
    from onnxport.runtimes.session import Session, Settings

_SESSION = "onnxport.runtimes.session"
"""Named in a string, so that the parent can start the child before it imports the runtime."""
_TIME_LIMIT_SECONDS = 3600
_keys = itertools.count()
_sessions: dict[int, Session] = {}
"""In the child, the open sessions by their keys."""


def _start_up() -> None:
    reuse_large_blocks()
    importlib.import_module(_SESSION)


def _may_fork() -> bool:
    """Return whether the child may be forked, which saves importing ONNX Runtime again.

    A batch's job has imported it already. A GPU cannot be used after a fork.
    """
    torch = sys.modules.get("torch")
    uses_gpu = torch is not None and torch.cuda.is_initialized()
    return children.is_child() and _SESSION in sys.modules and not uses_gpu


RUNTIME_PROCESS = Keeper(_start_up, _may_fork)


class ChildSession:
    """A `Session` in the child. After a crash, the next call loads the file again."""

    def __init__(self, settings: Settings, model: Path | bytes) -> None:
        self._key, self._settings, self._model = next(_keys), settings, model
        with ExitStack() as stack:
            self._process = stack.enter_context(RUNTIME_PROCESS.shared())
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxport-"))
            # Tensors cross in a file, which is faster than the pipe and makes no copy in memory.
            self._mailbox = Path(folder, "tensors")
            self._load()
            self._resources = stack.pop_all()

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._call("infer", list(inputs))

    def time_calls(self, inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
        return self._call("time_calls", list(inputs), seconds, fewest)

    def output_shapes(self) -> list[list[int | str | None]]:
        return self._call("output_shapes")

    def close(self) -> None:
        with self._resources, suppress(children.Crashed, children.TimedOut):
            if self._process.serves_as(self._child):
                self._process.call(partial(_close, self._key), _TIME_LIMIT_SECONDS)

    def _load(self) -> None:
        self._child = self._process.start()
        try:
            work = partial(_open, self._key, self._settings, self._model)
            self._process.call(work, _TIME_LIMIT_SECONDS)
        except (children.Crashed, children.TimedOut) as error:
            reason = children.in_words(error)
            raise CannotLoad(f"ONNX Runtime {reason} as it loaded the file.") from error

    def _call(self, method: str, *arguments: Any) -> Any:
        with as_inference_failure("ONNX Runtime"):
            if not self._process.serves_as(self._child):
                self._load()
            _post(arguments, self._mailbox)
            work = partial(_answer, self._key, method, self._mailbox)
            self._process.call(work, _TIME_LIMIT_SECONDS)
        return _collect(self._mailbox)


def _open(key: int, settings: Settings, model: Path | bytes) -> None:
    _sessions[key] = importlib.import_module(_SESSION).Session(settings, model)


def _answer(key: int, method: str, mailbox: Path) -> None:
    _post(getattr(_sessions[key], method)(*_collect(mailbox)), mailbox)


def _close(key: int) -> None:
    if session := _sessions.pop(key, None):
        session.close()


def _post(value: Any, mailbox: Path) -> None:
    with mailbox.open("wb") as stream:
        pickle.dump(value, stream, protocol=5)


def _collect(mailbox: Path) -> Any:
    with mailbox.open("rb") as stream:
        value = pickle.load(stream)
    mailbox.unlink()
    return value
