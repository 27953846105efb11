"""Compares token ids with the framework's: those that are generated, and those of hard texts."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxport._runner import data, errors, network, pipeline
from onnxport._runner.generating.rules import Rules
from onnxport._runner.generating.scores import chances
from onnxport._runner.steps.chat import ChatTemplate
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
_TURNS = (("user", " Hi\n"), ("assistant", "Hello! "), ("user", _ODD_TEXT))
_CONVERSATIONS = {
    "chat.jsonl": _TURNS,
    "chat-with-system.jsonl": (("system", "Be brief."), *_TURNS),
    "chat-to-continue.jsonl": _TURNS[:2],
}
_SAME_CHANCE: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-6}
_ON_THE_EDGE = 1e-5
"""Rounding decides whether a token is drawn from, if it is this close to top-p or min-p."""


@dataclass(frozen=True)
class _Case:
    prepared: data.Data
    tokens: Sequence[int]
    """What the framework generates when it may not stop."""


@dataclass
class GenerationCheck:
    """Compares generated tokens with the framework's: for each file alone, then in a batch.

    They may differ only from a tie on, where two tokens or beams are about equally likely. Steps
    that sample are compared without sampling, and by the probabilities that they draw with.
    """

    steps: pipeline.Pipeline
    calls: network.Network
    noise: float
    """How far the file's outputs were seen to be from the model's."""
    compared: int = field(default=0, init=False)
    """How many tokens were the same alone. Those after a tie say nothing, and do not count."""
    has_run: bool = field(default=False, init=False)
    _cases: list[_Case] = field(default_factory=list, init=False)

    def run_alone(self, state: data.Data, reference: Reference) -> float:
        """Generate for one file into `state`, and return the share of tokens that follow a tie."""
        tokens, longer = reference.answer["tokens"], reference.unstopped_tokens
        case = _Case(replace(state), longer or tokens)
        step = self._limited(reference.max_new_tokens or len(case.tokens))
        is_timed = step.is_timed(state)
        self.steps.calling(step).infer(state, self.calls)
        agreed = self._count_before_a_tie(state, tokens)
        self.compared += self._decode_unstopped([case])[0] if longer else agreed
        self._require_same_chances(step, case.prepared, reference)
        # The windows of a long sound follow from each other, and so share no batch.
        self._cases += [] if is_timed else [case]
        self.has_run = True
        own = state.values[0].tolist()
        return 0.0 if own == list(tokens) else 1 - agreed / max(len(own), len(tokens))

    def run_together(self) -> str:
        """Generate for the earlier files in one padded batch, and compare the tokens.

        Returns a caveat if no batch tests the padding or a tie cuts it short, and else "".
        """
        by_length = sorted(self._cases, key=lambda case: case.prepared.values.size)
        if self._step.num_beams > 1:
            # The best short text is not the start of the best long one.
            most = max((len(case.tokens) for case in by_length), default=0)
            by_length = [case for case in by_length if len(case.tokens) == most]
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
        step = replace(self._limited(count), min_new_tokens=count, stop_strings=[])
        step.infer_together(states, self.calls)
        agreed = []
        for state, case in zip(states, cases, strict=True):
            # Where the model's limit leaves the prompts unlike room, the last token may be forced.
            lengths = {state.values.shape[1], len(case.tokens)}
            end = min(lengths) - (len(lengths) > 1)
            state.values = state.values[:, :end]
            agreed.append(self._count_before_a_tie(state, case.tokens[:end]))
        return agreed

    @property
    def _step(self) -> Generate:
        assert isinstance(self.steps.inference, Generate)
        return self.steps.inference

    def _limited(self, count: int) -> Generate:
        """Return the step that generates, without sampling and limited to `count` tokens.

        The framework may have been asked for fewer tokens than the steps would make.
        """
        return replace(self._step, max_new_tokens=count, max_total=0, do_sample=False)

    def _count_before_a_tie(self, state: data.Data, wanted: Sequence[int]) -> int:
        """Count the leading tokens that agree. Raises `Differs` unless a tie explains the rest."""
        own, margin = state.values[0].tolist(), ROUNDING_MARGIN * self.noise
        pairs = enumerate(zip(own, wanted, strict=False))
        place = next((n for n, (one, other) in pairs if one != other), min(len(own), len(wanted)))
        if place == len(own) == len(wanted):
            return place
        # Among beams or timestamps, a tie may be between tokens that are not in the text.
        is_indirect = self._step.num_beams > 1 or state.segments is not None
        if is_indirect and state.closest_call <= margin:
            return place
        if place in (len(own), len(wanted)):
            raise Differs(f"it ends after {len(own)} tokens, and the framework after {len(wanted)}")
        if not is_indirect:
            second, gap = state.close_calls[place]
            if second == wanted[place] and gap <= margin:
                return place
        raise Differs(f"token {place + 1} is {own[place]}, and the framework's is {wanted[place]}")

    def _require_same_chances(self, step: Generate, state: data.Data, reference: Reference) -> None:
        """Raise `Differs` unless the step draws as the framework does, from the same scores."""
        if self._step.do_sample != bool(reference.draws):
            which = "the steps sample" if self._step.do_sample else "the framework samples"
            raise Differs(f"only {which}")
        for place, (tokens, given, wanted) in enumerate(reference.draws):
            scores = given.astype(np.float32)
            Rules(step, state, len(tokens) - place, step.max_new_tokens).apply(scores, tokens)
            if not any(np.allclose(own, wanted, **_SAME_CHANCE) for own in _chances(step, scores)):
                raise Differs(f"token {place + 1} is drawn with other probabilities")


def _chances(step: Generate, scores: Array) -> Iterator[Array]:
    """Yield the probability of each token, and then again as rounding may move the thresholds."""
    for top_p, min_p in itertools.product((1, 1 - _ON_THE_EDGE, 1 + _ON_THE_EDGE), repeat=2):
        moved = replace(step, top_p=min(step.top_p * top_p, 1), min_p=min(step.min_p * min_p, 1))
        tokens, probabilities = chances(scores, moved)
        yield np.bincount(tokens, probabilities, len(scores))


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
    texts: dict[str, list[Any]] = {
        "long.txt": [long],
        "special.txt": [f"a {' b'.join(special)} c"],
        "odd.txt": [_ODD_TEXT],
    }
    if step.truncates and steps.steps[-1].kind == "classify":
        texts["long-pair.jsonl"] = [long, long[len(long) // 4 :]]
    if any(isinstance(other, ChatTemplate) for other in steps.steps):
        for name, turns in _CONVERSATIONS.items():
            texts[name] = [{"role": role, "content": content} for role, content in turns]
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
    if any(isinstance(other, ChatTemplate) for other in steps.steps):
        with suppress(errors.BadFile):
            room += steps.prepare("0").values.size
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
        if func is torch.nn.functional.embedding:
            # Beams repeat the ids in each row.
            first_row = torch.atleast_2d(args[0])[:1]
            if self._ids in (args[0].flatten().tolist(), first_row.flatten().tolist()):
                raise _LookedUp
        return func(*args, **kwargs or {})
