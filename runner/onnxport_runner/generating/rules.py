"""Bans, forces and penalizes tokens, by the settings of `generate` and the text so far."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from ..data import Array, Data
from ..errors import BadFile

if TYPE_CHECKING:
    from ..steps.generation import Generate

_MARGIN_TOKENS = 4
"""Before a stop string. They complete a first character, and keep a space from being dropped."""


class Rules:
    """The rules for one text, which has `given` tokens and may get `count` new ones."""

    def __init__(self, step: Generate, data: Data, given: int, count: int) -> None:
        if step.stop_strings and data.detokenizer is None:
            raise BadFile("stop strings need a tokenizer, and the file has none")
        self.step, self.data, self.given, self.count = step, data, given, count
        self._suppress = np.array(step.suppress, np.int64)
        self._endings = defaultdict[tuple[int, ...], list[int]](list)
        for words in filter(None, step.bad_words):
            self._endings[tuple(words[:-1])].append(words[-1])
        self._lengths = {len(start) for start in self._endings}
        self._source = data.values[0] if step.start and data.values.dtype == np.int64 else None
        self._tail = max((len(s.encode()) for s in step.stop_strings), default=0) + _MARGIN_TOKENS

    def apply(self, scores: Array, tokens: Array) -> None:
        """Change the scores of the token after `tokens`, in place."""
        step, made = self.step, len(tokens) - self.given
        if (penalty := step.repetition_penalty) != 1:
            seen = tokens[tokens < len(scores)]
            own = scores[seen]
            scores[seen] = np.where(own < 0, own * penalty, own / penalty)
        if step.no_repeat_ngram_size:
            _ban(scores, _followers(tokens, tokens, step.no_repeat_ngram_size))
        if step.encoder_no_repeat_ngram_size and self._source is not None:
            _ban(scores, _followers(self._source, tokens, step.encoder_no_repeat_ngram_size))
        for length in self._lengths:
            _ban(scores, self._endings.get(tuple(tokens[len(tokens) - length :].tolist()), []))
        _ban(scores, self._suppress)
        first = step.force_first if self.given == 1 else None
        if made == (0 if first is None else 1):
            _ban(scores, step.suppress_first)
        if made < step.min_new_tokens or len(tokens) < step.min_total:
            _ban(scores, step.stop)
        for token, place in ((first, 0), (step.force_last, self.count - 1)):
            if token is not None and made == place:
                scores[:] = -np.inf
                scores[token] = 0

    def has_stopped(self, tokens: Array) -> bool:
        """Tell whether the last token is a stop token, or completes a stop string."""
        if int(tokens[-1]) in self.step.stop:
            return True
        if not self.step.stop_strings:
            return False
        tail = tokens[-self._tail :].tolist()
        before, after = (self.data.detokenizer.spelled(ids) for ids in (tail[:-1], tail))
        # The last token may complete a character, which until then was a replacement mark.
        old = len(before.rstrip("\ufffd"))
        return any(s in after[max(old - len(s) + 1, 0) :] for s in self.step.stop_strings)

    def has_ended(self, tokens: Array) -> bool:
        return len(tokens) - self.given >= self.count or self.has_stopped(tokens)

    def is_cut(self, tokens: Array) -> bool:
        """Tell whether a text that has ended met its limit."""
        was_forced = self.step.force_last is not None and len(tokens) - self.given == self.count
        return was_forced or not self.has_stopped(tokens)

    def note_gap(self, gap: float) -> None:
        """Record by how little a choice was made, since rounding may turn a close one."""
        self.data.closest_call = min(self.data.closest_call, abs(gap))


def _ban(scores: Array, tokens: Array | list[int]) -> None:
    if len(tokens):
        tokens = np.asarray(tokens)
        scores[tokens[tokens < len(scores)]] = -np.inf


def _followers(source: Array, tokens: Array, size: int) -> Array:
    """Return the tokens that would make the end of `tokens` an n-gram of `source`."""
    if len(tokens) < size - 1:
        return source[:0]
    starts = np.arange(len(source) - size + 1)
    for offset, token in enumerate(tokens[len(tokens) - size + 1 :].tolist()):
        starts = starts[source[starts + offset] == token]
    return source[starts + size - 1]
