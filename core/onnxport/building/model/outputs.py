"""Flattens what `forward` returns, and names it."""

from __future__ import annotations

from collections.abc import Sequence, ValuesView
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxport.building.model.arguments import attributes_of, is_named_tuple, items_of, label_of
from onnxport.errors import InputError, did_you_mean

Keys = tuple[str | int, ...]


class Step(NamedTuple):
    """The way from a container to one of its items."""

    container: Any
    key: Any
    position: int


class Leaf(NamedTuple):
    """One value among those that a model returned, and where it stood."""

    value: Any
    path: tuple[Step, ...]
    is_attribute: bool = False
    """It is held by an object that is no dict, dataclass, tuple or list."""

    @property
    def keys(self) -> Keys:
        """The keys that lead to it.

        In a trace a key may be a tensor, and its position stands in.
        """
        return tuple(key if type(key) in (str, int) else position for _, key, position in self.path)

    @property
    def name(self) -> str:
        """Its default name as an output.

        Only for a plain run. Inside a trace, a key that was made from a size is a tensor.
        """
        name = ""
        for container, key, position in self.path:
            if isinstance(container, list | tuple) and not is_named_tuple(container):
                name = name or "output"
            label = label_of(key, position)
            label = label.lstrip("_") if self.is_attribute else label
            name = f"{name}_{label}" if name else label
        return name or "output"


def flatten(value: Any) -> list[Leaf]:
    """Return the leaves of what a model returned.

    The tensors in caches and other objects come last. Thus the position of every other output does
    not depend on how many of them such an object holds.
    """
    leaves = _leaves(value, ())
    attributes = [leaf for leaf in leaves if leaf.is_attribute]
    return [leaf for leaf in leaves if not leaf.is_attribute] + attributes


def _leaves(value: Any, path: tuple[Step, ...]) -> list[Leaf]:
    if value is None:
        return []
    if isinstance(value, torch.Tensor):
        return [Leaf(_as_output(value), path)]
    if isinstance(value, bool | int | float | np.ndarray | np.number):
        return [Leaf(torch.as_tensor(value), path)]
    if (items := items_of(value)) is None:
        if isinstance(value, GeneratorType | ValuesView | map):
            value = list(value)
        return _tensors_held(value, path, set()) or [Leaf(value, path)]
    return [
        leaf
        for position, (key, item) in enumerate(items)
        for leaf in _leaves(item, (*path, Step(value, key, position)))
    ]


def _tensors_held(value: Any, path: tuple[Step, ...], seen: set[int]) -> list[Leaf]:
    """Return the tensors inside an object. Its numbers are only settings and counters."""
    is_tensor = isinstance(value, torch.Tensor)
    # Objects may refer to each other, and often keep a tensor under a private name as well.
    if id(value) in seen and (not is_tensor or _is_private(path[-1].key)):
        return []
    seen.add(id(value))
    if is_tensor:
        is_dense = value.layout == torch.strided
        return [Leaf(_as_output(value), path, is_attribute=True)] if is_dense else []
    return [
        leaf
        for position, (key, item) in enumerate(items_of(value) or attributes_of(value))
        for leaf in _tensors_held(item, (*path, Step(value, key, position)), seen)
    ]


def _is_private(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("_")


def _as_output(value: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def tensors_among(leaves: Sequence[Leaf]) -> list[torch.Tensor]:
    return [leaf.value for leaf in leaves if isinstance(leaf.value, torch.Tensor)]


def keys_of(leaves: Sequence[Leaf]) -> list[Keys]:
    return [leaf.keys for leaf in leaves if isinstance(leaf.value, torch.Tensor)]


def choose(
    tensors: Sequence[Leaf],
    given: Sequence[str],
    keep: Sequence[str],
    renamed: Sequence[str],
    taken: Sequence[str],
) -> dict[int, str]:
    """Choose the file's outputs, and return their names by their positions.

    The plugin's `given` names replace those of the first `tensors`. `keep` and `renamed` come from
    the user. `taken` are the names of the inputs.
    """
    natural = [leaf.name for leaf in tensors]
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
    # Nobody has to name the dozens of tensors in a cache.
    attributes = [name for position, name in chosen.items() if tensors[position].is_attribute]
    if not keep and len(renamed) + len(attributes) == len(chosen):
        renamed = [*renamed, *attributes]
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
