"""Calls a decoder token after token, and hands its cache from each call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .cache import cache_for
from .data import Array
from .errors import BadModel, DoesNotFit
from .network import Network, Tensor, cast

_PRESENT = "present."
_PAST, _HUB_PAST = "past.", "past_key_values."
"""With the second, `attention_mask` covers the cache too, and there are logits for every token."""


def first_feed(network: Network, tokens: Array, mask: Array) -> dict[str, Array]:
    """Return the inputs of a causal decoder's first call, by name."""
    decoder = Decoder(network, len(tokens))
    return decoder._feed(tokens, mask) | decoder._cache.arrays()


class Decoder:
    """Some texts in the making, one in each row."""

    def __init__(self, network: Network, rows: int) -> None:
        self._network = network
        self._mask = np.zeros((rows, 0), np.int64)
        self._encoded: dict[str, Array] = {}
        self._sources = list(range(rows))
        self._past = [t for t in network.inputs if t.name.startswith((_PAST, _HUB_PAST))]
        self._has_whole_mask = any(tensor.name.startswith(_HUB_PAST) for tensor in self._past)
        successors = {t.name: _PRESENT + t.name.partition(".")[2] for t in self._past}
        self._others = replace(network, inputs=[t for t in network.inputs if t not in self._past])
        self._cache = cache_for(network, successors)
        self._cache.load({tensor.name: _empty(tensor, rows) for tensor in self._past})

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
        tensors, known = self._others.inputs, self._feed(tokens, mask)
        if unknown := [tensor.name for tensor in tensors if tensor.name not in known]:
            raise BadModel(f"The step generate does not know the decoder's input {unknown[0]}.")
        feed = {tensor.name: cast(known[tensor.name], tensor) for tensor in tensors}
        self._others.require_fit(list(feed.values()))
        self._require_fitting_cache()
        scores = self._cache.call(feed, tokens.shape[1])
        self._mask = np.column_stack([self._mask, mask])
        return scores[:, -1] if scores.ndim == 3 else scores

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in this order. One may be named several times, as beams need."""
        if (rows := list(rows)) != list(range(self.rows)):
            self._mask = self._mask[rows]
            # Beams of one input change places on nearly every step, and share what was encoded.
            if (sources := [self._sources[row] for row in rows]) != self._sources:
                self._encoded = {name: array[rows] for name, array in self._encoded.items()}
                self._sources = sources
            self._cache.load({name: array[rows] for name, array in self._cache.arrays().items()})

    def rewind(self, length: int) -> None:
        """Forget all but the first tokens. A recurrent state cannot, and forgets them all."""
        if length >= self.length:
            return
        if all(map(_grows, self._past)):
            self._cache.load({name: a[:, :, :length] for name, a in self._cache.arrays().items()})
        else:
            length = 0
            self._cache.load({tensor.name: _empty(tensor, self.rows) for tensor in self._past})
        self._mask = self._mask[:, :length]

    def _feed(self, tokens: Array, mask: Array) -> dict[str, Array]:
        """Return all that the next call may take beside the cache, by name."""
        whole = np.column_stack([self._mask, mask])
        own = {
            "attention_mask": whole if self._has_whole_mask else mask,
            "past_mask": self._mask,
            "position_ids": (whole.cumsum(1) - 1)[:, self.length :] * mask,
        }
        return own | self._encoded | {self._network.inputs[0].name: tokens}

    def _require_fitting_cache(self) -> None:
        for tensor in self._past[:1]:
            lengths = tensor.shape[2:3] if len(tensor.shape) == 4 else ()
            if lengths and not self._network.range_of(lengths[0]).allows(self.length):
                takes = self._network.in_words(tensor, lengths)
                raise DoesNotFit(f"the cache has {self.length} tokens, and {takes}")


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
