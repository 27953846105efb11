"""The ways to choose a text's tokens from their scores: greedy, by sampling, or with beams."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np

from ..data import Array
from .rules import Rules
from .scores import chances, highest, log_total, no_token


class Search(ABC):
    """Chooses the tokens of one text, one call of the decoder at a time."""

    def __init__(self, rules: Rules, tokens: Array) -> None:
        self.rules = rules
        self.tokens = tokens
        """The given tokens, and then the new ones that are settled."""
        self.rows = [tokens]
        """The texts that the decoder is to continue. There are none once the search has ended."""

    @property
    def made(self) -> Array:
        return self.tokens[self.rules.given :]

    @abstractmethod
    def advance(self, scores: Array) -> list[int]:
        """Take the scores of each row, and return the row that each new one continues."""


def search_for(rules: Rules, tokens: Array) -> Search:
    if rules.step.num_beams > 1:
        return Beams(rules, tokens)
    return Sampling(rules, tokens) if rules.step.do_sample else Greedy(rules, tokens)


class Greedy(Search):
    def advance(self, scores: Array) -> list[int]:
        self.rules.apply(scores[0], self.tokens)
        self.tokens = np.append(self.tokens, self._choose(scores[0]))
        self.rows = [] if self.rules.has_ended(self.tokens) else [self.tokens]
        return [0] * len(self.rows)

    def _choose(self, scores: Array) -> int:
        best = int(scores.argmax())
        top, scores[best] = float(scores[best]), -np.inf
        if math.isnan(top):
            raise no_token()
        second = int(scores.argmax())
        gap = top - float(scores[second])
        self.rules.data.close_calls.append((second, gap))
        self.rules.note_gap(gap)
        return best


class Sampling(Greedy):
    def __init__(self, rules: Rules, tokens: Array) -> None:
        super().__init__(rules, tokens)
        # Each text has its own, so that its answer does not depend on the others.
        self._random = np.random.default_rng(rules.step.seed)

    def _choose(self, scores: Array) -> int:
        tokens, probabilities = chances(scores, self.rules.step)
        place = np.searchsorted(probabilities.cumsum()[:-1], self._random.random(), "right")
        return int(tokens[place])


class Beams(Search):
    """Keeps the likeliest few texts, and of those that end takes the best for its length."""

    def __init__(self, rules: Rules, tokens: Array) -> None:
        super().__init__(rules, tokens)
        self._width = rules.step.num_beams
        self._sums = [0.0]
        """For each row, the sum of its tokens' log probabilities."""
        self._ended: list[tuple[float, Array]] = []

    def advance(self, scores: Array) -> list[int]:
        rules, width = self.rules, self._width
        length = len(self.rows[0]) + 1 - rules.given
        # So many leave enough to go on with, even if each stop token ends each beam.
        candidates = self._candidates(scores, max(2, 1 + len(rules.step.stop)) * width)
        going, has_ended = [], []
        for rank, (total, row, token) in enumerate(candidates):
            tokens = np.append(self.rows[row], token)
            has_ended.append(rules.has_ended(tokens))
            if not has_ended[-1]:
                going.append((total, row, tokens))
            elif rank < width:
                self._ended.append((self._for_length(total, length), tokens))
        if any(has_ended[width - 1 : width + 1]):
            self._note_cut([total for total, *_ in candidates], width)
        self._note_cut([total for total, *_ in going], width)
        self._ended = sorted(self._ended, key=lambda ended: -ended[0])[:width]
        going = going[:width] if going and self._may_improve(going[0][0], length) else []
        self._sums, self.rows = [total for total, *_ in going], [tokens for *_, tokens in going]
        if not going:
            if not self._ended:
                raise no_token()
            self._note_cut([score for score, _ in self._ended], 1)
            self.tokens = self._ended[0][1]
        return [row for _, row, _ in going]

    def _candidates(self, scores: Array, count: int) -> list[tuple[float, int, int]]:
        """Return the best continuations, each as its sum, its row and its token."""
        found: list[tuple[float, int, int]] = []
        for row, own in enumerate(scores):
            own -= log_total(own)
            self.rules.apply(own, self.rows[row])
            if self.rules.step.renormalizes:
                own -= log_total(own)
            tokens = highest(own, count)
            tokens = tokens[own[tokens] > -np.inf]
            totals = (own[tokens] + np.float32(self._sums[row])).tolist()
            found += zip(totals, [row] * len(tokens), tokens.tolist(), strict=True)
        return sorted(found, key=lambda candidate: -candidate[0])[:count]

    def _may_improve(self, best_sum: float, length: int) -> bool:
        step = self.rules.step
        if len(self._ended) < self._width:
            return True
        if step.early_stopping is True:
            return False
        if step.early_stopping == "never" and step.length_penalty > 0:
            length = self.rules.count
        lead = self._for_length(best_sum, length) - self._ended[-1][0]
        self.rules.note_gap(lead)
        return lead > 0

    def _for_length(self, total: float, length: int) -> float:
        return total / length**self.rules.step.length_penalty

    def _note_cut(self, falling: list[float], kept: int) -> None:
        for last, following in pairwise(falling[kept - 1 : kept + 1]):
            self.rules.note_gap(last - following)
