"""Updates a folder in a plugin's own layout, which runs at several precisions and the user share.

The folder's list has the hash of each file that an export wrote. Only a file that still has that
hash is replaced or removed. All else is left alone.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

from onnxport._runner import errors, parts
from onnxport._support import context
from onnxport._support.files.replacing import (
    adding_to_folder,
    already_exists,
    replacing_file,
    require_distinct,
    require_writable,
    unwritable,
)
from onnxport.errors import InputError, OnnxportError, brief, listing
from onnxport.graph.publishing import locked, models_naming
from onnxport.options import Options
from onnxport.spec import Folder

_MOST_EXACT_FIRST = get_args(Options.model_fields["precision"].annotation)
_MOVE_IT = "Move it away, or choose another folder."


def check_destination(folder: Path, layout: Folder, options: Options) -> None:
    """Raise `InputError` if the export could not be written there. Nothing is created."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the model needs a folder.", "Choose another.")
    require_writable(folder / parts.LIST_NAME, "--output")
    try:
        _Update(folder, layout, options, list(layout.parts.values())).require_nothing_lost()
    except OSError as error:
        raise unwritable(folder, error) from error


@contextmanager
def updating(folder: Path, layout: Folder, options: Options) -> Iterator[Path]:
    """Yield a new folder for the parts. They are then moved into `folder`, with the side files."""
    # Without the lock, one of two runs at different precisions would drop the other's file.
    with locked(folder.resolve().parent), adding_to_folder(folder) as (new, removed):
        yield new
        made = sorted(path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file())
        update = _Update(folder, layout, options, made)
        update.require_nothing_lost()
        update.complete(new)
        removed += update.replaced_files


def notice_other_side_files(folder: Path, layout: Folder) -> None:
    """Name the side files that are not what an export would write, since no check reads them."""
    listed = parts.read_list(folder)
    models = [path for paths in listed.precisions.values() for path in paths]
    there = [path for path in _with_data_files(models, listed) if (folder / path).is_file()]
    side_files = _side_files(layout, there)
    if others := [path for path, data in side_files.items() if not _holds(folder / path, data)]:
        context.notice(
            f"These are missing, or not what an export writes, and no check reads them: "
            f"{listing(others)}."
        )


