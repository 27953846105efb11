"""Works along one axis of a tensor, whose length may differ from input to input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.table import Target


def example_length(tensor: Tensor, dim: int) -> int | None:
    """Return an axis's length in this run, or None where `torch.export` keeps it symbolic."""
    with untraced():
        length = tensor.shape[dim]
    return int(length) if isinstance(length, int) else None


def fixed_length(target: Target, tensor: Tensor, dim: int) -> int | None:
    """Return the length if it is the same for every input, or else None.

    `torch.export` knows. A trace does not, so there it is a guess: a graph that is only right at
    that length has to take the tensor through `pinned`.
    """
    may_vary = (
        not target.only_batch_varies
        or dim % tensor.ndim == 0
        or target.selections.may_be_empty(tensor)
    )
    return None if target.exporter == "torchscript" and may_vary else example_length(tensor, dim)


def pinned(tensor: Tensor, *dims: int) -> Tensor:
    """Return the same tensor, in a graph that fails if one of these axes has another length."""
    shape: list[Any] = list(tensor.shape)
    for dim in dims:
        shape[dim] = example_length(tensor, dim)
    return tensor.reshape(shape)


def positions(tensor: Tensor, dim: int) -> Tensor:
    """Return each element's position along the axis, in a shape that broadcasts with it."""
    trailing = [1] * (tensor.ndim - 1 - dim % tensor.ndim)
    return torch.arange(tensor.size(dim)).reshape(-1, *trailing)


def last_marked(marks: Tensor, dim: int) -> Tensor:
    """Return for each element, the position of the last mark up to it.

    The first element is marked.
    """
    numbers = marks.long().cumsum(dim)
    everywhere = positions(marks, dim).expand_as(marks)
    # The position of the n-th mark goes to place n, and all others to place 0, which nobody reads.
    places = torch.zeros_like(torch.cat([numbers.narrow(dim, 0, 1), numbers], dim))
    return places.scatter(dim, numbers * marks.long(), everywhere).gather(dim, numbers)


def previous(tensor: Tensor, dim: int) -> Tensor:
    """Return each element's predecessor. The first element stands for its own."""
    return tensor.index_select(dim, step_back(tensor, dim))


def step_back(tensor: Tensor, dim: int) -> Tensor:
    """Return 0, 0, 1, 2 and so on, as long as the axis."""
    index = torch.arange(tensor.size(dim))
    return index - index.sign()
