"""The gate of a language model: how far its next-token probabilities are from float32's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from onnxport._runner import network
from onnxport._support import context
from onnxport.precision.language.texts import USERS, Texts
from onnxport.result import Score

DIVERGENCE, PERPLEXITY = "divergence", "perplexity"
_FEWEST_FOR_PERPLEXITY = 1024
"""On fewer tokens the ratio is mostly chance, and the divergence alone decides."""
_ALLOWANCE_AFTER_A_PROMPT = 3
"""Only a few tokens are scored there, to find what breaks with the length."""
_HOPELESS = 1.5
"""So many times the limit."""
_WORST = 99.0
"""Stands for a divergence that is not finite, which JSON cannot hold."""


@dataclass(frozen=True)
class TextGate:
    max_perplexity: float
    min_agreement: float | None

    @property
    def max_divergence(self) -> float:
        """On the model's own text, the divergence is the expected logarithm of that ratio."""
        return math.log(self.max_perplexity)

    def scores(self, calls: network.Network, batches: Sequence[Texts]) -> list[Score]:
        """Score a file on each kind of text."""
        measured: dict[tuple[str, bool], list[np.ndarray]] = {}
        hopeless = _HOPELESS * self.max_divergence
        for batch in batches:
            measured.setdefault((batch.label, batch.given > 1), []).append(
                _measure(calls, batch, hopeless)
            )
        output = calls.outputs[0].name
        return [
            score
            for kind, parts in measured.items()
            for score in self._scores(output, *kind, np.concatenate(parts, 1))
        ]

    def _scores(
        self, output: str, label: str, has_prompt: bool, measured: np.ndarray
    ) -> list[Score]:
        count = measured.shape[1]
        divergence, loss, same = np.nan_to_num(measured.mean(1), nan=_WORST).clip(-_WORST, _WORST)
        limit = self.max_divergence * (_ALLOWANCE_AFTER_A_PROMPT if has_prompt else 1)
        part = f"{count:,} tokens, {label}"
        scores = [
            Score(output, DIVERGENCE, float(divergence), float(f"{limit:.3g}"), part, at_most=True)
        ]
        if count >= _FEWEST_FOR_PERPLEXITY:
            ratio = math.exp(loss)
            scores.append(Score(output, PERPLEXITY, ratio, self.max_perplexity, part, at_most=True))
        agreement = 0 if has_prompt else self.min_agreement or 0
        return [Score(output, "top1", float(same), agreement, part), *scores]


def tell_if_too_few(held_out: Sequence[Texts]) -> None:
    """Add a caveat if the user's texts, or all texts, are too few for a perplexity."""
    for kind, batches in (
        ("of your samples", [batch for batch in held_out if batch.label == USERS]),
        ("in all", held_out),
    ):
        count = sum(int(batch.mask[:, :-1].sum()) for batch in batches)
        if 0 < count < _FEWEST_FOR_PERPLEXITY:
            return context.caveat(
                f"With {count:,} held-out tokens {kind}, there are too few to tell the perplexity "
                f"on them, and the divergence alone decided. It takes {_FEWEST_FOR_PERPLEXITY:,}."
            )


def _measure(calls: network.Network, batch: Texts, hopeless: float) -> np.ndarray:
    """Return for each token the divergence, the rise of its loss, and whether the best stays.

    It stops early once enough tokens have a mean divergence above `hopeless`.
    """
    columns, total, count = [], 0.0, 0
    for (place, logs), (stored,) in zip(batch.predictions(calls), batch.expected, strict=True):
        # Normalizing again takes out most of what storing them in fp16 has changed.
        wanted = torch.from_numpy(stored).float().log_softmax(1)
        gaps = wanted - logs.clamp(min=-6e4)
        own = gaps[range(len(gaps)), batch.tokens[:, place]]
        same = wanted[range(len(gaps)), logs.argmax(1)] == wanted.amax(1)
        figures = torch.stack([(wanted.exp() * gaps).sum(1), own, same.float()]).numpy()
        columns.append(figures[:, batch.mask[:, place - 1] == 1])
        total, count = total + float(columns[-1][0].sum()), count + columns[-1].shape[1]
        if count >= _FEWEST_FOR_PERPLEXITY and total > hopeless * count:
            break
    return np.concatenate(columns, 1).astype(np.float64)
