"""Builds a module of the corpus, and finds the sizes and values that it takes."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from paritybench_corpus import Entry, load
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

REPEATS = 4
VALUES: dict[str, tuple[Callable[[Sequence[int]], Tensor], tuple[int, int] | None]] = {
    "uniform values": (torch.rand, None),
    "normal values": (torch.randn, (0, 1)),
    "wide values": (lambda shape: torch.randn(shape) * 5, (1, 3)),
}
"""How floats are drawn, and the range of integers, which otherwise keep the example's value."""

Arrays = list[np.ndarray]
Places = list[tuple[int, int]]
"""Where an axis is: the index of each input that has it, and the position in that input's shape."""


class Unusable(Exception):
    """No file of this module could be judged, so it is left out of the sample."""


class Case(nn.Module):
    """The module behind flat tensors, so that the exporters all get the same signature."""

    def __init__(self, module: nn.Module, arguments: Any, keywords: Any) -> None:
        super().__init__()
        self.module = module
        leaves, self.structure = tree_flatten((list(arguments), keywords))
        self.slots = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        self.example = [leaves[slot].numpy(force=True) for slot in self.slots]
        self.constants = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.names = [f"input_{index}" for index in range(len(self.slots))]
        # A size is a number here and a tensor in a trace, so the outputs are chosen by position.
        results = self.all_results(as_tensors(self.example))
        self.kept = [index for index, leaf in enumerate(results) if torch.is_tensor(leaf)]
        self.result_count = len(results)

    def all_results(self, tensors: Sequence[Tensor]) -> list[Any]:
        leaves = list(self.constants)
        for index, slot in enumerate(self.slots):
            leaves[slot] = tensors[index]
        arguments, keywords = tree_unflatten(leaves, self.structure)
        return tree_leaves(self.module(*arguments, **keywords))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.all_results(tensors)
        if len(results) != self.result_count:
            raise ValueError("An ONNX file has a fixed number of outputs.")
        outputs = [results[index] for index in self.kept]
        return tuple(torch.view_as_real(t) if t.is_complex() else t for t in outputs)

    def answer(self, inputs: Arrays) -> Arrays | None:
        """None if the module does not take these inputs: it raises, or gives NaN or infinity."""
        try:
            outputs = [tensor.numpy(force=True).copy() for tensor in self(*as_tensors(inputs))]
        except Exception:
            return None
        return outputs if all(np.isfinite(output).all() for output in outputs) else None


@dataclass(frozen=True)
class Trial:
    label: str
    inputs: Arrays
    outputs: Arrays


@dataclass(frozen=True)
class Survey:
    axes: dict[str, Places]
    """The axes that every exporter is asked to leave free."""
    trials: list[Trial]


def as_tensors(arrays: Arrays) -> tuple[Tensor, ...]:
    """Copies, since a module may write into its inputs."""
    return tuple(torch.from_numpy(array.copy()) for array in arrays)


def build(entry: Entry) -> Case:
    _seed(0)
    kind, constructor_arguments, forward_arguments = load(entry)
    # This fills uninitialized weights with NaN, so they do not pass for numbers by chance.
    torch.use_deterministic_algorithms(True, warn_only=True)
    arguments, keywords = constructor_arguments()
    module = kind(*arguments, **keywords)
    torch.use_deterministic_algorithms(False)
    module.eval()
    case = Case(module, *forward_arguments())
    case.training = False
    if not case.slots or not case.kept:
        raise Unusable("it takes or returns no tensor")
    return case


def survey(case: Case) -> Survey:
    """Runs the module on all that a file will be judged on. It may change the module's state."""
    _seed(1)
    if (expected := case.answer(case.example)) is None:
        raise Unusable("it gives no finite result on its example")
    trials = [Trial("the example", case.example, expected)]
    for _ in range(REPEATS):
        _require_repeat(case, trials[0])
    for values in VALUES:
        trials += _trial(case, {}, {}, values)

    axes: dict[str, Places] = {}
    taken: dict[str, list[int]] = {}
    for name, (size, places) in _candidate_axes(case.example).items():
        if name == "side" and axes.keys() & {"height", "width"}:
            continue
        tried = {n: _trial(case, {name: places}, {name: n}) for n in _other_sizes(name, size)}
        sizes = [other for other, found in tried.items() if found]
        # Broadcasting lets a size of 1 through many an axis that is fixed.
        if any(other > 1 for other in sizes):
            axes[name], taken[name] = places, sizes
            trials += [trial for found in tried.values() for trial in found]
    for turn in range(3 if len(axes) > 1 else 0):
        # Each axis is at another place in its list, so that height and width differ.
        together = {
            name: sizes[(turn + shift) % len(sizes)]
            for shift, (name, sizes) in enumerate(taken.items())
        }
        trials += _trial(case, axes, together)
    _require_repeat(case, trials[0])
    return Survey(axes, trials)


def _seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def _require_repeat(case: Case, trial: Trial) -> None:
    again = case.answer(trial.inputs)
    if again is None or not all(map(np.array_equal, again, trial.outputs)):
        raise Unusable("it is random or keeps state")


def _candidate_axes(example: Arrays) -> dict[str, tuple[int, Places]]:
    """Inputs share an axis if they have the same size there as the first input that has it."""
    found: dict[str, tuple[int, Places]] = {}
    for name, position, lowest_rank in (("batch", 0, 1), ("height", -2, 3), ("width", -1, 3)):
        sizes = {
            (index, position % array.ndim): array.shape[position]
            for index, array in enumerate(example)
            if array.ndim >= lowest_rank
        }
        # `torch.export` cannot free an axis whose example has the size 1.
        if (first := next(iter(sizes.values()), 0)) > 1:
            found[name] = first, [place for place, size in sizes.items() if size == first]
    if "height" in found and "width" in found and found["height"][0] == found["width"][0]:
        # For modules that take only squares.
        found["side"] = found["height"][0], found["height"][1] + found["width"][1]
    return found


def _other_sizes(name: str, size: int) -> list[int]:
    if name == "batch":
        others = [size + 3, 1, 2, 2 * size]
    else:
        others = [size + 1, size * 3 // 2, 2 * size, size // 2, size - 1]
        others += [13, 32] if size < 13 else []
    return [other for other in dict.fromkeys(others) if other != size]


def _trial(
    case: Case, axes: dict[str, Places], sizes: dict[str, int], values: str = "uniform values"
) -> list[Trial]:
    """One trial, or none if the module does not take its inputs."""
    shapes = [list(array.shape) for array in case.example]
    for name, size in sizes.items():
        for index, position in axes[name]:
            shapes[index][position] = size
    inputs = list(_draw(case.example, shapes, values))
    label = ", ".join(f"{name}={size}" for name, size in sizes.items()) or values
    outputs = case.answer(inputs)
    return [] if outputs is None else [Trial(label, inputs, outputs)]


def _draw(example: Arrays, shapes: list[list[int]], values: str) -> Iterator[np.ndarray]:
    floats, integers = VALUES[values]
    for array, shape in zip(example, shapes, strict=True):
        if array.dtype.kind == "f":
            yield floats(shape).numpy().astype(array.dtype)
        elif integers:
            yield torch.randint(integers[0], integers[1] + 1, shape).numpy().astype(array.dtype)
        else:
            yield np.resize(array, shape)
