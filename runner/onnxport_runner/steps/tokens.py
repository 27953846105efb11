"""From a text to token ids, and from ids and their scores back to words."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..control_tokens import encode_marked
from ..data import Data
from ..errors import BadFile, BadModel, brief
from ..extras import library
from ..step import Decoder, Index, Step
from ..texts import TEXT_SUFFIXES, as_text, is_conversation, texts_in
from ..truncation import Truncation
from .answers import Answering

_OUTSIDE = "O"
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_NO_CHARACTER = re.compile("[\ud800-\udfff]")
"""What Python makes of bytes that are not UTF-8."""
_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_LOOSE_STARTS = tuple({loose[:end] for loose in _LOOSE for end in range(1, len(loose) + 1)})
_MOST_CHARACTERS, _CHARACTERS_PER_TOKEN = 2**20, 16
"""A longer conversation is refused before it is tokenized, unless the model takes very many."""


@dataclass(frozen=True, kw_only=True)
class ReadText(Decoder):
    """Takes a text, or a pair of texts."""

    kind: ClassVar[str] = "read_text"
    suffixes: ClassVar[tuple[str, ...]] = TEXT_SUFFIXES

    prefix: str = ""
    """It is put before the first."""
    takes_messages: bool = False
    """Whether a list of messages may come in their place, for a chat template."""

    def apply(self, data: Data) -> None:
        found = (
            list(texts_in(data.source).values()) if isinstance(data.source, Path) else [data.source]
        )
        if len(found) != 1 or (text := as_text(found[0])) is None:
            other = 'a list like [{"role": "user", "content": "Hi"}]'
            other = other if self.takes_messages else "one pair of texts"
            raise BadFile(f"it is not one text, or {other}")
        if not is_conversation(text):
            data.text = (self.prefix + text[0], *text[1:])
        elif self.takes_messages:
            data.messages = list(text)
        else:
            raise BadFile(
                "it is a list of messages, and the file has no chat template. Give a text"
            )


@dataclass(frozen=True, kw_only=True)
class _WithTokenizer(Step):
    tokenizer: str = ""
    """The contents of a tokenizer.json, as the tokenizers library reads it."""

    @cached_property
    def loaded(self) -> Any:
        return _load(self.tokenizer)


def _load(contents: str, changes: str = "") -> Any:
    """Load a tokenizer.json, with the entries of the JSON object `changes` in place of its own."""
    tokenizers = library("tokenizers")
    try:
        if changes:
            contents = json.dumps(json.loads(contents) | json.loads(changes))
        tokenizer = tokenizers.Tokenizer.from_str(contents)
    except Exception as error:
        raise BadModel(f"The file's tokenizer cannot be loaded: {brief(error)}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@dataclass(frozen=True, kw_only=True)
class Tokenize(_WithTokenizer):
    """Turns the text into token ids."""

    kind: ClassVar[str] = "tokenize"

    max_length: Index = 0
    """0 is no limit."""
    truncates: bool = False
    """Otherwise a longer text is refused."""
    cut_from: Literal["right", "left"] = "right"
    splits_special: bool = False
    """Whether the name of a special token in a text is read as plain words."""
    drops_empty_pair: bool = False
    """Whether a pair whose second text is empty counts as one text."""
    fill_token: str = ""
    """In a single text, it marks a gap for the model to fill."""
    fill_changes: str = ""
    """A JSON object of the tokenizer's entries that are others for a text with a gap."""

    def apply(self, data: Data) -> None:
        if data.messages:
            return self._apply_to_chat(data)
        tokenizer, texts = self._tokenizer_and_texts(data.text)
        tokenizer.encode_special_tokens = self.splits_special
        truncation = Truncation(tokenizer, self.max_length, keeps_start=self.cut_from == "right")
        cuts = self.truncates and self.max_length
        tokens = truncation.cut(texts) if cuts else truncation.whole(texts)
        if not tokens.ids.size:
            raise BadFile("the text is empty")
        data.values, data.encoding, data.tokenizer = tokens.ids[None], tokens, tokenizer
        data.beside = {
            "attention_mask": np.ones_like(data.values),
            "token_type_ids": tokens.type_ids[None],
        }
        data.marks["truncated"] = tokens.is_cut
        if tokens.is_cut:
            data.notes.append(
                f"The text was cut to the {self.max_length} tokens that the model takes, so its "
                f"{'end' if self.cut_from == 'right' else 'start'} was not read. "
                "Split it to have all of it read."
            )

    def _apply_to_chat(self, data: Data) -> None:
        """Tokenize what a template wrote, which has its special tokens and is never cut."""
        (text,), most = data.text, max(_MOST_CHARACTERS, _CHARACTERS_PER_TOKEN * self.max_length)
        if len(text) > most:
            raise BadFile(f"the messages have {len(text):,} characters, and the limit is {most:,}")
        if _NO_CHARACTER.search(text):
            raise BadFile("a message is not UTF-8")
        self.loaded.encode_special_tokens = self.splits_special
        if not (ids := encode_marked(self.loaded, text)):
            raise BadFile("the chat template writes nothing")
        if len(ids) > self.max_length > 0:
            raise BadFile(
                f"the messages have {len(ids)} tokens, and the model takes {self.max_length}"
            )
        data.values, data.tokenizer = np.array([ids], np.int64), self.loaded
        data.beside = {"attention_mask": np.ones_like(data.values)}
        data.marks["truncated"] = False

    def _tokenizer_and_texts(self, texts: Sequence[str]) -> tuple[Any, Sequence[str]]:
        if len(texts) == 2:
            return self.loaded, texts[:1] if self.drops_empty_pair and not texts[1] else texts
        if not self.fill_token or self.fill_token not in texts[0]:
            return self.loaded, texts
        before, _, after = texts[0].partition(self.fill_token)
        if self.fill_token in after:
            raise BadFile(f"the text has {self.fill_token} more than once, and the model fills one")
        return (self._for_filling, [f" {before}", after]) if after else (self.loaded, [before])

    @cached_property
    def _for_filling(self) -> Any:
        return _load(self.tokenizer, self.fill_changes)


