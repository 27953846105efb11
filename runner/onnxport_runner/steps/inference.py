"""The steps that call the network."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from ..data import Array, Data, Limit, require_room
from ..errors import BadFile
from ..network import Network
from ..settings import Between
from ..step import Index, Role, Side, SideOrNone, Step
from .masks import one_hot

_MAX_WINDOWS = 2**20
_LOWEST_WEIGHT = 1e-3

InputName = Literal["values", "valid_width", "attention_mask", "token_type_ids"]


def feed_of(data: Data, names: Sequence[InputName]) -> list[Array]:
    widths = np.full(len(data.values), data.input_size[0] - data.padded_columns)
    known = {"values": data.values, "valid_width": widths, **data.beside}
    return [known[name] for name in names]


def set_token_rows(data: Data, rows: Sequence[Any]) -> None:
    """Make the values of rows that have `ids` and `type_ids`. Short ones are filled with zeros."""
    lengths = np.array([len(row.ids) for row in rows])
    require_room((len(rows), lengths.max()))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, types = np.zeros((2, *mask.shape), np.int64)
    ids[mask] = np.concatenate([row.ids for row in rows])
    types[mask] = np.concatenate([row.type_ids for row in rows])
    data.values = ids
    data.beside = {"attention_mask": mask.astype(np.int64), "token_type_ids": types}


def is_padded(data: Data) -> bool:
    return "attention_mask" in data.beside and not data.beside["attention_mask"].all()


@dataclass(frozen=True, kw_only=True)
class Inference(Step):
    role: ClassVar[Role] = "infer"

    output: Index = 0
    """The position of the output that the next step gets."""

    def infer(self, data: Data, network: Network) -> None:
        raise NotImplementedError

    def adapted(self, network: Network) -> Network:
        """The network as one whose first axis counts this step's rows."""
        return network

    def limit_for(self, network: Network) -> Limit | None:
        """Return the limit on this step's input that follows from the network's axes."""
        return None

    def some_rows(self, data: Data, count: int) -> list[Array]:
        """The network's inputs with up to `count` of the rows that `infer` would send."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Run(Inference):
    """Runs the network on all rows."""

    kind: ClassVar[str] = "run"

    inputs: list[InputName] = field(default_factory=lambda: ["values"])
    has_batch_axis: bool = True

    def adapted(self, network: Network) -> Network:
        return network if self.has_batch_axis else network.with_batch_axis()

    def limit_for(self, network: Network) -> Limit | None:
        return self.adapted(network).limit_of(0) if self.inputs[:1] == ["values"] else None

    def infer(self, data: Data, network: Network) -> None:
        call, feed = self.adapted(network), self.feed(data)
        results = _without_padding(call, feed, data) if is_padded(data) else call(feed)
        self.accept(data, results, network)

    def feed(self, data: Data) -> list[Array]:
        return feed_of(data, self.inputs)

    def accept(self, data: Data, results: Sequence[Array], network: Network) -> None:
        data.outputs = {out.name: r for out, r in zip(network.outputs, results, strict=True)}
        data.values = results[self.output]

    def some_rows(self, data: Data, count: int) -> list[Array]:
        feed = self.feed(data)
        if is_padded(data):
            feed = [array[data.beside["attention_mask"].all(1)] for array in feed]
        return [array[_spread(len(array), count)] for array in feed]


def _without_padding(network: Network, feed: Sequence[Array], data: Data) -> list[Array]:
    """Run the rows of each length by themselves, and fill up short results with zeros.

    Some models read their last token or convolve over the tokens, and padding would change that.
    """
    lengths, results = data.beside["attention_mask"].sum(1), list[Array]()
    for length in np.unique(lengths)[::-1]:
        rows = lengths == length
        outputs = network([array[rows, :length] for array in feed])
        results = results or [np.zeros((len(rows), *out.shape[1:]), out.dtype) for out in outputs]
        for result, output in zip(results, outputs, strict=True):
            result[(rows, *map(slice, output.shape[1:]))] = output
    return results


@dataclass(frozen=True, kw_only=True)
class SlidingWindow(Inference):
    """Runs the network on overlapping windows of the grid, and blends its results."""

    kind: ClassVar[str] = "sliding_window"

    size: list[SideOrNone]
    overlap: list[Annotated[float, Between(0, 0.99)]] = field(default_factory=lambda: [0.25])
    blend: Literal["constant", "gaussian"] = "constant"
    sigma: list[Annotated[float, Between(1e-3, 1e3)]] = field(default_factory=lambda: [0.125])
    padding: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    pad_value: float = 0.0
    slice_axis: Literal[0, 1, 2] | None = None
    """For a 2D network on a volume: the spatial axis along which a window is one slice thick."""
    classes: Side | None = None
    """For a network that returns labels: their number. The windows then vote."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.size) <= 3 or math.prod(self.size) > 2**30:
            raise ValueError(f"has the absurd size {self.size[:8]}")

    def infer(self, data: Data, network: Network) -> None:
        grid, inner, windows = self._windows(data.values[0])
        weights = self._weights(grid[windows[0]].shape[1:])
        total, weight_sum = np.empty(0, np.float32), np.zeros(grid.shape[1:], np.float32)
        step = network.rows_per_call(grid[windows[0]].nbytes)
        for start in range(0, len(windows), step):
            batch = windows[start : start + step]
            results = self._results(network([self._rows(grid, batch)])[self.output], weights.shape)
            if not total.size:
                require_room((results.shape[1], *weight_sum.shape))
                total = np.zeros((results.shape[1], *weight_sum.shape), np.float32)
            for window, result in zip(batch, results, strict=True):
                total[window] += result * weights if self.blend == "gaussian" else result
                weight_sum[window] += weights
        total /= weight_sum
        data.values = total[inner][None]
        data.outputs = {network.outputs[self.output].name: data.values}

    def some_rows(self, data: Data, count: int) -> list[Array]:
        grid, _, windows = self._windows(data.values[0])
        return [self._rows(grid, [windows[index] for index in _spread(len(windows), count)])]

    def _windows(self, grid: Array) -> tuple[Array, Any, list[Any]]:
        """The grid padded to hold a window, the index of its old part, and that of each window."""
        old = grid.shape[1:]
        size = [wanted or own for wanted, own in zip(self.size, old, strict=True)]
        lacks = [max(wanted - own, 0) for wanted, own in zip(size, old, strict=True)]
        if any(lacks):
            require_room((len(grid), *np.add(old, lacks)))
            fill: Any = {"constant_values": self.pad_value} if self.padding == "constant" else {}
            borders = [(lack // 2, lack - lack // 2) for lack in (0, *lacks)]
            grid = np.pad(grid, borders, self.padding, **fill)
        inner = [slice(lack // 2, lack // 2 + own) for lack, own in zip(lacks, old, strict=True)]

        along_axes = []
        overlaps = np.broadcast_to(self.overlap, len(size))
        for length, window, overlap in zip(grid.shape[1:], size, overlaps, strict=True):
            stride, last = max(int(window * (1 - overlap)), 1), length - window
            along_axes.append([slice(n, n + window) for n in (*range(0, last, stride), last)])
        if (count := math.prod(map(len, along_axes))) > _MAX_WINDOWS:
            raise BadFile(f"it would take {count:,} windows, and the limit is {_MAX_WINDOWS:,}")
        return grid, (..., *inner), list(itertools.product([...], *along_axes))

    def _rows(self, grid: Array, windows: Sequence[Any]) -> Array:
        rows = np.stack([grid[window] for window in windows])
        return rows if self.slice_axis is None else rows.squeeze(self.slice_axis + 2)

    def _results(self, output: Array, size: tuple[int, ...]) -> Array:
        if self.slice_axis is not None:
            output = np.expand_dims(output, self.slice_axis + 2)
        if output.shape[2:] != size:
            raise BadFile(f"a window of {list(size)} gives a result of {list(output.shape[2:])}")
        return one_hot(output, self.classes) if self.classes else output

    def _weights(self, size: tuple[int, ...]) -> Array:
        if self.blend == "constant":
            return np.ones(size, np.float32)
        bells = [
            np.exp(-((np.arange(length) - (length - 1) / 2) ** 2) / (2 * (sigma * length) ** 2))
            for length, sigma in zip(size, np.broadcast_to(self.sigma, len(size)), strict=True)
        ]
        return reduce(np.multiply.outer, bells).clip(_LOWEST_WEIGHT).astype(np.float32)


def _spread(length: int, count: int) -> Array:
    """The middle of each of `count` equal parts."""
    return np.unique((2 * np.arange(count) + 1) * length // (2 * count))
