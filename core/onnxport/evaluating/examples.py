"""Finds the inputs that have one label each: in class folders, in tables and in lists."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from onnxport._runner import files, pipeline
from onnxport._support import context
from onnxport.building.inputs.example_file import ARRAY_SUFFIXES
from onnxport.errors import InputError, listing
from onnxport.evaluating import tables
from onnxport.evaluating.frames import Frames
from onnxport.evaluating.stored import Stored
from onnxport.evaluating.tables import Row
from onnxport.evaluating.task import Example

FILE = (
    *("file", "file_name", "filename", "path", "filepath", "file_path", "image", "image_path"),
    *("img_path", "img", "audio", "audio_path", "video", "video_path"),
)
TEXT = ("text", "sentence", "sentence1", "text1", "text_a", "premise", "question1", "query")
TEXT_PAIR = ("text_pair", "sentence2", "text2", "text_b", "hypothesis", "question2", "passage")
LABEL = ("label", "labels", "class", "category", "target", "sentiment", "class_id", "classid")
_TEXTS = {
    # Beside a question, a sentence is the second of a pair, as in QNLI.
    "text": ("text", "question", *TEXT, "review"),
    "text_pair": (*TEXT_PAIR, "sentence"),
}
_TABLE_NAMES = ("labels", "metadata")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_NOUNS = {"decode_image": "image", "decode_video": "video", "decode_audio": "sound"}
_CLUTTER = (".", "__MACOSX", "__pycache__")
_FILES_TO_FIND = 20
_FRAMES_FORM = re.compile(r"(?P<file>[^\t,]+?) +(?P<frames>[1-9]\d{0,8}) +(?P<label>\d[\d ]*)")


def examples_in(
    path: Path, steps: pipeline.Pipeline | None, label: Sequence[str] = LABEL
) -> Sequence[Example]:
    """Read the examples, whose truth is the label as it is written. `label` names its column."""
    if not path.is_dir():
        return some(_from_table(path, steps, label), path)
    if not (table := table_in(path)):
        return some(_from_folders(path, steps), path)
    try:
        return some(_from_table(table, steps, label), path)
    except InputError as error:
        if len(_folders_in(path)) < 2:
            raise
        fix = f"{error.fix} To read the class folders in its place, move {table.name} away."
        raise InputError(error.message, fix) from error


def some(found: Iterable[Example], path: Path) -> Sequence[Example]:
    """Store the examples, of which there must be one at least."""
    if not (examples := Stored(found)):
        raise InputError(f"{path} holds no examples.", "Check the path.")
    return examples


def table_in(folder: Path) -> Path | None:
    """Return the table of a folder's labels: labels.csv, metadata.jsonl, or the only one."""
    suffixes = (".jsonl", ".ndjson", *tables.SHEET_SUFFIXES)
    found = [p for p in _entries(folder) if p.suffix.lower() in suffixes and p.is_file()]
    named = [path for path in found if path.stem.lower() in _TABLE_NAMES]
    if not named and any(entry.is_dir() for entry in _entries(folder)):
        return None
    if len(found := named or found) > 1:
        names = listing(path.name for path in found)
        raise InputError(f"{folder} has several tables: {names}.", "Name one of them.")
    return found[0] if found else None


def counted(examples: Sequence[Example], steps: pipeline.Pipeline | None) -> str:
    """Return such words as "187 images"."""
    source, kind = examples[0].source, steps.steps[0].kind if steps else ""
    noun = "text" if isinstance(source, str) else "pair" if isinstance(source, tuple) else "input"
    noun = noun if are_arrays(examples) else _NOUNS.get(kind, noun)
    return f"{len(examples):,} {noun}{'s' * (len(examples) != 1)}"


def are_arrays(examples: Sequence[Example]) -> bool:
    source = examples[0].source
    return isinstance(source, Path) and source.suffix.lower() in ARRAY_SUFFIXES


def _suffixes(steps: pipeline.Pipeline | None) -> tuple[str, ...]:
    if steps is None or not steps.can_prepare:
        return ARRAY_SUFFIXES
    return (*((".txt",) if steps.takes_text else steps.suffixes), *ARRAY_SUFFIXES)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if not p.name.startswith(_CLUTTER))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.", "Check the path.") from error


def _from_folders(root: Path, steps: pipeline.Pipeline | None) -> Iterator[Example]:
    folders, suffixes = [p for p in _entries(root) if p.is_dir()], _suffixes(steps)
    if folders and all(folder.name.lower() in _SPLITS for folder in folders):
        raise InputError(
            f"{root} holds splits of the data, not classes: {listing(f.name for f in folders)}.",
            f"Name one, such as {folders[-1]}.",
        )
    raw = tuple(suffix for suffix in suffixes if suffix not in ARRAY_SUFFIXES)
    every = (file for folder in folders for file in files.walk(folder, set()))
    if any(file.name.lower().endswith(raw) for file in every):
        suffixes = raw  # An array beside an image holds something else, such as its features.
    others, is_empty = Counter[str](), True
    for folder in folders:
        for file in files.walk(folder, set()):
            if not file.name.lower().endswith(suffixes):
                others[file.suffix.lower() or file.name] += 1
                continue
            is_text = steps and steps.takes_text and file.suffix.lower() == ".txt"
            source = "\n".join(tables.lines_in(file)) if is_text else file
            is_empty = False
            yield Example(file.relative_to(root).as_posix(), source, folder.name)
    if is_empty:
        has = f", only {listing(sorted(others))}" if others else ""
        if suffixes == ARRAY_SUFFIXES and others:
            raise _no_steps(root)
        raise InputError(
            f"{root} has no class folders with files of the kinds {listing(suffixes)}{has}.",
            "Put each class's files into a folder of its name, or name a table with the columns "
            f"{'text' if steps and steps.takes_text else 'file'} and label.",
        )
    if others:
        context.notice(
            f"{others.total():,} of the files in the class folders are left out, since the model "
            f"does not read their kind: {listing(sorted(others))}."
        )


