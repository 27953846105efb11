"""Where stages and plugins report during a run, so that none of them prints.

The context only collects facts for the summary and the record. No stage leaves work in it for a
later one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError

_SETBACK_LENGTH = 200


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was read, with the hash of the bytes that were loaded."""

    path: Path
    sha256: str


class Setback(str):
    """A progress message about something that failed. A display lets it stay on the screen."""

    __slots__ = ()


class Announcement(Setback):
    """A progress message that is shown even with --quiet."""

    __slots__ = ()


class Advance(str):
    """A progress message for work that is counted. A terminal draws it as a bar."""

    share = 0.0

    @classmethod
    def of(cls, work: str, done: int, count: int) -> Advance:
        made = cls(f"{work}: {done:,} of {count:,}")
        made.share = done / count
        return made


@dataclass
class RunContext:
    """The callbacks of one run, and the facts that it has collected."""

    on_progress: Callable[[str], None] | None = None
    on_write: Callable[[], None] | None = None
    """Called before the first output is replaced. From then on, a run should not be stopped."""
    on_refusal: Callable[[OnnxportError], None] | None = None
    """Called with the run's error before cures for it are tested, which can take minutes."""
    notices: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    files_read: list[Path] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)
    """Where the plugin says that the model came from."""
    as_shown: Callable[[Any], Any] = lambda found: found
    """Puts the user's names in place of temporary ones, in a text or all through a result."""


@dataclass(frozen=True)
class Notes:
    """Notices and caveats that are not part of the run until it adopts them."""

    notices: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


_current: ContextVar[RunContext | None] = ContextVar("run_context", default=None)


def current() -> RunContext | None:
    return _current.get()


@contextmanager
def recording(run: RunContext) -> Iterator[RunContext]:
    token = _current.set(run)
    try:
        yield run
    finally:
        _current.reset(token)


@contextmanager
def for_part(name: str) -> Iterator[RunContext]:
    """Give one part of a model a context of its own, and so a record of its own.

    Its notices and progress also go to the whole run.
    """
    whole = current() or RunContext()

    def relay(step: str) -> None:
        if whole.on_progress:
            whole.on_progress(type(step)(f"{name}: {step}"))

    with recording(RunContext(relay, files_read=whole.files_read)) as run:
        try:
            yield run
        finally:
            whole.notices += [f"{name}: {text}" for text in run.notices]


@contextmanager
def set_aside() -> Iterator[Notes]:
    """Collect the notes of work that may be discarded. If it raises, they are adopted."""
    notes, run = Notes(), current() or RunContext()
    try:
        with recording(replace(run, notices=notes.notices, caveats=notes.caveats)):
            yield notes
    except BaseException:
        adopt(notes)
        raise


def adopt(*collected: Notes) -> None:
    if run := current():
        for notes in collected:
            run.notices += [text for text in notes.notices if text not in run.notices]
            run.caveats += [text for text in notes.caveats if text not in run.caveats]


def notice(text: str) -> None:
    """Tell the user something in the summary and the result of the current run."""
    if (run := current()) and text not in run.notices:
        run.notices.append(text)


def caveat(text: str, detail: str = "") -> None:
    """Say that a check was weaker than usual. This notice also goes into the file's record.

    The record is public. So names of samples and the words of other people's errors belong in
    `detail`, which only the summary and the report show.
    """
    notice(f"{text} {detail}".strip())
    if (run := current()) and text not in run.caveats:
        run.caveats.append(text)


def caveats() -> list[str]:
    return list(run.caveats) if (run := current()) else []


def progress(step: str) -> None:
    if (run := current()) and run.on_progress:
        run.on_progress(step)


def setback(text: str) -> None:
    """Report at once that an attempt has failed, with the first line of `text`."""
    line = text.partition("\n")[0].rstrip(":")
    is_short = len(line) <= _SETBACK_LENGTH
    progress(Setback(line if is_short else line[: _SETBACK_LENGTH - 3] + "..."))


def announce(text: str) -> None:
    """Say at once that the run changes the user's machine. Nothing turns this off."""
    notice(text)
    if (run := current()) and run.on_progress:
        run.on_progress(Announcement(text))
    else:
        print(text, file=sys.stderr)


def refusal(error: OnnxportError) -> None:
    """Report the run's error at once, before cures for it are tested."""
    setback(f"Refused: {error.message}")
    if (run := current()) and run.on_refusal:
        run.on_refusal(error)


def start_writing() -> None:
    progress("Writing")
    if (run := current()) and run.on_write:
        run.on_write()


def file_read(path: Path) -> None:
    """Record an input of the run, so that no output overwrites it."""
    if run := current():
        run.files_read.append(path)
