"""Runs functions in child processes, so that a crash or a hang cannot take the run with it.

A child ends when its parent does, and every wait for one has a time limit.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any, Self

import psutil

Work = Callable[[], Any]
NOWHERE = Path(os.devnull)
"""A `log` for a child whose output nobody needs."""

_CLEAN_UP_SECONDS = 5
_PR_SET_PDEATHSIG = 1
_to_parent: Connection | None = None
_MOST_BYTES_KEPT = 300_000_000


class Crashed(Exception):
    """The child ended without an answer. The text says how, such as "Segmentation fault"."""

    def __init__(self, how: str | None, signal_number: int | None = None) -> None:
        super().__init__(how)
        self.signal_number = signal_number


class TimedOut(Exception):
    """The child did not answer in time. It is still running."""


@dataclass(frozen=True)
class Outcome:
    """What a function returned or raised, in a form that can be sent between processes."""

    value: Any = None
    error: Exception | None = None

    def unwrap(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def in_words(error: Crashed | TimedOut) -> str:
    """Describe the failure for a message, as in "crashed (Segmentation fault)"."""
    return f"{'crashed' if isinstance(error, Crashed) else 'hung'} ({error})"


def is_child() -> bool:
    return _to_parent is not None


def can_fork() -> bool:
    """Return whether children may be forked, which is safe with torch on Linux alone.

    Setting ONNXPORT_NO_FORK makes Linux take the same paths as macOS and Windows.
    """
    return sys.platform == "linux" and not os.environ.get("ONNXPORT_NO_FORK")


def send(message: Any) -> None:
    """From inside a child, hand `message` to the parent's `on_message`."""
    assert _to_parent is not None
    _to_parent.send(message)


