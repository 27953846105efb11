"""Drives the decoder for some searches at once, until all have ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..data import Array
from ..decoder import Decoder, padded
from ..network import Network
from .searches import Search


def drive(
    searches: Sequence[Search], decoder: Decoder, network: Network, restart_after: int = 0
) -> Iterator[None]:
    """Yield after each token. The decoder may have read the start of the searches' tokens."""
    tokens, mask = (array[:, decoder.length :] for array in _whole(searches))
    while True:
        # The searches write into the scores.
        scores = np.require(decoder.step(tokens, mask), np.float32, "W")
        parents, first = list[int](), 0
        for search in searches:
            if count := len(search.rows):
                parents += [first + row for row in search.advance(scores[first : first + count])]
                first += count
        yield
        if not parents:
            return
        if decoder.length == restart_after:
            decoder, (tokens, mask) = Decoder(network, len(parents)), _whole(searches)
            continue
        if parents != list(range(first)):
            decoder.keep_rows(parents)
        tokens = np.array([row[-1:] for search in searches for row in search.rows])
        mask = np.ones_like(tokens)


def _whole(searches: Sequence[Search]) -> tuple[Array, Array]:
    """Return all tokens of all rows, padded on the left, and their mask."""
    rows = [row[None] for search in searches for row in search.rows]
    return padded(rows, on_the_left=True), padded(list(map(np.ones_like, rows)), on_the_left=True)


def started(decoder: Decoder, start: Sequence[Sequence[int]]) -> Array:
    """Return the start tokens of each row. The decoder picks one where several are allowed."""
    tokens = np.zeros((decoder.rows, 0), np.int64)
    for allowed in start:
        column = np.full(decoder.rows, allowed[0])
        if len(allowed) > 1:
            unread = tokens[:, decoder.length :]
            scores = decoder.step(unread, np.ones_like(unread))
            column = np.take(allowed, scores[:, allowed].argmax(1))
        tokens = np.column_stack([tokens, column])
    return tokens


@dataclass
class Memory:
    """The cache that a conversation keeps from one answer to the next."""

    _decoder: Decoder | None = None
    _tokens: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    def take(self, prompt: Array, restart_after: int) -> Decoder | None:
        """Return the decoder, rewound to the tokens that it shares with the prompt.

        It is gone until `keep`, so an answer that breaks off leaves no half-written cache.
        """
        decoder, self._decoder = self._decoder, None
        # The last token is always read, since it gives the scores of the next.
        shared = min(len(self._tokens), len(prompt) - 1)
        if decoder is None or (decoder.length > restart_after) != (len(prompt) > restart_after):
            return None
        differing = np.flatnonzero(self._tokens[:shared] != prompt[:shared])
        decoder.rewind(int(differing.min(initial=shared)))
        return decoder

    def keep(self, decoder: Decoder, search: Search) -> None:
        self._tokens = search.tokens[: decoder.length]
        if search.rules.step.num_beams > 1:
            # The beam that won may have left the cache long ago, but all start with the prompt.
            decoder.keep_rows([0])
            self._tokens = self._tokens[: search.rules.given]
        self._decoder = decoder
