"""Finds the input and the label in what a dataset yields, and takes batches apart."""

from __future__ import annotations

import mimetypes
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from onnxport._runner import texts
from onnxport.building.inputs.example_file import ARRAY_SUFFIXES
from onnxport.building.model.arguments import items_of
from onnxport.errors import InputError
from onnxport.evaluating import examples
from onnxport.spec import Array

_LABEL = (*examples.LABEL, "y", "score")
_WORDS = {"tokens", "words"}
"""A row with one of these is a sentence with tags, although it looks like a batch of texts."""


@dataclass(frozen=True)
class Item:
    value: Any
    is_batch: bool
    position: int

    @classmethod
    def guessed(cls, value: Any, position: int) -> Item:
        """Take it for a batch if it has as many labels as inputs, or a column of texts."""
        inputs, label = split_label(value)
        if isinstance(value, Mapping) and _WORDS & set(value):
            return cls(value, False, position)
        if isinstance(value, Mapping) and any(_is_column(value.get(key)) for key in examples.TEXT):
            return cls(value, True, position)
        count, columns = _length(label) or 0, list(_columns(inputs))
        has_rows = any(not is_array(column) or column.ndim > 1 for column in columns)
        return cls(value, has_rows and {*map(len, columns)} == {count}, position)

    @property
    def count(self) -> int:
        return len(next(_columns(self.value), ())) if self.is_batch else 1

    def rows(self) -> list[Any]:
        """Return each example of a batch. Its arrays keep their batch axis."""
        if not self.is_batch:
            return [self.value]
        if len({*map(len, _columns(self.value))}) != 1:
            raise InputError(
                "is no batch whose inputs and labels have one row for each example.",
                "Pass the dataset in place of its loader.",
            )
        return [_row(self.value, n) for n in range(self.count)]

    def arrays(self) -> dict[str, Array]:
        """Return the arrays by name or position, or none if the input is a file or a text."""
        inputs = split_label(self.value)[0]
        if isinstance(inputs, list) and inputs and isinstance(inputs[0], Mapping):
            inputs = inputs[0]
        leaves = [leaf for _, leaf in _leaves(inputs, "")]
        is_prepared = any(is_array(leaf) and leaf.ndim > self.is_batch for leaf in leaves)
        # A row of a Hugging Face dataset keeps its text beside its tokens, which are lists.
        is_prepared |= isinstance(inputs, Mapping) and "input_ids" in inputs
        if not is_prepared and any(isinstance(x, str) or is_file(x) for x in leaves):
            return {}
        return arrays_in(self.value)


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    )


def is_file(value: Any) -> bool:
    """Tell whether it is an image, or names a file: one that exists, or one that is no text."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike | Image.Image)
    if not (suffix := os.path.splitext(value)[1].lower()):  # noqa: PTH122 (a text may be long)
        return False
    kind = mimetypes.types_map.get(suffix, "")
    is_media = suffix in ARRAY_SUFFIXES or kind.startswith(("image/", "audio/", "video/"))
    is_word = len(value.split()) == 1 and "://" not in value
    return (is_media and is_word) or os.path.isfile(value)  # noqa: PTH113 (never raises)


def split_label(value: Any) -> tuple[Any, Any]:
    """Return the inputs, and the label or None. Of a tuple or a list, the label is the last."""
    if isinstance(value, Mapping):
        key = next((key for key in _LABEL if key in value), None)
        return {name: cell for name, cell in value.items() if name != key}, value.get(key)
    is_pair = isinstance(value, list | tuple) and len(value) > 1
    if not is_pair or _is_numbers(value) or texts.is_conversation(value):
        return value, None
    return list(value[:-1]), value[-1]


def file_in(value: Any) -> Any:
    """Return the image or the path that is an example's input, or None."""
    if isinstance(value, Mapping):
        cells = (c for key, c in value.items() if key in examples.FILE or not isinstance(c, str))
        return next(filter(is_file, cells), None)
    if isinstance(value, list | tuple):
        return file_in(value[0]) if value else None
    return value if is_file(value) else None


def text_in(value: Any) -> list[Any]:
    """Return an example's text, its pair of texts or its messages. Empty if it has none."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        columns = (("messages", *examples.TEXT, "content"), examples.TEXT_PAIR)
        found = [value[k] for keys in columns for k in [key for key in keys if key in value][:1]]
        return text_in(found)
    if not (isinstance(value, list | tuple) and value):
        return []
    if texts.is_conversation(value):
        return list(value)
    is_pair = len(value) > 1 and all(isinstance(part, str) for part in value[:2])
    return list(value[:2]) if is_pair else text_in(value[0])


def arrays_in(value: Any) -> dict[str, Array]:
    """Name each array after its keys, and the others in order, as `numpy.savez` does."""
    arrays, unnamed = dict[str, Array](), 0
    for name, leaf in _leaves(value, ""):
        if isinstance(leaf, torch.Tensor):
            leaf = torch.view_as_real(leaf) if leaf.is_complex() else leaf
            leaf = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
        if is_array(leaf) or _is_numbers(leaf):
            arrays[name or f"arr_{unnamed}"] = np.asarray(leaf)
            unnamed += not name
    return arrays


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    parts = None if _is_numbers(value) else items_of(value)
    if parts is None:
        yield name, value
    for n, (key, part) in enumerate(parts or ()):
        if isinstance(value, list | tuple):
            yield from _leaves(part, name and f"{name}.{n}")
        else:
            yield from _leaves(part, f"{name}.{key}" if name else str(key))


def _is_numbers(value: Any) -> bool:
    """Tell whether it is a number, or lists of them with rows of one length."""
    if not isinstance(value, list | tuple):
        return isinstance(value, int | float | np.number | np.bool_)
    return bool(value) and all(map(_is_numbers, value)) and len({*map(_length, value)}) == 1


def _length(value: Any) -> int | None:
    has_length = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_length else None


def _is_column(value: Any) -> bool:
    """Tell whether it holds one cell for each example of a batch, and not several such columns."""
    if not isinstance(value, list | tuple):
        return bool(_length(value))
    cells = (str, int, float, np.generic, os.PathLike, Image.Image)
    return bool(value) and all(isinstance(cell, cells) for cell in value)


def _columns(batch: Any) -> Iterator[Any]:
    if _is_column(batch):
        yield batch
    else:
        yield from (column for _, part in items_of(batch) or () for column in _columns(part))


def _row(batch: Any, n: int) -> Any:
    if _is_column(batch):
        return batch[n : n + 1] if is_array(batch) and batch.ndim > 1 else batch[n]
    if (parts := items_of(batch)) is None:
        return batch
    rows = {key: _row(part, n) for key, part in parts}
    return list(rows.values()) if isinstance(batch, list | tuple) else rows