class Child:
    """A process that calls `work()`, and then each function that is given to `submit`.

    A forked child shares the parent's memory, so its first function can be any closure. All other
    functions, and whatever they return or raise, must pickle.

    Output goes to `log`, or else where the parent's goes. A child that `is_job` holds a whole run:
    it gets a process group and a temporary folder of its own, which end with it, and a few seconds
    to remove half-written files when it is stopped.
    """

    def __init__(
        self,
        work: Work,
        *,
        fork: bool,
        log: Path | None = None,
        is_job: bool = False,
        on_message: Callable[[Any], None] = lambda message: None,
    ) -> None:
        self._on_message, self._is_job = on_message, is_job
        self._answer: Outcome | None = None
        self._resources = ExitStack()
        temporary = None
        if is_job:
            folder = tempfile.TemporaryDirectory(prefix="onnxport-job-", ignore_cleanup_errors=True)
            temporary = self._resources.enter_context(folder)
        ours, theirs = multiprocessing.Pipe()
        self._connection = self._resources.enter_context(ours)
        with theirs, ExitStack() as stack:
            output = stack.enter_context(log.open("wb")) if log else None
            start = _fork if fork else _spawn
            self._process = start(_Setup(os.getpid(), temporary, work), theirs, output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def submit(self, work: Work) -> None:
        """Start the next function, once the result of the last one has been taken."""
        self._answer = None
        with suppress(OSError):  # If the child is dead, `result` reports it.
            self._connection.send(work)

    def is_done(self, timeout: float = 0) -> bool:
        """Return whether the child has answered or died, waiting at most `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self._answer is None:
            if self._connection.poll(min(max(deadline - time.monotonic(), 0), 0.1)):
                self._receive()
            # A grandchild may hold the pipe open, so the end of the pipe is not the only sign.
            elif self._has_ended() and not self._connection.poll():
                self._answer = self._crash()
            elif time.monotonic() >= deadline:
                return False
        return True

    def result(self, timeout: float) -> Any:
        """Wait for the function and return its value.

        Raises what it raised, or `Crashed`, or `TimedOut`.
        """
        if not self.is_done(timeout):
            raise TimedOut(f"no answer after {timeout:g} s")
        assert self._answer is not None
        return self._answer.unwrap()

    def memory_bytes(self) -> int:
        """Return the memory of the child and its descendants.

        Shared pages are counted once where the system tells which they are.
        """
        with suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
            usages = [member.memory_full_info() for member in family]
            return sum(getattr(usage, "pss", usage.rss) for usage in usages)
        return 0

    def resident_bytes(self) -> int:
        """Return the resident memory of the child alone, or 0 once it has ended."""
        with suppress(psutil.Error):
            return self._process.memory_info().rss
        return 0

    def stop(self) -> None:
        with self._resources:
            if self._is_job and self._answer is None:
                with suppress(psutil.Error):
                    self._process.terminate()
                self._exit_code(_CLEAN_UP_SECONDS)
            if self._is_job and os.name == "posix":
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(psutil.Error):
                self._process.kill()
            self._exit_code(_CLEAN_UP_SECONDS)

    def _receive(self) -> None:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            message = self._crash()
        if isinstance(message, Outcome):
            self._answer = message
        else:
            self._on_message(message)

    def _crash(self) -> Outcome:
        code = self._exit_code(_CLEAN_UP_SECONDS)
        if code is not None and code < 0:
            return Outcome(error=Crashed(signal.strsignal(-code), -code))
        return Outcome(error=Crashed(f"exit {code}"))

    def _has_ended(self) -> bool:
        # A `wait` that times out leaves a reference cycle, which holds all the callers' tensors.
        try:
            return self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _exit_code(self, timeout: float) -> int | None:
        """Wait for the process to end, and return its exit code. None if it still runs."""
        try:
            return int(self._process.wait(timeout) or 0)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            return None


@dataclass(frozen=True)
class _Setup:
    parent: int
    job_folder: str | None
    work: Work


def _fork(setup: _Setup, connection: Connection, output: IO[bytes] | None) -> psutil.Process:
    # Otherwise the child's garbage collector would write to every page, and so copy them all.
    gc.freeze()
    if pid := os.fork():
        gc.unfreeze()
        return psutil.Process(pid)
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in (1, 2) if output else ():
            os.dup2(output.fileno(), descriptor)  # type: ignore[union-attr]
        _serve(setup, connection)
    finally:
        os._exit(1)


def _spawn(setup: _Setup, connection: Connection, output: IO[bytes] | None) -> psutil.Process:
    """Start a new interpreter as the child.

    Unlike multiprocessing's spawn, this does not run the user's main script again.
    """
    # A POSIX child inherits the pipe. On Windows it duplicates the handle from the pickle.
    inherited = [connection.fileno()] if os.name == "posix" else []
    with tempfile.TemporaryFile() as stdin:
        ForkingPickler(stdin).dump((setup, inherited[0] if inherited else connection))
        stdin.seek(0)
        # The caller may have put libraries on its path by hand. Last, they hide no other.
        code = f"import sys; sys.path += sys.argv[1:]; import {__name__} as m; m._serve_spawned()"
        command = [sys.executable, "-P", "-c", code, str(Path(__file__).parents[2])]
        command += map(os.path.abspath, sys.path)
        return psutil.Popen(command, stdin=stdin, stdout=output, stderr=output, pass_fds=inherited)


def _serve_spawned() -> None:
    setup, pipe = pickle.load(sys.stdin.buffer)
    _serve(setup, Connection(pipe) if isinstance(pipe, int) else pipe)


def _serve(setup: _Setup, connection: Connection) -> None:
    global _to_parent
    _to_parent = connection
    _die_with(setup.parent)
    if setup.job_folder:
        _become_job(setup.job_folder)
    work = setup.work
    while True:
        connection.send(outcome_of(work))
        work = connection.recv()


def outcome_of(work: Work) -> Outcome:
    """Call `work`, and return its value or its error in a form that pickles."""
    try:
        return Outcome(work())
    except SystemExit as stop:
        return Outcome(error=Crashed(f"exit {stop.code!r}"))
    except Exception as error:
        # A traceback does not pickle, so it travels as text.
        error.add_note(traceback.format_exc()[-20_000:])
        # Dask makes errors pickle with their causes, and a library's error often cannot be rebuilt.
        error.__cause__ = error.__context__ = None
        try:
            return Outcome(error=pickle.loads(pickle.dumps(error)))
        except Exception:
            return Outcome(error=RuntimeError(f"{type(error).__name__}: {error}"))


def _die_with(parent: int) -> None:
    """Make this process end when its parent does.

    Linux kills it even inside native code. Elsewhere a thread watches the parent, and acts as soon
    as it gets Python's interpreter lock.
    """
    if can_fork():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # The parent died before that call.
            os._exit(1)
    else:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _become_job(folder: str) -> None:
    if os.name == "posix":
        os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    # As an exception, the request to stop lets the run remove what it has half written.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


class Resident:
    """Runs calls in one child process.

    `start_up` imports what the child needs. If `may_fork` says so, a fork shares the imports.
    `is_job` and `on_message` are those of `Child`.
    """

    def __init__(
        self,
        start_up: Callable[[], None],
        may_fork: Callable[[], bool] = lambda: False,
        *,
        is_job: bool = False,
        on_message: Callable[[Any], None] = lambda message: None,
    ) -> None:
        self._may_fork = may_fork
        self._new_child = partial(
            Child, start_up, log=NOWHERE, is_job=is_job, on_message=on_message
        )
        self._child: Child | None = None
        self._is_fork = False

    def start(self) -> Child:
        """Return the child at once. It starts up while the parent does other work."""
        if self._child is None:
            self._is_fork = can_fork() and self._may_fork()
            self._child = self._new_child(fork=self._is_fork)
        return self._child

    def serves_as(self, child: Child | None) -> bool:
        """Return whether this child still answers the calls, and so has all its earlier state."""
        return child is not None and child is self._child

    def call(self, work: Work, seconds: float) -> Any:
        """Call `work` in the child. Raises what it raises, or `Crashed`, or `TimedOut`."""
        child = self.start()
        try:
            child.result(seconds)
            child.submit(partial(outcome_of, work))
            outcome = child.result(seconds)
        except BaseException:
            # After an interrupt too, since its next answer would be the one to this request.
            self.stop()
            raise
        return outcome.unwrap()

    def is_worth_keeping(self) -> bool:
        """Return whether the child should stay alive for a later run.

        A fork would hold on to the parent's memory and files, and is quick to make again.
        """
        if self._child is None or self._is_fork:
            return False
        return 0 < self._child.resident_bytes() <= _MOST_BYTES_KEPT

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None


class Keeper:
    """Shares one `Resident` among nested uses, and keeps it for the next run of this process."""

    def __init__(self, start_up: Callable[[], None], may_fork: Callable[[], bool]) -> None:
        self._new = partial(Resident, partial(_settle_in, start_up), may_fork)
        # A child belongs to no fork of this process, so each is known by its parent's id.
        self._shared = ContextVar[tuple[int, Resident] | None]("resident", default=None)
        self._kept: dict[int, Resident] = {}
        atexit.register(self.stop_kept)

    @contextmanager
    def shared(self) -> Iterator[Resident]:
        if (outer := self._shared.get()) and outer[0] == os.getpid():
            yield outer[1]
            return
        # A child dies with the thread that started it.
        may_keep = threading.current_thread() is threading.main_thread()
        resident = self._kept.pop(os.getpid(), self._new()) if may_keep else self._new()
        if not resident.is_worth_keeping():
            resident.stop()
        token = self._shared.set((os.getpid(), resident))
        try:
            yield resident
        finally:
            self._shared.reset(token)
            if may_keep and resident.is_worth_keeping():
                self._kept[os.getpid()] = resident
            else:
                resident.stop()

    def stop_kept(self) -> None:
        if resident := self._kept.pop(os.getpid(), None):
            resident.stop()


def _settle_in(start_up: Callable[[], None]) -> None:
    start_up()
    # It may outlive the run, and must not keep the run's folder from being deleted.
    os.chdir(Path.cwd().anchor)
