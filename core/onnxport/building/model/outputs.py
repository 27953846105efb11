"""Flattens what `forward` returns, and names it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxport.errors import InputError, did_you_mean


def flatten(value: Any, path: str = "") -> list[tuple[str, Any]]:
    """The leaves of nested tuples, dicts and dataclasses, each named after its place."""
    items: list[tuple[Any, Any]]
    if value is None:
        return []
    if isinstance(value, torch.Tensor):
        return [
            (
                path or "output",
                torch.view_as_real(value.resolve_conj()) if value.is_complex() else value,
            )
        ]
    if isinstance(value, bool | int | float | np.ndarray | np.number):
        return [(path or "output", torch.as_tensor(value))]
    if isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = list(zip(value._fields, value))  # noqa: B905 (dynamo cannot trace `strict`)
    elif isinstance(value, list | tuple):
        items, path = list(enumerate(value)), path or "output"
    else:
        return [(path or "output", value)]
    return [
        leaf for key, item in items for leaf in flatten(item, f"{path}_{key}" if path else f"{key}")
    ]


def choose(
    natural: Sequence[str],
    given: Sequence[str],
    keep: Sequence[str],
    renamed: Sequence[str],
    taken: Sequence[str],
) -> dict[int, str]:
    """The outputs that the file gets: their positions and names.

    `natural` are the names that `flatten` derived, which the plugin's `given` names replace. `keep`
    and `renamed` come from the user. `taken` are the names of the inputs.
    """
    if len(given) > len(natural):
        raise InputError(f"{len(given)} outputs are named, and the model has {len(natural)}.")
    names: list[str] = []
    for name in [*given, *natural[len(given) :]]:
        while name in taken or name in names:
            name += "_out"
        names.append(name)
    positions = [_position(word, names) for word in keep] or list(range(len(names)))
    chosen = {position: names[position] for position in positions}
    if not renamed:
        return chosen
    if not len(renamed) == len(set(renamed) - set(taken)) == len(chosen):
        raise InputError(
            f"--output-names needs one name for each of: {', '.join(chosen.values())}.",
            "The names must differ from each other and from those of the inputs.",
        )
    return dict(zip(chosen, renamed, strict=True))


def _position(word: str, names: list[str]) -> int:
    if word in names:
        return names.index(word)
    if word.isdecimal() and int(word) < len(names):
        return int(word)
    raise InputError(
        f"--outputs {word} names no output.",
        f"{did_you_mean(word, names)}The outputs are: {', '.join(names)}.",
    )
