"""A child process that serves many calls, and is started again if one of them kills it."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from onnxport._support import children

_MOST_BYTES_KEPT = 300_000_000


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
            children.Child, start_up, log=children.NOWHERE, is_job=is_job, on_message=on_message
        )
        self._child: children.Child | None = None
        self._is_fork = False

    def start(self) -> children.Child:
        """Return the child at once. It starts up while the parent does other work."""
        if self._child is None:
            self._is_fork = children.can_fork() and self._may_fork()
            self._child = self._new_child(fork=self._is_fork)
        return self._child

    def serves_as(self, child: children.Child | None) -> bool:
        """Return whether this child still answers the calls, and so has all its earlier state."""
        return child is not None and child is self._child

    def call(self, work: children.Work, seconds: float) -> Any:
        """Call `work` in the child. Raises what it raises, or `Crashed`, or `TimedOut`."""
        child = self.start()
        try:
            child.result(seconds)
            child.submit(partial(children.outcome_of, work))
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