@dataclass(frozen=True, kw_only=True)
class Detokenize(_WithTokenizer, Answering):
    """Answers with the text of the generated tokens. It may use the tokenizer of `tokenize`."""

    kind: ClassVar[str] = "detokenize"

    tidies: bool = False
    """Whether the space before punctuation and English contractions is dropped."""
    drops_timestamps: bool = False
    """Whether marks of time such as <|1.24|> are dropped."""

    def apply(self, data: Data) -> None:
        tokenizer, tokens = self.reader(data).tokenizer, data.values[0].tolist()

        def text_of(ids: list[int]) -> str:
            return self.cleaned(tokenizer.decode(ids))

        words = tokens if data.segments is None else [t for s in data.segments for t in s.tokens]
        # Some tokenizers drop the space before a first word, so the prompt is decoded with them.
        text = text_of(data.prompt + words)[len(text_of(data.prompt)) :]
        data.answer = {"text": _before_any(text, data.stop_strings), "tokens": tokens}
        if data.segments is not None:
            data.answer["segments"] = [
                {"start": s.start, "end": s.end, "text": text_of(s.tokens)} for s in data.segments
            ]
        if not data.answer["text"].strip():
            data.notes = [*data.notes, _why_empty(data)]

    def reader(self, data: Data) -> Detokenizer:
        return Detokenizer(self, self.loaded if self.tokenizer else data.tokenizer)

    def cleaned(self, text: str) -> str:
        for loose in _LOOSE if self.tidies else ():
            text = text.replace(loose, loose.strip())
        return _TIMESTAMP.sub("", text) if self.drops_timestamps else text

    def settled(self, decoded: str, skipped: int, stop_strings: Sequence[str]) -> str:
        """Return as much of an unfinished text as is sure to be in the answer.

        The first `skipped` characters of the cleaned text are the prompt's.
        """
        if self.tidies:
            # Dropping one space can make another loose, so the last few all wait.
            while decoded.endswith(_LOOSE_STARTS):
                decoded = decoded[: decoded.rindex(" ")]
        text = self.cleaned(decoded)[skipped:]
        begun = (n for s in stop_strings for n in range(1, len(s)) if text.endswith(s[:n]))
        return _before_any(text, stop_strings)[: len(text) - max(begun, default=0)]


@dataclass(frozen=True)
class Detokenizer:
    """The step `detokenize` with its tokenizer, for those that read a text before it has ended."""

    step: Detokenize
    tokenizer: Any

    def spelled(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)


def _before_any(text: str, stop_strings: Sequence[str]) -> str:
    return text[: min((text.index(s) for s in stop_strings if s in text), default=len(text))]


def _why_empty(data: Data) -> str:
    if data.marks.get("finish_reason") == "length":
        return "The text is empty: the model wrote only spaces or special tokens."
    note = "The text is empty: the model stopped before it wrote a word."
    if data.prompt and not data.messages:
        return (
            f"{note} A chat model does that without its template. If it is one, drop --raw or "
            "export it again."
        )
    return note


@dataclass(frozen=True, kw_only=True)
class Entities(Answering):
    """Answers with the runs of tokens that have one label, such as B-PER and then I-PER."""

    kind: ClassVar[str] = "entities"

    labels: list[str]

    def apply(self, data: Data) -> None:
        (scores,), encoding = data.values, data.encoding
        runs: list[tuple[str, list[int]]] = []
        for position in np.flatnonzero(np.logical_not(encoding.special_tokens_mask)).tolist():
            label = self.labels[scores[position].argmax()]
            name = label[2:] if label.startswith(("B-", "I-")) else label
            if label.startswith("B-") or not runs or runs[-1][0] != name:
                runs.append((name, []))
            runs[-1][1].append(position)
        entities = [self._entity(data, positions) for _, positions in runs]
        data.answer = {"entities": [found for found in entities if found["label"] != _OUTSIDE]}

    def _entity(self, data: Data, positions: list[int]) -> dict[str, Any]:
        label = self.labels[data.values[0, positions[0]].argmax()].split("-", 1)[-1]
        offsets = data.encoding.offsets[positions].tolist()
        start, end = offsets[0][0], offsets[-1][1]
        score = float(data.values[0, positions].max(1).mean())
        word = data.text[data.encoding.sequence_ids[positions[0]]][start:end]
        return {"label": label, "word": word, "start": start, "end": end, "score": score}
