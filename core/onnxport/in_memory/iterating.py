"""Goes through a loader, a dataset, a list or a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from onnxport._support import context
from onnxport.errors import InputError
from onnxport.in_memory import items
from onnxport.in_memory.items import Item

MOST_SAMPLES = 256
"""Of these, int8 calibrates on 64, chooses on 128 and reports from the other 128."""
_MOST_WITHOUT_AN_END = 50_000
_MOST_INDICES = 2_000_000
"""Of a sampler, which may be endless."""


def some_items(values: Any, name: str, seed: int) -> Iterator[Item]:
    """Yield all of a list or a tensor, and `MOST_SAMPLES` examples of a loader or a dataset."""
    values = _plain(values)
    if isinstance(values, list | tuple | Mapping) or items.is_array(values):
        return _items(values, name)
    if _is_indexed(values):
        picks = sorted(_spread(range(len(values)), name, seed))
        return (Item(values[n], False, n) for n in picks)
    if _is_plain_loader(values):
        picks = _spread(list(islice(values.sampler, _MOST_INDICES)), name, seed)
        return _batches_of(values, picks, values.batch_size)
    return _first(_items(values, name), MOST_SAMPLES, name)


def all_items(values: Any, name: str) -> Iterator[Item]:
    """Yield every item. What has no length may be endless, and is cut off."""
    values = _plain(values)
    try:
        len(values)
    except TypeError:
        return _first(_items(values, name), _MOST_WITHOUT_AN_END, name)
    return _items(values, name)


def class_names(values: Any) -> list[str]:
    """Return what the labels of a dataset or its loader stand for, if it says so in `classes`."""
    while isinstance(values, DataLoader | Subset):
        values = values.dataset
    names = getattr(values, "classes", None)
    if getattr(values, "target_transform", None) or not isinstance(names, list | tuple):
        return []
    return list(names) if all(isinstance(name, str) for name in names) else []


def _plain(values: Any) -> Any:
    """Turn a pandas table into rows, and each half of `(inputs, labels)` into a plain column."""

    def column(part: Any) -> Any:
        part = part.to_numpy() if hasattr(part, "iloc") else part
        is_plain = isinstance(part, str | tuple | Mapping) or items.is_array(part)
        return [part[n] for n in range(len(part))] if _is_indexed(part) and not is_plain else part

    if hasattr(values, "iloc"):
        return values.to_dict("records") if values.ndim == 2 else values.tolist()
    return tuple(map(column, values)) if type(values) is tuple else values


def _items(values: Any, name: str) -> Iterator[Item]:
    if _is_one_item(values):
        return iter([Item.guessed(values, 0)])
    if _is_indexed(values) and not isinstance(values, list | tuple):
        return (Item(values[n], False, n) for n in range(len(values)))
    if isinstance(values, DataLoader) and values.batch_sampler is not None:
        return (Item(batch, True, n) for n, batch in enumerate(values))
    if not isinstance(values, Iterable):
        raise InputError(
            f"{name} cannot be of the type {type(values).__name__}.",
            "Give a path, a DataLoader, a dataset, a list or a tensor.",
        )
    return (Item.guessed(value, n) for n, value in enumerate(values))


def _batches_of(loader: DataLoader[Any], picks: list[Any], size: int) -> Iterator[Item]:
    """Let a loader like this one load just these rows of the dataset."""
    chunks = [picks[at : at + size] for at in range(0, len(picks), size)]
    batches = DataLoader(
        loader.dataset,
        batch_sampler=chunks,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    for n, batch in enumerate(batches):
        item = Item(batch, True, n)
        # A detector's images stay in a list, which looks like several inputs of one example.
        if not n and size > 1 and item.count != len(chunks[0]):
            yield from _batches_of(loader, picks, 1)
            return
        yield item


def _is_one_item(values: Any) -> bool:
    """Tell whether it is one batch, such as `(inputs, labels)`, and not what `split` returns."""
    if not isinstance(values, tuple):
        return isinstance(values, Mapping) or items.is_array(values) or items.is_file(values)
    if values and all(map(items.is_array, values)):
        return len(values) < 3 or len({(str(v.dtype), *v.shape[1:], v.ndim) for v in values}) > 1
    return Item.guessed(values, 0).is_batch


def _is_indexed(values: Any) -> bool:
    has_both = hasattr(values, "__getitem__") and hasattr(values, "__len__")
    return has_both and not isinstance(values, IterableDataset)


def _is_plain_loader(values: Any) -> bool:
    """Tell whether a loader's batches are nothing but some rows of its dataset, collated."""
    is_plain = isinstance(values, DataLoader) and type(values).__iter__ is DataLoader.__iter__
    return is_plain and bool(values.batch_size) and _is_indexed(values.dataset)


def _spread(indices: Sequence[Any], name: str, seed: int) -> list[Any]:
    """Pick from all over, since the start of a sorted dataset holds only one class."""
    if len(indices) <= MOST_SAMPLES:
        return list(indices)
    context.notice(f"Of {name}, {MOST_SAMPLES} were picked at random. A list is used whole.")
    picks = np.random.default_rng(seed).choice(len(indices), MOST_SAMPLES, replace=False)
    return [indices[n] for n in picks.tolist()]


def _first(found: Iterable[Item], most: int, name: str) -> Iterator[Item]:
    count = 0
    for item in found:
        if count >= most:
            context.notice(f"Of {name}, only the first {count:,} were read. A list is used whole.")
            return
        count += max(item.count, 1)
        yield item
