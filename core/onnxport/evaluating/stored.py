"""A sequence that lies in a temporary file, so that memory does not grow with the data."""

from __future__ import annotations

import pickle
import weakref
from array import array
from collections.abc import Iterable, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

Item = TypeVar("Item")
_BYTES_IN_MEMORY = 2**20


class Stored(Sequence[Item]):
    """Keeps 8 bytes of memory for each item."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        for item in items:
            self._starts.append(self._file.tell())
            pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[n] for n in range(len(self))[position]]
        self._file.seek(self._starts[position])
        return pickle.load(self._file)
