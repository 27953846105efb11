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

from ..data import Data
from ..errors import BadFile, BadModel, brief
from ..extras import library
from ..step import Decoder, Index, Step
from ..texts import TEXT_SUFFIXES, as_text, texts_in
from ..truncation import Truncation
from .answers import Answering

_OUTSIDE = "O"
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True, kw_only=True)
class ReadText(Decoder):
    """Takes a text, or a pair of texts."""

    kind: ClassVar[str] = "read_text"
    suffixes: ClassVar[tuple[str, ...]] = TEXT_SUFFIXES

    prefix: str = ""
    """It is put before the first."""

    def apply(self, data: Data) -> None:
        found = (
            list(texts_in(data.source).values()) if isinstance(data.source, Path) else [data.source]
        )
        if len(found) != 1 or (text := as_text(found[0])) is None:
            raise BadFile("it is not one text, or one pair of texts")
        data.text = (self.prefix + text[0], *text[1:])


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
        tokenizer = self.loaded if self.tokenizer else data.tokenizer
        tokens = data.values[0].tolist()
        # Some tokenizers drop the space before a first word, so the prompt is decoded with them.
        before, whole = (self._text(tokenizer, ids) for ids in (data.prompt, data.prompt + tokens))
        data.answer = {"text": whole[len(before) :], "tokens": tokens}

    def _text(self, tokenizer: Any, tokens: list[int]) -> str:
        text = tokenizer.decode(tokens)
        for loose in _LOOSE if self.tidies else ():
            text = text.replace(loose, loose.strip())
        return _TIMESTAMP.sub("", text) if self.drops_timestamps else text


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
