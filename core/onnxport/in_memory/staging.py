"""Writes values from memory to a temporary folder, in the forms that the readers of files take."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxport._support import context
from onnxport._support.context import RunContext
from onnxport._support.files.replacing import FULL_DISK
from onnxport.building.model.inference import seeded
from onnxport.errors import InputError, OnnxportError, brief, listing
from onnxport.evaluating import classes
from onnxport.in_memory import items, iterating
from onnxport.in_memory.items import Item
from onnxport.spec import Array

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_TABLE = "data[].jsonl"


@contextmanager
def as_files(given: Mapping[str, Any], seed: int, run: RunContext) -> Iterator[dict[str, Path]]:
    """Yield a path for the value of each option. The run names its files as `samples[3]`."""
    with tempfile.TemporaryDirectory(prefix="onnxport-") as temporary:
        root = Path(temporary)
        run.as_shown = partial(_renamed, partial(_in_users_words, root))
        try:
            with context.recording(run), seeded(seed):
                paths = {name: _write(values, root / name, seed) for name, values in given.items()}
            yield paths
        except OnnxportError as error:
            error.message, error.fix = error.args = run.as_shown((error.message, error.fix))
            raise


def _write(values: Any, folder: Path, seed: int) -> Path:
    name = folder.name
    context.progress(f"Reading {name}")
    folder.mkdir()
    try:
        if name == "data":
            classes.names_beside(folder / _TABLE).write_text(
                json.dumps(iterating.class_names(values))
            )
            return _write_data(iterating.all_items(values, name), folder)
        return _write_samples(iterating.some_items(values, name, seed), folder)
    except OnnxportError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in FULL_DISK:
            raise InputError(
                f"There is no room for a temporary copy of {name}.",
                "Give fewer examples or a path, or set TMPDIR to a folder with more room.",
            ) from error
        raise InputError(
            f"Reading {name} failed: {brief(error)}", "Check that a for loop can go through it."
        ) from error


def _write_samples(found: Iterator[Item], folder: Path) -> Path:
    """Keep a batch of arrays whole, since only the model's inputs tell its batch axis."""
    count = 0
    for item in found:
        start = max(count, item.position)
        with _blaming(stem := _stem(folder, start)):
            if arrays := item.arrays():
                _save_arrays(arrays, stem)
            for n, row in enumerate([] if arrays else item.rows()):
                if (file := items.file_in(row)) is not None:
                    _link(_saved(file, stem := _stem(folder, start + n)), stem)
                elif text := items.text_in(row):
                    Path(f"{_stem(folder, start + n)}.jsonl").write_text(json.dumps(text))
                else:
                    raise _no_input(row)
        count = start + max(item.count, 1)
    _require_some(count, folder)
    return folder


def _write_data(found: Iterator[Item], folder: Path) -> Path:
    count = 0
    with (folder / _TABLE).open("w") as table:
        for item in found:
            with _blaming(_stem(folder, count)):
                rows = item.rows()
            for row in rows:
                with _blaming(stem := _stem(folder, count)):
                    print(json.dumps(_cells(row, stem), default=_as_json), file=table)
                count += 1
    _require_some(count, folder)
    return folder / _TABLE


def _cells(row: Any, stem: Path) -> dict[str, Any]:
    """Save an example's input, and return its line of the table."""
    inputs, label = items.split_label(row)
    if isinstance(label, Mapping | Image.Image) or np.squeeze(_as_json(label)).ndim > 1:
        raise InputError(
            "has a label that is no class, number or text.", "For boxes and masks, give a path."
        )
    cells = {str(k): c for k, c in row.items() if _is_cell(c)} if isinstance(row, Mapping) else {}
    if label is not None:
        cells["label"] = np.squeeze(_as_json(label)).tolist() if items.is_array(label) else label
    if Item(row, False, 0).arrays():
        if label is None:
            raise InputError("has no label.", 'Give (input, label), or a dict with a "label".')
        if isinstance(cells["label"], list | tuple):
            raise InputError(
                f"has {len(cells['label'])} labels.",
                "Give each input the index or the name of one class, and stack a loader's batches.",
            )
        return {"file": _save_arrays(items.arrays_in(inputs), stem).name, "label": cells["label"]}
    if (file := items.file_in(inputs)) is not None:
        path = _saved(file, stem)
        return cells | {"file": path.name if path.parent == stem.parent else str(path)}
    if isinstance(row, Mapping) and cells:
        return cells  # Each task knows its own columns.
    if not (text := items.text_in(inputs)):
        raise _no_input(row)
    return dict(zip(("text", "text_pair"), text, strict=False)) | cells


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | int | float | list | tuple | np.generic) or items.is_array(value)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _stem(folder: Path, position: int) -> Path:
    """Pad the number, since the files are read in sorted order."""
    return folder / f"{folder.name}[{position:09}]"


def _save_arrays(arrays: Mapping[str, Array], stem: Path) -> Path:
    np.savez(path := Path(f"{stem}.npz"), **arrays)  # type: ignore[arg-type]
    return path


def _saved(file: Any, stem: Path) -> Path:
    """Return the user's own file, or one that holds the image's pixels without loss."""
    if not isinstance(file, Image.Image):
        if not Path(file).exists():
            raise InputError(f"names {file}, which does not exist.", "Check the path.")
        context.file_read(Path(file).absolute())
        return Path(file).absolute()
    image = file.convert("RGB") if file.mode in ("CMYK", "YCbCr", "HSV") else file
    path = Path(f"{stem}.png" if image.mode in _PNG_MODES else f"{stem}.tiff")
    image.save(path, compress_level=1)
    return path


def _link(file: Path, stem: Path) -> None:
    if file.parent != stem.parent:
        Path(f"{stem} {file.name}").symlink_to(file)


def _no_input(row: Any) -> InputError:
    has = f"has the keys {listing(row)}" if isinstance(row, Mapping) else f"is {type(row).__name__}"
    return InputError(
        f"{has}, and holds no tensor, array, image, path or text.",
        'Give each input alone, first in a tuple, or in a dict under its name or "text".',
    )


def _require_some(count: int, folder: Path) -> None:
    if not count:
        raise InputError(f"{folder.name} is empty.", "An iterator can be read only once.")


@contextmanager
def _blaming(stem: Path) -> Iterator[None]:
    """Make the example the subject of an error's message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{stem.name} {error.message}", error.fix) from None


def _in_users_words(root: Path, text: str) -> str:
    # A recipe that runs in the folder above makes these paths relative.
    above, name = (re.escape(str(part)) for part in (root.parent, root.name))
    folder, table = rf"(?:{above}[/\\])?{name}[/\\](\w+)", re.escape(_TABLE)
    text = re.sub(rf"{folder}[/\\](?=\w+\[)", "", text)
    text = re.sub(rf"{table}(?::|, line )(\d+)", lambda line: f"data[{int(line[1]) - 1}]", text)
    text = re.sub(folder, r"<\1>", text).replace(_TABLE, "<data>")
    numbered = r"\[(\d{9})\](?:\.(?:npz|png|tiff|jsonl(?::1)?))?"
    return re.sub(numbered, lambda number: f"[{int(number[1])}]", text)


def _renamed(rename: Callable[[str], str], value: Any) -> Any:
    """Return a copy of a result or a part of it, with each text renamed."""
    if type(value) is str:
        return rename(value)
    if isinstance(value, list | tuple):
        return type(value)(_renamed(rename, part) for part in value)
    if isinstance(value, dict):
        return {key: _renamed(rename, part) for key, part in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return replace(value, **_renamed(rename, parts))
    return value
