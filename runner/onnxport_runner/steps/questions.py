"""Question answering: the model marks where the answer starts and ends in a context."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..data import Array, Data
from ..errors import BadFile
from ..step import Count, Index, adjustable
from ..truncation import require_few_characters
from .answers import Answering
from .inference import set_token_rows
from .tokens import Tokenize

_SPANS_PER_WINDOW = 12


@dataclass(frozen=True)
class _Windows:
    encodings: list[Any]
    context: str
    sequence: int
    """Whether the tokenizer got the context as the first text of the pair, or the second."""


@dataclass(frozen=True, kw_only=True)
class TokenizeWindows(Tokenize):
    """Turns a question and its context into token ids, in a row for each window of the context."""

    kind: ClassVar[str] = "tokenize_windows"

    overlap: Index
    """The tokens of the context that a window shares with the next."""
    question_first: bool = True

    def __post_init__(self) -> None:
        if self.overlap >= self.max_length:
            raise ValueError("has an overlap that is not below its max_length")

    def apply(self, data: Data) -> None:
        if len(data.text) != 2:
            raise BadFile("a question needs its context. Give that as --text-pair, or in a pair")
        question, context = data.text
        self._require_room(self._count(question, "question"), self._count(context, "context"))
        first = self._windowing.encode(*data.text[:: 1 if self.question_first else -1])
        data.encoding = _Windows([first, *first.overflowing], context, int(self.question_first))
        set_token_rows(data, data.encoding.encodings)

    def _count(self, text: str, name: str) -> int:
        require_few_characters(text, name)
        self.loaded.encode_special_tokens = self.splits_special
        count = len(self.loaded.encode(text, add_special_tokens=False)) if text.strip() else 0
        if not count:
            raise BadFile(f"the {name} is empty")
        return count

    def _require_room(self, question: int, context: int) -> None:
        """Refuse a question that leaves a window no new token, on which the library panics."""
        room = self.max_length - self.loaded.num_special_tokens_to_add(True)
        if question + context > room and question >= room - self.overlap:
            raise BadFile(
                f"the question has {question:,} tokens, and a long context leaves room for "
                f"{max(room - self.overlap - 1, 0)}. Shorten it, and give it before the context"
            )

    @cached_property
    def _windowing(self) -> Any:
        tokenizer = replace(self).loaded
        tokenizer.encode_special_tokens = self.splits_special
        strategy = "only_second" if self.question_first else "only_first"
        tokenizer.enable_truncation(
            self.max_length, stride=self.overlap, strategy=strategy, direction=self.cut_from
        )
        return tokenizer


@dataclass(frozen=True, kw_only=True)
class AnswerSpan(Answering):
    """Answers with the likeliest span of the context."""

    kind: ClassVar[str] = "answer_span"

    end_output: Index = 1
    """The position of the output with the logits of the end. The values are those of the start."""
    no_answer_token: Index | None = None
    """The token that the model points to where a window has no answer."""
    max_answer_len: Count = field(
        default=15, metadata=adjustable("the most tokens in the answer to a question")
    )
    align_to_words: bool = field(
        default=True, metadata=adjustable("widen that answer to whole words")
    )
    handle_impossible_answer: bool = field(
        default=False, metadata=adjustable("let that answer be empty if the context has none")
    )

    def apply(self, data: Data) -> None:
        windows: _Windows = data.encoding
        if self.end_output >= len(data.outputs):
            raise BadFile("the file has no output for the end. Export it without --outputs")
        logits = np.stack([data.values, list(data.outputs.values())[self.end_output]], 1)
        found: dict[str, dict[str, Any]] = {}
        unanswered = []
        for encoding, row in zip(windows.encodings, logits, strict=True):
            in_context = np.array([n == windows.sequence for n in encoding.sequence_ids])
            is_mark = np.array([n == self.no_answer_token for n in encoding.ids])
            starts, ends = _probabilities(row[:, : len(encoding)], in_context | is_mark)
            unanswered.append(float((starts * ends)[is_mark][:1].sum()))
            for first, last, score in self._best_spans(starts, ends, np.flatnonzero(in_context)):
                start, end = self._characters(encoding, first, last, windows.sequence)
                text = windows.context[start:end]
                entry = {"answer": text, "start": start, "end": end, "score": 0.0}
                found.setdefault(text.lower(), entry)["score"] += score
        answers = list(found.values())
        if self.handle_impossible_answer:
            answers.append({"answer": "", "start": 0, "end": 0, "score": min(unanswered)})
        data.answer = max(answers, key=lambda answer: answer["score"])

    def _best_spans(
        self, starts: Array, ends: Array, places: Array
    ) -> Iterator[tuple[int, int, float]]:
        """Yield the first token, the last and the score of a window's best spans, in that order."""
        lengths = places - places[:, None] + 1
        firsts, lasts = places[np.argwhere((lengths > 0) & (lengths <= self.max_answer_len))].T
        scores = starts[firsts] * ends[lasts]
        # Widening makes one answer of several spans, and so the runners-up count too.
        count = _SPANS_PER_WINDOW if self.align_to_words else 1
        for index in np.argsort(-scores, kind="stable")[:count]:
            yield int(firsts[index]), int(lasts[index]), float(scores[index])

    def _characters(self, encoding: Any, first: int, last: int, sequence: int) -> tuple[int, int]:
        words = [encoding.token_to_word(token) for token in (first, last)]
        if self.align_to_words and None not in words:
            (start, _), (_, end) = (encoding.word_to_chars(word, sequence) for word in words)
            return start, end
        return encoding.offsets[first][0], encoding.offsets[last][1]


def _probabilities(logits: Array, is_allowed: Array) -> Array:
    """Return the softmax of each row over the allowed tokens."""
    logits = np.where(is_allowed, logits.astype(float), -np.inf)
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    if np.isnan(probabilities).any():
        raise BadFile("the scores are not numbers")
    return probabilities
