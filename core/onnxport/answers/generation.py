"""Holds generated tokens to the framework's, which may part from them only at a tie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport._runner import data, errors, network, pipeline
from onnxport._runner.steps.generation import Generate
from onnxport.answers.ties import MARGIN
from onnxport.spec import Reference

_NO_BATCH = "Generation was not compared in a padded batch."


class OtherTokens(Exception):
    """The message says which."""


@dataclass(frozen=True)
class _Case:
    prepared: data.Data
    tokens: Sequence[int]
    """What the framework generates when it may not stop."""


@dataclass
class GenerationCheck:
    """Compares generated tokens with the framework's: for each file alone, then in a batch.

    They may differ only from a tie on, where two tokens are about equally likely.
    """

    steps: pipeline.Pipeline
    calls: network.Network
    noise: float
    """How far the file's outputs were seen to be from the model's."""
    compared: int = field(default=0, init=False)
    """How many tokens were the same alone. Those after a tie say nothing, and do not count."""
    _cases: list[_Case] = field(default_factory=list, init=False)

    @property
    def has_run(self) -> bool:
        return bool(self._cases)

    def run_alone(self, state: data.Data, reference: Reference) -> float:
        """Generate for one file into `state`, and return the share of tokens that follow a tie."""
        tokens, longer = reference.answer["tokens"], reference.unstopped_tokens
        case = _Case(replace(state), longer or tokens)
        self.steps.calling(self._limited(len(case.tokens))).infer(state, self.calls)
        agreed = self._count_before_a_tie(state, tokens)
        self.compared += self._decode_unstopped([case])[0] if longer else agreed
        self._cases.append(case)
        return 1 - agreed / len(tokens)

    def run_together(self) -> str:
        """Generate for the earlier files in one padded batch, and compare the tokens.

        Returns a caveat if no batch tests the padding or a tie cuts it short, and else "".
        """
        by_length = sorted(self._cases, key=lambda case: case.prepared.values.size)
        count = min(len(by_length), self.calls.rows_per_call(row_bytes=1))
        cases = [by_length[i] for i in np.linspace(0, len(by_length) - 1, count).astype(int)]
        is_uneven = len({case.prepared.values.shape for case in cases}) > 1
        # Padding has a mask only in a text. In an image or a sound, it would change the answer.
        if count < 2 or self.calls.filled(count) != count or is_uneven != self.steps.takes_text:
            return _NO_BATCH
        try:
            agreed = self._decode_unstopped(cases)
        except errors.DoesNotFit:
            return _NO_BATCH
        return "" if all(agreed) else "In the padded batch, a tie left a text without a check."

    def _decode_unstopped(self, cases: list[_Case]) -> list[int]:
        """Generate with the stop tokens banned, and count each case's tokens that agree."""
        states, count = (
            [replace(case.prepared) for case in cases],
            max(len(c.tokens) for c in cases),
        )
        replace(self._limited(count), min_new_tokens=count).infer_together(states, self.calls)
        agreed = []
        for state, case in zip(states, cases, strict=True):
            # Where the model's limit leaves the prompts unlike room, the last token may be forced.
            lengths = {state.values.shape[1], len(case.tokens)}
            end = min(lengths) - (len(lengths) > 1)
            state.values = state.values[:, :end]
            agreed.append(self._count_before_a_tie(state, case.tokens[:end]))
        return agreed

    def _limited(self, count: int) -> Generate:
        """Return the step that generates, limited to `count` tokens.

        The framework may have been asked for fewer tokens than the steps would make.
        """
        assert isinstance(self.steps.inference, Generate)
        return replace(self.steps.inference, max_new_tokens=count)

    def _count_before_a_tie(self, state: data.Data, wanted: Sequence[int]) -> int:
        """Count the leading tokens that agree. Raises `Differs` unless a tie explains the rest."""
        own = state.values[0].tolist()
        for place, (token, expected) in enumerate(zip(own, wanted, strict=False)):
            if token != expected:
                second, gap = state.close_calls[place]
                if second == expected and gap <= MARGIN * self.noise:
                    return place
                raise OtherTokens(
                    f"token {place + 1} is {token}, and the framework's is {expected}"
                )
        if len(own) != len(wanted):
            raise OtherTokens(
                f"it ends after {len(own)} tokens, and the framework after {len(wanted)}"
            )
        return len(own)


def prepared_by_the_framework(reference: Reference) -> data.Data:
    """Return the framework's inputs as a state, for steps that cannot prepare a file.

    One file alone has no padding.
    """
    mask = np.ones(reference.inputs.shape[:2], np.int64)
    return data.Data(None, reference.inputs, beside={"attention_mask": mask})
