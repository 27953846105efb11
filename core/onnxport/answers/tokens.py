"""Compares token ids with the framework's: those that are generated, and those of hard texts."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxport._runner import data, errors, network, pipeline
from onnxport._runner.steps.generation import Generate
from onnxport._runner.steps.tokens import Tokenize
from onnxport.answers.distance import ROUNDING_MARGIN, Differs
from onnxport.spec import Array, Reference

_NO_BATCH = "Generation was not compared in a padded batch."
_PAST_THE_LIMIT = 16
_WITHOUT_A_LIMIT = 2**13
_SPECIAL_TOKENS = 4
"""How many of the tokenizer's first added tokens are tried, and how many of its last."""
_ODD_TEXT = "  Ünï\u0301 \t猫🙂 ﬁ ' s\n"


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
                if second == expected and gap <= ROUNDING_MARGIN * self.noise:
                    return place
                raise Differs(f"token {place + 1} is {token}, and the framework's is {expected}")
        if len(own) != len(wanted):
            raise Differs(f"it ends after {len(own)} tokens, and the framework after {len(wanted)}")
        return len(own)


def prepared_by_the_framework(reference: Reference) -> data.Data:
    """Return the framework's inputs as a state, for steps that cannot prepare a file.

    One file alone has no padding.
    """
    mask = np.ones(reference.inputs.shape[:2], np.int64)
    return data.Data(None, reference.inputs, beside={"attention_mask": mask})


def write_hard_texts(steps: pipeline.Pipeline, folder: Path) -> Iterator[tuple[str, Path]]:
    """Write long texts, and ones with special tokens or odd letters. Yield each with its label."""
    step = next((step for step in steps.steps if isinstance(step, Tokenize)), None)
    if step is None or not steps.can_prepare:
        return
    added = [token.content for _, token in sorted(step.loaded.get_added_tokens_decoder().items())]
    special = dict.fromkeys([*added[:_SPECIAL_TOKENS], *added[-_SPECIAL_TOKENS:], step.fill_token])
    long = _long_text(steps, step)
    texts = {
        "long.txt": [long],
        "special.txt": [f"a {' b'.join(special)} c"],
        "odd.txt": [_ODD_TEXT],
    }
    if step.truncates and steps.steps[-1].kind == "classify":
        texts["long-pair.jsonl"] = [long, long[len(long) // 4 :]]
    for name, text in texts.items():
        # A plugin gets every text as a file of one JSON list.
        (path := (folder / name).with_suffix(".jsonl")).write_text(json.dumps(text))
        yield f"generated {name}", path


def _long_text(steps: pipeline.Pipeline, step: Tokenize) -> str:
    """Return a text that is just too long for a step that cuts, and just fits any other."""
    count = step.max_length or _WITHOUT_A_LIMIT
    text = " ".join(map(str, range(count + _PAST_THE_LIMIT)))
    whole = data.Data(text)
    steps.steps[0].apply(whole)
    prefix, tokenizer = len(whole.text[0]) - len(text), replace(step).loaded
    encoding = tokenizer.encode(*whole.text, add_special_tokens=False)
    # A model that generates needs room for a new token.
    room = tokenizer.num_special_tokens_to_add(False) + 2
    last = count + _PAST_THE_LIMIT if step.truncates else count - room
    return text[: encoding.offsets[min(last, len(encoding)) - 1][1] - prefix]


def require_same_tokens(
    steps: pipeline.Pipeline, path: Path, infer: Callable[[Path], Reference]
) -> None:
    """Raise `Differs` if the framework's inference on the file feeds other ids than the steps.

    That inference is stopped as soon as it looks those ids up. So no network is run, and a text can
    be as long as the model's limit, whatever that is.
    """
    try:
        own = steps.prepare(path).values.ravel()
    except errors.BadFile:
        return  # A text that the runner refuses gets no wrong answer.
    try:
        with _StopAtLookup(own):
            wanted = infer(path).inputs.ravel()
    except _LookedUp:
        return
    if len(own) != len(wanted):
        raise Differs(f"They give {len(own)} tokens, and the framework {len(wanted)}")
    if (own != wanted).any():
        raise Differs(f"Their token ids are others from token {np.argmax(own != wanted) + 1} on")


class _LookedUp(BaseException):
    """Stops the framework's inference once it has looked up the expected ids.

    It is no `Exception`, so that neither a framework nor a plugin takes it for a failure.
    """


class _StopAtLookup(TorchFunctionMode):
    def __init__(self, ids: Array) -> None:
        super().__init__()
        self._ids = ids.tolist()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding and args[0].flatten().tolist() == self._ids:
            raise _LookedUp
        return func(*args, **kwargs or {})
