"""What the stages and plugins of one run have to tell, so that none of them prints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Picture:
    """One output on one probe, as PNG files by their captions."""

    title: str
    images: dict[str, bytes]


@dataclass
class Journal:
    on_progress: Callable[[str], None] | None = None
    notices: list[str] = field(default_factory=list)
    files_read: list[Path] = field(default_factory=list)
    checkpoint: Path | None = None
    pictures: list[Picture] = field(default_factory=list)
    weight_checks: list[Callable[[set[int]], None]] = field(default_factory=list)
    """Checks that wait to learn the addresses of the weights that inference leaves unused."""


_current: ContextVar[Journal | None] = ContextVar("journal", default=None)


def current() -> Journal | None:
    return _current.get()


@contextmanager
def recording(journal: Journal) -> Iterator[Journal]:
    token = _current.set(journal)
    try:
        yield journal
    finally:
        _current.reset(token)


def notice(text: str) -> None:
    """Tell the user something in the summary and the result of the current run."""
    if (journal := current()) and text not in journal.notices:
        journal.notices.append(text)


def progress(step: str) -> None:
    if (journal := current()) and journal.on_progress:
        journal.on_progress(step)


def file_read(path: Path) -> None:
    """Record an input of the run, so that no output lands on it."""
    if journal := current():
        journal.files_read.append(path)