def _no_steps(path: Path) -> InputError:
    return InputError(
        f"The model has no steps that turn the files of {path} into its inputs.",
        "Give the inputs as .npy or .npz files. For images, you can export it with --pixels.",
    )


def _from_table(
    path: Path, steps: pipeline.Pipeline | None, label: Sequence[str]
) -> Iterator[Example]:
    if steps and steps.takes_text and not _names_arrays(path):
        columns = {**_TEXTS, "label": label}
        for n, row in enumerate(tables.rows_in(path, columns, optional=["text_pair"])):
            text, pair = row.cells["text"], row.cells.get("text_pair", "")
            if not (isinstance(text, str) and isinstance(pair, str) and text.strip()):
                raise row.error("it has no text")
            if not (n or pair):
                _notice_unread_texts(row)
            yield Example(row.name, (text, pair) if pair else text, row.cells["label"])
        return
    rows = _listed(path, _file_form(_suffixes(steps)), "a path, a space and a label")
    if not rows and steps and steps.steps[0].kind == "decode_video":
        rows = _listed(path, _FRAMES_FORM, "a folder, its number of frames and a label")
    rows = rows or tables.rows_in(path, {"file": FILE, "label": label})
    first = list(islice(rows, _FILES_TO_FIND))
    root = root_of(path, [_file_in(row) for row in first])
    for row in chain(first, rows):
        if not _exists(file := root / _file_in(row)):
            raise row.error(f"there is no file {file}", "Give its path from the list's folder.")
        if _suffixes(steps) == ARRAY_SUFFIXES and file.suffix.lower() not in ARRAY_SUFFIXES:
            raise _no_steps(path)
        source = Frames(file, int(row.cells["frames"])) if "frames" in row.cells else file
        yield Example(_file_in(row), source, row.cells["label"])


def _notice_unread_texts(row: Row) -> None:
    """A model of pairs also answers half of one, so nothing else would show the loss."""
    if titles := [t for t, cell in row.unread.items() if isinstance(cell, str) and " " in cell]:
        context.notice(
            f"Each text is read alone, without {listing(titles)}. For pairs, name the columns "
            "text and text_pair."
        )


def _names_arrays(path: Path) -> bool:
    try:
        row = next(tables.rows_in(path, {"file": FILE, "label": LABEL}), None)
    except InputError:
        return False
    return row is not None and _file_in(row).lower().endswith(ARRAY_SUFFIXES)


def _file_in(row: Row) -> str:
    return str(row.cells["file"]).strip().replace("\\", "/")


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Such as a name that is too long.
        return False


def _file_form(suffixes: Sequence[str]) -> re.Pattern[str]:
    """Return the form of a line with a path, a space and a label. Both may hold spaces."""
    ends = "|".join(map(re.escape, suffixes))
    return re.compile(rf"(?i)(?P<file>[^\t\"]+?(?:{ends})) +(?P<label>[^\t,;|].*)")


def _listed(path: Path, form: re.Pattern[str], in_words: str) -> Iterator[Row] | None:
    """Return the rows of a list, if its first line has this form."""
    if path.suffix.lower() in tables.JSON_SUFFIXES:
        return None
    lines = ((n, line.strip()) for n, line in enumerate(tables.lines_in(path), 1) if line.strip())
    if (first := next(lines, None)) is None or not form.fullmatch(first[1]):
        return None

    def row_of(number: int, line: str) -> Row:
        if not (found := form.fullmatch(line)):
            raise Row(path, number, {}).error(f"it is not {in_words}")
        return Row(path, number, found.groupdict())

    return (row_of(*line) for line in chain([first], lines))


def root_of(table: Path, names: Sequence[str]) -> Path:
    """Return the folder from which a table's paths start, given the first few of them.

    That is its own folder, or else the one nearby that has those files, such as videos_val.
    """
    home = table.parent
    if not names or any(_exists(home / name) for name in names):
        return home
    above = home.resolve().parent
    below = _folders_in(home)
    for near in (below, [above, Path(), *_folders_in(above)], _folders_in(*below)):
        counts = {f.resolve(): sum(_exists(f / name) for name in names) for f in near}
        if not (most := max(counts.values(), default=0)):
            continue
        found = [folder for folder, count in counts.items() if count == most]
        split = _SPLITS & _words(table.stem)
        found = [folder for folder in found if split & _words(folder.name)] or found
        if len(found) > 1:
            raise InputError(
                f"{table} names {names[0]}, which is in several folders: {listing(found)}.",
                "Move the list into the right one.",
            )
        return found[0]
    return home


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _folders_in(*folders: Path) -> list[Path]:
    try:
        return [entry for folder in folders for entry in _entries(folder) if entry.is_dir()]
    except (InputError, OSError):
        return []
