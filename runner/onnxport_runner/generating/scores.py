"""Arithmetic on the scores of one token. It runs for every token, so it never sorts them all."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..data import Array
from ..errors import BadFile

if TYPE_CHECKING:
    from ..steps.generation import Generate

_GROUPS = 1024


def highest(scores: Array, count: int) -> Array:
    """Return the tokens with the `count` highest scores, and any that equal the last of those."""
    if count >= len(scores):
        return np.arange(len(scores))
    tokens = np.arange(0)
    if 4 * count <= _GROUPS <= len(scores):
        # So many groups each have a score this high, which rules out nearly all tokens at once.
        best = scores[: len(scores) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(0)
        tokens = np.flatnonzero(scores >= np.partition(best, -count)[-count])
    if len(tokens) < count:
        return np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    own = scores[tokens]
    return tokens[own >= np.partition(own, -count)[-count]]


def log_total(scores: Array) -> np.float32:
    """Return the logarithm of the sum of the exponentials."""
    top = scores.max(initial=-np.inf)
    if not np.isfinite(top):
        return top
    shifted = scores - top
    return top + np.log(np.exp(shifted, out=shifted).sum())


def chances(scores: Array, step: Generate) -> tuple[Array, Array]:
    """Return the tokens that sampling may draw, and their probabilities."""
    if not np.isfinite(top := scores.max()):
        raise no_token()
    tokens = highest(scores, step.top_k) if step.top_k else None
    weights = (scores if tokens is None else scores[tokens]) - top
    with np.errstate(over="ignore"):
        np.exp(np.divide(weights, max(step.temperature, 1e-30), out=weights), out=weights)
    # The best token has the weight 1.
    least = max(step.min_p, _least_in_nucleus(weights, step.top_p), 1e-30)
    kept = np.flatnonzero(weights >= least)
    weights = weights[kept].astype(np.float64)
    return kept if tokens is None else tokens[kept], weights / weights.sum()


def _least_in_nucleus(weights: Array, share: float) -> float:
    """Return the lowest of the fewest weights that hold this share of the total."""
    if share >= 1:
        return 0.0
    total = float(weights.sum())
    # All the weights below this hold too little together to be needed.
    falling = np.sort(weights[weights >= (1 - share) * total / len(weights)])[::-1]
    last = np.searchsorted(falling.cumsum(dtype=np.float64), share * total)
    return float(falling[min(int(last), len(falling) - 1)])


def no_token() -> BadFile:
    return BadFile("no token is left to choose: all are banned, or their scores are no numbers")
