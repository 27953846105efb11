"""NumPy arrays without torch: the dtypes of tensors, and a store that keeps arrays on disk."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from onnxport.spec import Array

T = TypeVar("T")
_LABELS = ("label", "labels", "target", "y")
_LARGEST_IN_MEMORY_BYTES = 2**13


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(_ml_dtypes().bfloat16 if name == "bfloat16" else name)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def epsilon(dtype: np.dtype[Any]) -> float:
    """Return the machine epsilon of a float dtype, and 0 for any other."""
    return float(_ml_dtypes().finfo(dtype).eps) if is_float(dtype) else 0.0


def _ml_dtypes() -> Any:
    """Import it only when needed: that takes longer than all else that the runtime's child does."""
    import ml_dtypes

    return ml_dtypes


def as_real(array: Array) -> Array:
    """Return a complex array with its two parts in a new last axis, and any other as it is.

    ONNX Runtime has no complex tensors.
    """
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


@dataclass(frozen=True)
class LazyList(Sequence[T], Generic[T]):
    """`[function(item) for item in items]`, computed anew on each access and never held."""

    items: Sequence[Any]
    function: Callable[[Any], T]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return map(self.function, self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyList(self.items[index], self.function)
        return self.function(self.items[index])


@dataclass(frozen=True)
class ArrayStore:
    """A place on disk for arrays that are too many to hold in memory."""

    folder: Path
    """A temporary folder, which its owner removes."""

    def keep(self, arrays: Iterable[Array]) -> Sequence[Array]:
        """Store the arrays, and return a sequence that reads the large ones back on each access."""
        return LazyList([self._stored(array) for array in arrays], _loaded)

    def _stored(self, array: Array) -> Array | Path:
        if array.nbytes <= _LARGEST_IN_MEMORY_BYTES:
            return array
        # Pickled, because .npy has no bfloat16.
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".array", delete=False) as stream:
            pickle.dump(array, stream, protocol=5)
        return Path(stream.name)


def _loaded(stored: Array | Path) -> Array:
    if not isinstance(stored, Path):
        return stored
    with stored.open("rb") as stream:
        return pickle.load(stream)


def keys_for(arrays: Mapping[str, Array], *namings: Collection[str]) -> list[str] | None:
    """Return which of some saved arrays each input takes, or None. The others are left out.

    Each naming lists the same inputs. An array goes by an input's name, by its position as `arr_0`,
    or by the end of a nested name such as `batch.ids`. A lone input takes the one with most axes.
    """
    by_position = [f"arr_{n}" for n in range(len(namings[0]))]
    for names in (*namings, by_position):
        if all(name in arrays for name in names):
            return list(names)
    for names in namings:
        unnamed, ends = iter(by_position), [(name, name.partition(".")[2]) for name in names]
        keys = [next((key for key in own if key in arrays), "") or next(unnamed) for own in ends]
        if len(set(keys) & set(arrays)) == len(keys):
            return keys
    ranks = {key: a.ndim for key, a in arrays.items() if key not in _LABELS or len(arrays) == 1}
    largest = [key for key, rank in ranks.items() if rank == max(ranks.values())]
    return largest if len(largest) == len(by_position) == 1 else None
