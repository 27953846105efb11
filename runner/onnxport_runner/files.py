"""Finds the files that the command line names, and a place for what is written about each."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import BadFile, RunnerError
from .steps.decoding import IMAGE_SUFFIXES
from .steps.volumes import NIFTI_SUFFIXES
from .texts import Text, texts_in

_FILE_SUFFIXES = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES, ".npy", ".nrrd", ".mha", ".dcm")
_CLUTTER = (".", "__MACOSX", "Thumbs.db")


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: Path
    """Its path below the folder that was named, or else its own name."""
    channels: Sequence[Path] = ()
    """With --stack, all the files of the volume."""
    text: Text = ()
    """For a model of texts. `path` then only says where it stands, such as FILE:LINE."""

    @property
    def source(self) -> Path | list[Path] | Text:
        return self.text or list(self.channels) or self.path


def each_text(files: Sequence[InputFile]) -> Iterator[InputFile]:
    for file in files:
        try:
            texts = texts_in(file.path)
        except (BadFile, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise RunnerError(
                f"{file.path} cannot be read: {reason}. A text follows --text."
            ) from error
        for line, text in texts.items():
            yield InputFile(Path(f"{file.path}:{line}"), file.name, text=text)


def find_files(
    paths: Sequence[Path], takes: Callable[[Path], bool], results: Sequence[Path]
) -> tuple[list[InputFile], list[Path]]:
    """The files to run, and the others in their folders. A file that is named is always run.

    The folders of `results` are not entered, since they may hold those of an earlier run.
    """
    found, others = [], []
    for given in paths:
        if not given.is_dir():
            found.append(InputFile(given, Path(given.name)))
        for path in _walk(given, {path.resolve() for path in results}) if given.is_dir() else ():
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
    """`target` is a folder, unless its suffix is that of an image or a volume."""
    if target.name.lower().endswith(_FILE_SUFFIXES):
        if len(files) > 1:
            raise RunnerError(f"{target} is one file for {len(files)} inputs. Give a folder.")
        return [target]
    places: dict[Path, None] = {}
    for file in files:
        stem = Path(re.sub(r"(?i)\.gz$", "", file.name.name)).stem
        names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix_of(file.path)}" for n in range(1, 10**9))
        candidates = (target / file.name.parent / name for name in names)
        places[next(place for place in candidates if place not in places)] = None
    return list(places)


def require_apart(kept: Sequence[Path], written: Sequence[Path], named: Sequence[Path]) -> None:
    """A file beside an input is the user's too, and no earlier result."""
    taken = {path.resolve() for path in kept}
    folders = {path.parent for path in taken}
    for path in written:
        is_neighbour = path not in named and path.resolve().parent in folders and path.exists()
        if path.resolve() in taken or is_neighbour:
            raise RunnerError(
                f"Writing {path} would replace one of your files. Name another folder."
            )
        taken.add(path.resolve())
