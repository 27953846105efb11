"""Holds generated tokens to the framework's, which may part from them only at a tie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxport._runner import data, network, pipeline
from onnxport._runner.steps.generation import Generate
from onnxport.answers.ties import MARGIN

Tokens = dict[Path, Sequence[int]]
"""For each raw file, what the framework generates when it may not stop."""


class OtherTokens(Exception):
    """The message says which."""


def limited(steps: pipeline.Pipeline, count: int, may_stop: bool = True) -> Generate:
    """The framework may have been asked for fewer tokens than the steps would make."""
    assert isinstance(steps.inference, Generate)
    generate = replace(steps.inference, max_new_tokens=count)
    return generate if may_stop else replace(generate, min_new_tokens=count)


def share_after_a_tie(state: data.Data, wanted: Sequence[int], noise: float) -> float:
    """0 if the tokens are the same. Raises `OtherTokens` if rounding does not explain them."""
    own = state.values[0].tolist()
    for place, (token, expected) in enumerate(zip(own, wanted, strict=False)):
        if token != expected:
            second, gap = state.close_calls[place]
            if second == expected and gap <= MARGIN * noise:
                return 1 - place / len(wanted)
            raise OtherTokens(f"token {place + 1} is {token}, and the framework's is {expected}")
    if len(own) != len(wanted):
        raise OtherTokens(f"it ends after {len(own)} tokens, and the framework after {len(wanted)}")
    return 0.0


def require_same_together(
    steps: pipeline.Pipeline, tokens: Tokens, calls: network.Network, noise: float
) -> bool:
    """Decodes the files together, padded to one length. False if the file takes no such batch."""
    count = min(len(tokens), calls.rows_per_call(row_bytes=1))
    if calls.filled(count) != count:
        return False
    wanted = list(tokens.values())[:count]
    group = [steps.prepare(path) for path in list(tokens)[:count]]
    generate = limited(steps, max(map(len, wanted)), may_stop=False)
    generate.infer_together(group, calls)
    for state, expected in zip(group, wanted, strict=True):
        # Where the model's limit leaves the prompts unlike room, the last token may be forced.
        lengths = {state.values.shape[1], len(expected)}
        end = min(lengths) - (len(lengths) > 1)
        share_after_a_tie(replace(state, values=state.values[:, :end]), expected[:end], noise)
    return True
