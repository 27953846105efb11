"""Finds the files that the command line names, and a place for what is written about each."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .errors import BadFile, RunnerError
from .steps.decoding import IMAGE_SUFFIXES
from .steps.volumes import NIFTI_SUFFIXES
from .texts import Text, entries_in
from .writing import VIDEO_SUFFIX, is_earlier_answer

_FILE_SUFFIXES = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES, VIDEO_SUFFIX, ".npy", ".nrrd", ".mha", ".dcm")
_CLUTTER = (".", "__MACOSX", "Thumbs.db")


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: Path
    """Its path below the folder that was named, or else its own name."""
    channels: Sequence[Path] = ()
    """With --stack, all the files of the volume."""
    text: Text | BadFile = ()
    """For a model of texts, the text or why there is none. `path` then says where it stands."""

    @property
    def source(self) -> Path | list[Path] | Text | BadFile:
        return self.text or list(self.channels) or self.path


def each_text(files: Sequence[InputFile], column: str) -> Iterator[InputFile]:
    """Yield each text of the files as FILE:LINE. A bad file or line yields its error."""
    for file in files:
        try:
            entries = entries_in(file.path, column)
        except OSError as error:
            # Most often it is no file at all, but a text that was typed without its flag.
            reason = f"It cannot be read: {error.strerror}. A text follows --text."
            yield replace(file, text=BadFile(reason))
        except BadFile as error:
            yield replace(file, text=BadFile(f"It cannot be read: {error}."))
        else:
            for line, text in entries:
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
        for path in walk(given, {path.resolve() for path in results}) if given.is_dir() else ():
            if takes(path):
                found.append(InputFile(path, path.relative_to(given)))
            else:
                others.append(path)
    return found, others


def walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(_CLUTTER):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from walk(entry, seen)


def places_for(
    files: Sequence[InputFile], target: Path, suffix_of: Callable[[Path], str]
) -> list[Path]:
    """`target` is a folder, unless its suffix is that of an image, a video or a volume."""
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


def require_nothing_lost(read: Sequence[Path], written: Sequence[Path], clobber: bool) -> None:
    """Refuse to write over an input or, without `clobber`, over anything but an earlier answer."""
    taken = {path.resolve() for path in read}
    for path in written:
        if path.resolve() in taken:
            raise RunnerError(
                f"Writing {path} would replace one of this run's own files. Name another folder."
            )
        if path.exists() and not (clobber or is_earlier_answer(path)):
            raise RunnerError(
                f"Writing {path} would replace a file that is no earlier answer, or that has been "
                "edited since. Name another folder, or pass --clobber."
            )
        taken.add(path.resolve())
