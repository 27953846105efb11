"""Remembers what a finished job read and wrote, so that it is skipped while all of that stands."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import site
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from onnxport._support.files import writing
from onnxport.batch.job import Job, Outcome

FORMAT_VERSION = 1
_STARTED_NS = time.time_ns()
"""Of the batch, if a job is forked, since that imports some of the job's code."""


def _elsewhere() -> tuple[str, ...]:
    """Installed packages go by their versions, and the rest is no input."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders = (*libraries, tempfile.gettempdir(), "/proc", "/sys", "/dev")
    return tuple(folder + os.sep for folder in folders)


def imported() -> set[Path]:
    """Code outside the installed packages. Some of it was imported before the job was forked."""
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    elsewhere = _elsewhere()
    found = {
        Path(file) for file in files if isinstance(file, str) and not file.startswith(elsewhere)
    }
    return {file for file in found if file.is_absolute()}


def watch_reads() -> set[Path]:
    """From now on, the files that Python opens to read: base configs, imports, label files.

    An audit hook cannot be removed, so this is for a job's own process.
    """
    read: set[Path] = set()
    written: set[Path] = set()
    elsewhere = _elsewhere()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        name = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (keeps links)
        with suppress(ValueError):
            name = importlib.util.source_from_cache(name) if name.endswith(".pyc") else name
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(Path(name))
        # Without a mode it is `os.open`, whose name may start from a folder that it does not tell.
        elif arguments[1] and not name.startswith(elsewhere) and Path(name) not in written:
            read.add(Path(name))

    sys.addaudithook(note)
    return read


def record(job: Job, outcome: Outcome, read: Iterable[Path], made: Iterable[Path]) -> None:
    made = set(made)
    marks = {str(path): _mark(path) for path in sorted({*read, *made})}
    for path, mark in marks.items():
        # Changed while the job ran, so it may have read what was there before.
        if mark and Path(path) not in made and mark.get("modified", 0) > _STARTED_NS:
            return
    entry = {"format": FORMAT_VERSION, "key": _key(job), "files": marks, "outcome": asdict(outcome)}
    with writing.replacing(job.state) as stream:
        stream.write(json.dumps(entry).encode())


def unchanged(job: Job) -> Outcome | None:
    try:
        entry = json.loads(job.state.read_bytes())
        if entry["format"] != FORMAT_VERSION or entry["key"] != _key(job):
            return None
        if all(_stands(Path(path), mark) for path, mark in entry["files"].items()):
            return replace(Outcome(**entry["outcome"]), unchanged=True, seconds=0.0)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _key(job: Job) -> str:
    told = [str(job.folder), job.plugin, job.with_plugins, sorted(job.options.items()), _versions()]
    return hashlib.sha256(repr(told).encode()).hexdigest()


@cache
def _versions() -> list[str]:
    """Of all that is installed, since any of it may have had a part."""
    return sorted({sys.version, *(f"{found.name} {found.version}" for found in distributions())})


def _mark(path: Path) -> dict[str, Any] | None:
    if path.is_dir():  # for the files that may join it
        found = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        names = sorted(
            str(f) for f in found if not any(p.startswith((".", "__pycache__")) for p in f.parts)
        )
        return {"sha256": hashlib.sha256(repr(names).encode()).hexdigest()}
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return _status(path) | {"sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def _status(path: Path) -> dict[str, Any]:
    status = path.stat()
    return {"size": status.st_size, "modified": status.st_mtime_ns, "changed": status.st_ctime_ns}


def _stands(path: Path, mark: dict[str, Any] | None) -> bool:
    """A file that was only touched or copied back is read once more, and still counts."""
    if mark and path.is_file() and _status(path).items() <= mark.items():
        return True
    return (_mark(path) or {}).get("sha256") == (mark or {}).get("sha256")