@dataclass
class _Update:
    folder: Path
    layout: Folder
    options: Options
    made: Sequence[str]
    """The paths of this run's ONNX files, and of their data files once those are known."""

    def require_nothing_lost(self) -> None:
        folder, run = self.folder, context.current()
        paths = [*self.made, *self._side_files, parts.LIST_NAME]
        others = filter(
            None, [self.options.report, self.options.save_recipe, self.options.keep_failed]
        )
        require_distinct(
            [*(folder / path for path in paths), *others], run.files_read if run else []
        )
        if self._kept_files and not self._is_same_model:
            raise InputError(
                f"{folder} holds {listing(self._kept_files)} of another model.",
                "Delete the folder, or choose another.",
            )
        for path in (*paths, *self._earlier.written):
            _require_plain_folders(folder, path)
        for path in self.made:
            if not self.options.clobber and (folder / path).exists():
                raise already_exists(folder / path)
        # An edit is the user's choice for this model, and could be wrong for any other.
        may_stay = self._earlier.written.keys() - self.made if self._is_same_model else ()
        for path in self._edited:
            if path not in may_stay:
                raise InputError(f"{folder / path} is not as an export left it.", _MOVE_IT)
        ours = self.replaced_files
        for data in filter(_is_data_file, ours):
            if copies := [model for model in models_naming(data) if model not in ours]:
                raise InputError(f"{copies[0]} needs {data}, which would be replaced.", _MOVE_IT)

    def complete(self, new: Path) -> None:
        """Add the side files and the list to the folder with the new parts."""
        staying = self._earlier.written.keys() & {*self._kept_files, *self._edited}
        written = {path: self._earlier.written[path] for path in staying}
        for path, data in self._side_files.items():
            if path in self._edited:
                context.notice(f"{self.folder / path} is kept, since it holds your edits.")
            else:
                with replacing_file(new / path) as stream:
                    stream.write(data)
        fresh = {*self.made, *self._side_files} - staying
        written |= {path: _hash_of(new / path) for path in fresh}
        found = {**self._kept_precisions, self.options.precision: [*self.layout.parts.values()]}
        precisions = {name: found[name] for name in _MOST_EXACT_FIRST if name in found}
        listed = parts.PartList(
            list(self.layout.parts), precisions, self._model, dict(sorted(written.items()))
        )
        with replacing_file(new / parts.LIST_NAME) as stream:
            stream.write(listed.text().encode())

    @property
    def replaced_files(self) -> list[Path]:
        paths = [path for path in self._in_the_way if path not in self._edited]
        paths += [parts.LIST_NAME] if self._earlier.parts else []
        return [self.folder / path for path in paths]

    @cached_property
    def _earlier(self) -> parts.PartList:
        if not os.path.lexists(self.folder / parts.LIST_NAME):
            return parts.PartList(())
        try:
            listed = parts.read_list(self.folder)
        except errors.BadModel as error:
            cause = str(error).removesuffix(" Export the model again.")
            raise InputError(cause, "Choose another folder.") from error
        if not listed.precisions:
            raise InputError(f"{self.folder} holds a model in another layout.", "Choose another.")
        return listed

    @property
    def _model(self) -> str:
        return hashlib.sha256(self.layout.identity.encode(errors="replace")).hexdigest()

    @property
    def _is_same_model(self) -> bool:
        return self._earlier.model == self._model

    @cached_property
    def _kept_precisions(self) -> dict[str, Sequence[str]]:
        return {
            precision: paths
            for precision, paths in self._earlier.precisions.items()
            if precision != self.options.precision
            and set(paths).isdisjoint(self.made)
            and all((self.folder / path).is_file() for path in paths)
        }

    @cached_property
    def _kept_files(self) -> list[str]:
        models = [path for paths in self._kept_precisions.values() for path in paths]
        return _with_data_files(models, self._earlier)

    @cached_property
    def _side_files(self) -> Mapping[str, bytes]:
        return _side_files(self.layout, sorted([*self._kept_files, *self.made]))

    @cached_property
    def _in_the_way(self) -> list[str]:
        """The paths that hold something, and that this run would write or remove."""
        paths = {*self.made, *self._side_files, *self._earlier.written} - {*self._kept_files}
        return sorted(path for path in paths if os.path.lexists(self.folder / path))

    @cached_property
    def _edited(self) -> list[str]:
        return [path for path in self._in_the_way if not self._may_go(path)]

    def _may_go(self, path: str) -> bool:
        file = self.folder / path
        if path in self._side_files and _holds(file, self._side_files[path]):
            return True
        is_listed = path in self._earlier.written and file.is_file()
        return is_listed and _hash_of(file) == self._earlier.written[path]


def _side_files(layout: Folder, models: Sequence[str]) -> dict[str, bytes]:
    try:
        files = dict(layout.side_files(models))
    except OnnxportError:
        raise
    except Exception as error:
        raise InputError(f"The plugin's side_files failed: {brief(error)}") from error
    for path, data in files.items():
        is_free = parts.is_valid_path(path) and path not in (*models, parts.LIST_NAME)
        if not (is_free and isinstance(data, bytes)):
            raise InputError(
                f"The plugin's side file {path!r} cannot be written.",
                "Give bytes, and a path of their own inside the folder.",
            )
    return files


def _with_data_files(models: Sequence[str], listed: parts.PartList) -> list[str]:
    """Add the data files, whose names start with their model's."""
    return sorted({*models, *(path for path in listed.written if path.startswith(tuple(models)))})


def _is_data_file(path: Path) -> bool:
    return ".onnx" in path.name and path.suffix != ".onnx"


def _require_plain_folders(folder: Path, path: str) -> None:
    """Refuse a file or a link where the layout has a folder. A link may lead anywhere."""
    for inner in (folder / parent for parent in Path(path).parents[:-1]):
        if inner.is_symlink() or (inner.exists() and not inner.is_dir()):
            raise InputError(f"{inner} is not a plain folder.", _MOVE_IT)


def _holds(file: Path, data: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(data) and file.read_bytes() == data


def _hash_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
