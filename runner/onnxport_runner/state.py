"""The state of a file: pairs of an input and an output, and what carries it from call to call."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .data import Array, require_room
from .errors import BadFile
from .network import Network


@dataclass(frozen=True)
class StatePair:
    """An input that takes what an output gave on the call before."""

    input: str
    output: str
    shape: list[int | str]
    """Of the first call's array. A name counts as 1: from the second call on, that axis has the
    size of the other inputs' axis of this name, which must then stay the same."""
    data: str = ""
    """Its little-endian bytes in base64. Empty for zeros."""

    def initial(self, dtype: str) -> Array:
        require_room(shape := [1 if isinstance(dim, str) else dim for dim in self.shape])
        values = np.zeros(shape, dtype)
        if self.data:
            given = np.frombuffer(base64.b64decode(self.data), values.dtype.newbyteorder("<"))
            values[...] = given.reshape(shape)
        return values


def encoded(values: Array) -> str:
    """Return the `data` of a pair."""
    raw = values.astype(values.dtype.newbyteorder("<")).tobytes()
    return base64.b64encode(raw).decode() if raw.strip(b"\0") else ""


class Carrier:
    """Calls a file, and hands its state from each call to the next."""

    def __init__(self, whole: Network) -> None:
        self._whole, pairs = whole, whole.state
        inputs, outputs = ([t.name for t in side] for side in (whole.inputs, whole.outputs))
        self._links = [(inputs.index(p.input), outputs.index(p.output)) for p in pairs]
        self._given = [i for i in range(len(inputs)) if i not in dict(self._links)]
        self._kept = [i for i in range(len(outputs)) if i not in dict(self._links).values()]
        named = {dim for pair in pairs for dim in pair.shape if isinstance(dim, str)}
        self._held = [
            (dim, number, position)
            for number, index in enumerate(self._given)
            for position, dim in enumerate(whole.inputs[index].shape)
            if isinstance(dim, str) and dim in named
        ]
        self.network = replace(
            whole,
            inputs=[whole.inputs[index] for index in self._given],
            outputs=[whole.outputs[index] for index in self._kept],
            infer=self._infer,
            state=(),
        )
        """The file without the inputs and outputs of its state."""
        self.reset()

    def reset(self) -> None:
        self.state: Sequence[Array] | None = None
        self._sizes: dict[str, int] = {}

    def initial(self) -> list[Array]:
        dtypes = (self._whole.inputs[index].dtype for index, _ in self._links)
        pairs = zip(self._whole.state, dtypes, strict=True)
        return [pair.initial(dtype) for pair, dtype in pairs]

    def _infer(self, feed: Sequence[Array]) -> list[Array]:
        sizes = {name: feed[number].shape[position] for name, number, position in self._held}
        if self.state is not None and sizes != self._sizes:
            name = next(name for name in sizes if sizes[name] != self._sizes[name])
            raise BadFile(
                f"The stream began with {name}={self._sizes[name]}, and cannot go on with "
                f"{sizes[name]}. Call reset() first."
            )
        state = self.initial() if self.state is None else self.state
        arrays = dict(zip(self._given, feed, strict=True))
        arrays.update(zip((index for index, _ in self._links), state, strict=True))
        outputs = self._whole.infer([arrays[index] for index in range(len(arrays))])
        self.state, self._sizes = [outputs[index] for _, index in self._links], sizes
        return [outputs[index] for index in self._kept]


def on_first_calls(whole: Network) -> Network:
    """Return the file as one that starts from the initial state on every call."""
    if not whole.state:
        return whole

    def infer(feed: Sequence[Array]) -> Sequence[Array]:
        return Carrier(whole).network.infer(feed)

    # A call of the session itself would lack the state.
    return replace(Carrier(whole).network, infer=infer, session=None)


def read_pairs(entries: Any, network: Network) -> list[StatePair]:
    """Read the `state` of a record, which anyone can edit. Raises `ValueError` and its like."""
    pairs = [StatePair(e["input"], e["output"], list(e["shape"]), e["data"]) for e in entries]
    Carrier(replace(network, state=pairs)).initial()
    return pairs
