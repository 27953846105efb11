"""Calls a decoder token after token, and hands its cache from each call to the next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .data import Array
from .errors import BadModel
from .network import Network, Tensor, cast

_PRESENT = "present."
_PAST, _HUB_PAST = "past.", "past_key_values."
"""With the second, `attention_mask` covers the cache too, and there are logits for every token."""


def first_feed(network: Network, tokens: Array, mask: Array) -> dict[str, Array]:
    """Return the inputs of a causal decoder's first call, by name."""
    return Decoder(network, len(tokens)).feed(tokens, mask)


class Decoder:
    """Some texts in the making, one in each row."""

    def __init__(self, network: Network, rows: int) -> None:
        self._network = network
        self._mask = np.zeros((rows, 0), np.int64)
        self._encoded: dict[str, Array] = {}
        self._past = [t for t in network.inputs if t.name.startswith((_PAST, _HUB_PAST))]
        self._cache = {tensor.name: _empty(tensor, rows) for tensor in self._past}
        self._prefix = _HUB_PAST if any(n.startswith(_HUB_PAST) for n in self._cache) else _PAST

    @property
    def rows(self) -> int:
        return len(self._mask)

    @property
    def length(self) -> int:
        """How many tokens of each row it has read, padding included."""
        return self._mask.shape[1]

    def encode(self, feeds: Sequence[Sequence[Array]]) -> None:
        """Run the encoder, on one feed for each row."""
        if (encoder := self._network.upstream) is None:
            raise BadModel("This decoder needs its encoder. Name the folder that holds both.")
        feed = [padded(parts, on_the_left=False) for parts in zip(*feeds, strict=True)]
        tensors, arrays = (*encoder.inputs, *encoder.outputs), (*feed, *encoder(feed))
        self._encoded = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}

    def step(self, tokens: Array, mask: Array) -> Array:
        """Read more tokens, and return the scores of the next one, as [rows, vocabulary]."""
        network, known = self._network, self.feed(tokens, mask)
        if unknown := [tensor.name for tensor in network.inputs if tensor.name not in known]:
            raise BadModel(f"The step generate does not know the decoder's input {unknown[0]}.")
        feed = [cast(known[tensor.name], tensor) for tensor in network.inputs]
        network.require_fit(feed)
        scores, *others = network.infer(feed)
        for tensor, values in zip(network.outputs[1:], others, strict=True):
            self._cache[tensor.name.replace(_PRESENT, self._prefix, 1)] = values
        self._mask = np.column_stack([self._mask, mask])
        return scores[:, -1] if scores.ndim == 3 else scores

    def feed(self, tokens: Array, mask: Array) -> dict[str, Array]:
        """Return all that the next call may take, by name."""
        whole = np.column_stack([self._mask, mask])
        own = {
            "attention_mask": whole if self._prefix == _HUB_PAST else mask,
            "past_mask": self._mask,
            "position_ids": (whole.cumsum(1) - 1)[:, self.length :] * mask,
        }
        return own | self._encoded | self._cache | {self._network.inputs[0].name: tokens}

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in this order. One may be named several times, as beams need."""
        self._mask = self._mask[list(rows)]
        self._encoded = {name: array[list(rows)] for name, array in self._encoded.items()}
        self._cache = {name: array[list(rows)] for name, array in self._cache.items()}

    def rewind(self, length: int) -> None:
        """Forget all but the first tokens. A recurrent state cannot, and forgets them all."""
        if length >= self.length:
            return
        if all(map(_grows, self._past)):
            self._cache = {name: array[:, :, :length] for name, array in self._cache.items()}
        else:
            self._cache, length = {t.name: _empty(t, self.rows) for t in self._past}, 0
        self._mask = self._mask[:, :length]


def _grows(tensor: Tensor) -> bool:
    """Tell keys and values, which are [batch, heads, tokens, features], from a recurrent state."""
    return len(tensor.shape) == 4 and not isinstance(tensor.shape[2], int)


def _empty(tensor: Tensor, rows: int) -> Array:
    sizes = [size if isinstance(size, int) else 0 for size in tensor.shape[1:]]
    return np.zeros((rows, *sizes), tensor.dtype)


def padded(rows: Sequence[Array], on_the_left: bool) -> Array:
    """Join arrays along the first axis, with zeros that even out the last."""
    longest, filled = max(row.shape[-1] for row in rows), []
    for row in rows:
        lack = longest - row.shape[-1]
        filled.append(
            np.pad(row, [(0, 0)] * (row.ndim - 1) + [(lack, 0) if on_the_left else (0, lack)])
        )
    return np.concatenate(filled)
