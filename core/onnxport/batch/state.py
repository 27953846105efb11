"""Records the files that a job read and wrote, so that it is skipped until one of them changes."""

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
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from onnxport._support.files.replacing import replacing_file
from onnxport.batch.job import Job, Outcome

FORMAT_VERSION = 1
_STARTED_NS = time.time_ns()
"""When the batch started, if jobs are forked: it imports some of their code ahead of them."""


def _ignored_file_test() -> Callable[[str], bool]:
    """Make a function that says whether an absolute path can be left out of the record.

    Installed packages are tracked by their versions. Temporary and system files are not inputs.
    """
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    named = [Path(name) for name in (*libraries, tempfile.gettempdir(), "/proc", "/sys", "/dev")]
    ignored = {*named, *(folder.resolve() for folder in named)}

    # A job opens thousands of files, in far fewer folders. Each folder is compared only once.
    @cache
    def is_ignored_folder(name: str) -> bool:
        folder = Path(name)
        return folder in ignored or not ignored.isdisjoint(folder.parents)

    return lambda file: is_ignored_folder(os.path.dirname(file))  # noqa: PTH120 (much quicker)


def imported() -> set[Path]:
    """Return the imported files outside installed packages, also those from before the fork."""
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    is_ignored = _ignored_file_test()
    found = {Path(file) for file in files if isinstance(file, str) and not is_ignored(file)}
    return {file for file in found if file.is_absolute()}


def watch_reads() -> set[Path]:
    """Return a set that collects each file that Python reads from now on, such as base configs.

    An audit hook cannot be removed, so this is for a job's own process.
    """
    read: set[Path] = set()
    written: set[Path] = set()
    is_ignored = _ignored_file_test()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        file, mode, flags = arguments[:3]
        name = os.path.abspath(os.fsdecode(file))  # noqa: PTH100 (keeps links)
        if name.endswith(".pyc"):
            with suppress(ValueError):
                name = importlib.util.source_from_cache(name)
        if is_ignored(name):
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            written.add(Path(name))
        # `os.open` has no mode. It is left out, as its path may be relative to an unknown `dir_fd`.
        elif mode and Path(name) not in written:
            read.add(Path(name))

    sys.addaudithook(note)
    return read


def record(job: Job, outcome: Outcome, read: Iterable[Path], made: Iterable[Path]) -> None:
    made = set(made)
    files = {path: _fingerprint(path) for path in sorted({*read, *made})}
    for path, fingerprint in files.items():
        # An input changed while the job ran, so the job may have read its old contents.
        if fingerprint and path not in made and fingerprint.get("modified", 0) > _STARTED_NS:
            return
    entry = {
        "format": FORMAT_VERSION,
        "key": _key(job),
        "files": {str(path): fingerprint for path, fingerprint in files.items()},
        "outcome": asdict(outcome),
    }
    with replacing_file(job.state) as stream:
        stream.write(json.dumps(entry).encode())


def unchanged(job: Job) -> Outcome | None:
    """Return the recorded outcome, if the job's options, packages and files are unchanged."""
    try:
        entry = json.loads(job.state.read_bytes())
        if entry["format"] != FORMAT_VERSION or entry["key"] != _key(job):
            return None
        if all(_is_same(Path(path), before) for path, before in entry["files"].items()):
            return replace(Outcome(**entry["outcome"]), unchanged=True, seconds=0.0)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _key(job: Job) -> str:
    options = sorted(job.options.items())
    settings = [str(job.folder), job.plugin, job.with_plugins, options, _versions()]
    return hashlib.sha256(repr(settings).encode()).hexdigest()


@cache
def _versions() -> list[str]:
    """Return the versions of Python and of all packages, as any could affect the export."""
    # setuptools puts its own copies of packages on the path, but only in a process that imports it.
    installed = distributions(path=[entry for entry in sys.path if Path(entry).name != "_vendor"])
    return sorted({sys.version, *(f"{found.name} {found.version}" for found in installed)})


def _fingerprint(path: Path) -> dict[str, Any] | None:
    if path.is_dir():  # the list of its files, so that a new sample is noticed
        found = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        names = sorted(str(file) for file in found if not _is_hidden(file))
        return {"sha256": hashlib.sha256(repr(names).encode()).hexdigest()}
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return _status(path) | {"sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def _is_hidden(file: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in file.parts)


def _status(path: Path) -> dict[str, Any]:
    status = path.stat()
    return {"size": status.st_size, "modified": status.st_mtime_ns, "changed": status.st_ctime_ns}


def _is_same(path: Path, before: dict[str, Any] | None) -> bool:
    """Return whether a file is unchanged. It is hashed only if its size or times differ."""
    if before and path.is_file() and _status(path).items() <= before.items():
        return True
    return (_fingerprint(path) or {}).get("sha256") == (before or {}).get("sha256")
