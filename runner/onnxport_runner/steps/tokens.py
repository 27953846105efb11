"""From a text to token ids, and from ids and their scores back to words."""

from __future__ import annotations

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
from .answers import Answering

_OUTSIDE = "O"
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
        tokenizers = library("tokenizers")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer)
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

    def apply(self, data: Data) -> None:
        tokenizer = self.loaded
        if self.truncates and self.max_length:
            tokenizer.enable_truncation(self.max_length, direction=self.cut_from)
        tokenizer.encode_special_tokens = self.splits_special
        is_single = self.drops_empty_pair and not data.text[-1]
        encoding = tokenizer.encode(*data.text[: 1 if is_single else 2])
        if not encoding.ids:
            raise BadFile("the text is empty")
        if len(encoding.ids) > self.max_length > 0:
            raise BadFile(
                f"the text has {len(encoding.ids)} tokens, and the model takes {self.max_length}"
            )
        data.values, data.encoding, data.tokenizer = np.array([encoding.ids]), encoding, tokenizer
        data.beside = {
            "attention_mask": np.array([encoding.attention_mask]),
            "token_type_ids": np.array([encoding.type_ids]),
        }


@dataclass(frozen=True, kw_only=True)
class Detokenize(_WithTokenizer, Answering):
    """Answers with the text of the generated tokens. It may use the tokenizer of `tokenize`."""

    kind: ClassVar[str] = "detokenize"

    tidies: bool = False
    """Whether the space before punctuation and English contractions is dropped."""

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
        return text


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
        start, end = data.encoding.offsets[positions[0]][0], data.encoding.offsets[positions[-1]][1]
        score = float(data.values[0, positions].max(1).mean())
        word = data.text[data.encoding.sequence_ids[positions[0]]][start:end]
        return {"label": label, "word": word, "start": start, "end": end, "score": score}
