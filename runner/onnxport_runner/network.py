"""Calls an ONNX file on any number of rows, in batches that it takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .data import Array, Limit
from .errors import BadFile, DoesNotFit

if TYPE_CHECKING:
    from .state import StatePair

DEFAULT_BATCH = 8
_BYTES_PER_CALL = 2**23
"""Larger calls are no faster on a CPU, and need far more memory."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Sequence[int | str | None]


@dataclass(frozen=True)
class AxisRange:
    """The sizes of a dynamic axis for which the file was verified."""

    min: int = 1
    max: int | None = None
    multiple: int = 1

    def allows(self, size: int) -> bool:
        return self.min <= size <= (self.max or size) and size % self.multiple == 0

    def filled(self, size: int) -> int:
        """The smallest allowed size that holds this one."""
        return -(-max(size, self.min) // self.multiple) * self.multiple

    def __str__(self) -> str:
        limits = f"from {self.min} to {self.max}" if self.max else f"from {self.min}"
        return f"{limits} in multiples of {self.multiple}" if self.multiple > 1 else limits


@dataclass(frozen=True)
class Network:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    infer: Callable[[Sequence[Array]], Sequence[Array]]
    ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    batch: int = DEFAULT_BATCH
    """The most rows in one call, where the file leaves that open."""
    threads: int = 1
    """How many it runs on. Between its calls they are free for other work."""
    upstream: Network | None = None
    """The part before it, in a model of several."""
    state: Sequence[StatePair] = ()
    session: Any = None
    """ONNX Runtime's session, if it is in this process. A decoder binds its cache to it."""

    @property
    def has_a_row_for_each_row(self) -> bool:
        """Only then can the results of a call on several files be told apart."""
        first = list(self.inputs[0].shape[:1])
        return first != [None] and all(list(out.shape[:1]) == first for out in self.outputs)

    def with_batch_axis(self) -> Network:
        """For a file that has none: the same file, as one that takes a batch of exactly 1."""
        inputs = [replace(tensor, shape=[1, *tensor.shape]) for tensor in self.inputs]
        return replace(self, inputs=inputs, infer=lambda feed: self.infer([a[0] for a in feed]))

    def rows_per_call(self, row_bytes: int) -> int:
        allowed = self.range_of(self.inputs[0].shape[0])
        wanted = min(self.batch, _BYTES_PER_CALL // max(row_bytes, 1), allowed.max or self.batch)
        return self.filled(max(wanted // allowed.multiple * allowed.multiple, 1))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        results = []
        for feed, count in self.batches(arrays):
            # An output may have several rows for each row of the input.
            results.append(
                [
                    output[: len(output) * count // len(feed[0])] if output.ndim else output
                    for output in self.infer(feed)
                ]
            )
        if len(results) == 1:
            return results[0]
        return [
            np.concatenate(list(map(np.atleast_1d, parts))) for parts in zip(*results, strict=True)
        ]

    def batches(self, arrays: Sequence[Array]) -> Iterator[tuple[list[Array], int]]:
        """Each feed, with the number of its rows that do not just repeat others to fill it."""
        self.require_fit(arrays)
        step = self.rows_per_call(arrays[0][:1].nbytes)
        for start in range(0, len(arrays[0]), step):
            parts = [array[start : start + step] for array in arrays]
            count = len(parts[0])
            if (size := self.filled(count)) > count:
                parts = [part[np.arange(size) % count] for part in parts]
            yield [cast(*pair) for pair in zip(parts, self.inputs, strict=True)], count

    def require_fit(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self.inputs):
            raise BadFile(f"the steps give {len(arrays)} of the {len(self.inputs)} inputs")
        for array, tensor in zip(arrays, self.inputs, strict=True):
            sizes = zip(tensor.shape[1:], array.shape[1:], strict=False)
            unmet = [dim for dim, size in sizes if not self.range_of(dim).allows(size)]
            if unmet or array.ndim != len(tensor.shape):
                raise DoesNotFit(
                    f"the steps give the shape {list(array.shape)}, and "
                    + self.in_words(tensor, unmet)
                )

    def limit_of(self, position: int) -> Limit | None:
        """Return the most values in a row of that input, or None if an axis has no upper end."""
        tensor = self.inputs[position]
        most = math.prod(self.range_of(dim).max or 0 for dim in tensor.shape[1:])
        return Limit(most, self.in_words(tensor, tensor.shape[1:])) if most else None

    def in_words(self, tensor: Tensor, dims: Sequence[int | str | None]) -> str:
        ranges = [f"{dim} {self.range_of(dim)}" for dim in dims if not isinstance(dim, int)]
        return ", with ".join([f"the model takes [{', '.join(map(str, tensor.shape))}]", *ranges])

    def filled(self, count: int) -> int:
        """The smallest batch that holds so many rows."""
        return self.range_of(self.inputs[0].shape[0]).filled(count)

    def range_of(self, dim: int | str | None) -> AxisRange:
        return (
            AxisRange(dim, dim) if isinstance(dim, int) else self.ranges.get(dim or "", AxisRange())
        )


def cast(array: Array, tensor: Tensor) -> Array:
    if np.dtype(tensor.dtype).kind in "iu" and array.dtype.kind == "f":
        array = np.rint(array)
    return np.ascontiguousarray(array, tensor.dtype)
