"""Finds the files that the command line names, and a place for what is written about each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import RunnerError

_CLUTTER = (".", "__MACOSX", "Thumbs.db")


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: Path
    """Its path below the folder that was named, or else its own name."""
    channels: Sequence[Path] = ()
    """With --stack, all the files of the volume."""

    @property
    def source(self) -> Path | list[Path]:
        return list(self.channels) or self.path


def find_files(
    paths: Sequence[Path], takes: Callable[[Path], bool]
) -> tuple[list[InputFile], list[Path]]:
    """The files to run, and the others in their folders. A file that is named is always run."""
    found, others = [], []
    for given in paths:
        if not given.is_dir():
            found.append(InputFile(given, Path(given.name)))
        for path in _walk(given, set()) if given.is_dir() else ():
            if takes(path):
                found.append(InputFile(path, path.relative_to(given)))
            else:
                others.append(path)
    return found, others


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(_CLUTTER):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from _walk(entry, seen)


def places_for(
    files: Sequence[InputFile], target: Path, suffix_of: Callable[[Path], str]
) -> list[Path]:
    """`target` is a folder, unless it has a suffix that can be written."""
    if target.name.lower().endswith((".png", ".jpg", ".nii", ".nii.gz", ".npy")):
        if len(files) > 1:
            raise RunnerError(f"{target} is one file for {len(files)} inputs. Give a folder.")
        return [target]
    places: dict[Path, None] = {}
    for file in files:
        stem = Path(file.name.name.removesuffix(".gz")).stem
        names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix_of(file.path)}" for n in range(1, 10**9))
        candidates = (target / file.name.parent / name for name in names)
        places[next(place for place in candidates if place not in places)] = None
    return list(places)


def require_apart(kept: Sequence[Path], written: Sequence[Path]) -> None:
    taken = {path.resolve() for path in kept}
    for path in written:
        if path.resolve() in taken:
            raise RunnerError(
                f"Writing {path} would replace a file of this run. Name another folder."
            )
        taken.add(path.resolve())
