"""Greedy decoding with a cache of keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import numpy as np

from ..data import Array, Data
from ..decoder import Decoder, padded
from ..errors import BadFile
from ..network import Network
from ..settings import Between
from ..step import Index, adjustable
from .inference import Inference, InputName, feed_of


@dataclass(frozen=True, kw_only=True)
class Generate(Inference):
    """Calls the decoder once for each new token, and takes the likeliest."""

    kind: ClassVar[str] = "generate"

    inputs: list[InputName] = field(default_factory=lambda: ["values"])
    """Those of the encoder, if there is one."""
    start: list[list[Index]] = field(default_factory=list)
    """With an encoder, the tokens allowed at each first position. Otherwise a prompt starts."""
    max_new_tokens: Annotated[int, Between(1, 2**24)] = field(
        metadata=adjustable("the most tokens to generate")
    )
    min_new_tokens: Index = 0
    max_length: Index = 0
    """The most tokens that the decoder can hold. 0 is no limit."""
    stop: list[Index] = field(default_factory=list)
    suppress: list[Index] = field(default_factory=list)
    suppress_first: list[Index] = field(default_factory=list)
    force_first: Index | None = None
    """It follows a start or a prompt of one token. `suppress_first` then holds for the next."""
    force_last: Index | None = None
    """It takes the last place, if the text gets that far."""
    restart_after: Index = 0
    """A text that grows past this length is read anew, since its positions are then scaled."""
    not_followed: list[str] = field(default_factory=list)
    """The settings of the model's own generation that greedy decoding leaves out."""

    def infer(self, data: Data, network: Network) -> None:
        self.infer_together([data], network)

    def some_rows(self, data: Data, count: int) -> list[Array]:
        """Only the prompt and its mask, since the rest depends on the file."""
        return [data.values, np.ones_like(data.values)]

    def infer_together(self, group: Sequence[Data], network: Network) -> None:
        """Prompts are padded on the left, and an encoder's inputs on the right."""
        decoding = Decoder(network, len(group))
        if self.start:
            decoding.encode([feed_of(data, self.inputs) for data in group])
            tokens, lengths = self._started(decoding), [len(self.start)] * len(group)
            mask = np.ones_like(tokens)
        else:
            tokens = padded([data.values for data in group], on_the_left=True)
            mask = padded([np.ones_like(data.values) for data in group], on_the_left=True)
            lengths = mask.sum(1).tolist()
        room = self.max_length - max(lengths) if self.max_length else self.max_new_tokens
        if room < 1:
            raise BadFile(f"the text leaves no room for more, of {self.max_length} tokens in all")
        count, made = min(self.max_new_tokens, room), [list[int]() for _ in group]
        for data in group:
            data.prompt = [] if self.start else data.values[0].tolist()
            data.close_calls = []
        all_tokens, all_mask = tokens, mask
        for step in range(count):
            if step and self.restart_after and all_tokens.shape[1] == self.restart_after + 1:
                decoding, tokens, mask = Decoder(network, len(group)), all_tokens, all_mask
            rows = zip(decoding.step(tokens, mask), lengths, strict=True)
            scores = [self._allowed(row, length, step, count) for row, length in rows]
            best = [int(row.argmax()) for row in scores]
            for data, row, own, token in zip(group, scores, made, best, strict=True):
                if not own or own[-1] not in self.stop:
                    own.append(token)
                    data.close_calls.append(_second_best(row, token))
            if all(own[-1] in self.stop for own in made):
                break
            tokens, mask = np.array(best, np.int64)[:, None], np.ones((len(group), 1), np.int64)
            all_tokens, all_mask = np.hstack([all_tokens, tokens]), np.hstack([all_mask, mask])
        for data, own in zip(group, made, strict=True):
            data.values = np.array([own], np.int64)
            was_forced = self.force_last is not None and len(own) == count
            has_stopped = own[-1] in self.stop and not was_forced
            data.marks = data.marks | {"finish_reason": "stop" if has_stopped else "length"}
            if not has_stopped:
                data.notes = [*data.notes, self._limit_note(count, is_full=count == room)]

    def _limit_note(self, count: int, is_full: bool) -> str:
        if is_full and self.max_length:
            cure = "Split the input" if self.start else "Shorten the prompt"
            return (
                f"The text is unfinished, since the model holds only {self.max_length} tokens in "
                f"all. {cure}."
            )
        return (
            f"The text is unfinished at the limit of {count} new tokens. "
            "Raise it with --max-new-tokens, or max_new_tokens in Python."
        )

    def _started(self, decoding: Decoder) -> Array:
        """The start tokens that the decoder has not seen yet. It picks one where several may be."""
        waiting = np.zeros((decoding.rows, 0), np.int64)
        for allowed in self.start:
            column = np.full(decoding.rows, allowed[0])
            if len(allowed) > 1:
                scores = decoding.step(waiting, np.ones_like(waiting))
                column, waiting = np.take(allowed, scores[:, allowed].argmax(1)), waiting[:, :0]
            waiting = np.column_stack([waiting, column])
        return waiting

    def _allowed(self, scores: Array, given: int, step: int, count: int) -> Array:
        """The scores of one row, whose start or prompt had `given` tokens."""
        scores, first = scores.astype(np.float32), self.force_first if given == 1 else None
        is_first_free = step == (0 if first is None else 1)
        banned = [*self.suppress, *(self.suppress_first if is_first_free else ())]
        banned += self.stop if step < self.min_new_tokens else []
        scores[[token for token in banned if token < len(scores)]] = -np.inf
        for token, place in ((first, 0), (self.force_last, count - 1)):
            if token is not None and step == place:
                scores[:] = -np.inf
                scores[token] = 0
        return scores


def _second_best(scores: Array, best: int) -> tuple[int, float]:
    """That token, and how far it is behind."""
    top, scores[best] = scores[best], -np.inf
    second = int(scores.argmax())
    return second, float(top - scores[second])
