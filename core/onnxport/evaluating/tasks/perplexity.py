"""The perplexity of a language model on texts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxport._runner import data, decoder, errors, files, network, pipeline
from onnxport._runner.steps.generation import Generate
from onnxport._runner.steps.tokens import Tokenize
from onnxport.errors import InputError
from onnxport.evaluating import examples, tables
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.spec import Array

_CHARACTERS = 1000
"""Of a passage, which is then some 250 tokens of English."""
_SUFFIXES = (".txt", ".md", ".raw", ".tokens", *tables.JSON_SUFFIXES, *tables.SHEET_SUFFIXES)


class Loss(NamedTuple):
    total: float
    tokens: int


def continues_texts(steps: pipeline.Pipeline) -> bool:
    """Tell whether the model is a decoder alone."""
    return steps.takes_text and isinstance(steps.inference, Generate) and not steps.inference.start


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    found = [path]
    if path.is_dir():
        found = [file for file in files.walk(path, set()) if file.suffix.lower() in _SUFFIXES]
    return Perplexity(examples.some((one for f in found for one in _passages_in(f)), path))


def _passages_in(path: Path) -> Iterator[Example]:
    """Cut each text of a table, or the whole of another file, into passages."""
    if path.suffix.lower() not in (*tables.JSON_SUFFIXES, *tables.SHEET_SUFFIXES):
        lines = enumerate(tables.lines_in(path), 1)
        yield from _cut((f"{path.name}:{number}", f"{line}\n") for number, line in lines)
        return
    for row in tables.rows_in(path, {"text": (*examples.TEXT, "content")}):
        if not isinstance(row.cells["text"], str):
            raise row.error("it has no text")
        yield from _cut([(row.name, row.cells["text"])])


def _cut(pieces: Iterable[tuple[str, str]]) -> Iterator[Example]:
    """Join the named pieces, and cut them before a space. Each passage is named by its first."""
    first, rest = "", ""
    for name, piece in pieces:
        first, rest = (first, rest + piece) if rest.strip() else (name, piece)
        start = 0
        while len(rest) - start > _CHARACTERS:
            space = rest.rfind(" ", start + _CHARACTERS // 2, start + _CHARACTERS)
            end = space if space > 0 else start + _CHARACTERS
            if rest[start:end].strip():
                yield Example(first, rest[start:end], None)
            first, start = name, end
        rest = rest[start:]
    if rest.strip():
        yield Example(first, rest.rstrip("\n"), None)


class Perplexity(Task[Loss]):
    metrics = (Metric("perplexity", lower_is_better=True, ends=(1, np.inf), span=0),)
    group_size = 16

    def __init__(self, found: Sequence[Example]) -> None:
        self.examples, self.description = found, f"{len(found):,} passage{'s' * (len(found) > 1)}"

    def answers(
        self, steps: pipeline.Pipeline, calls: network.Network, examples: Iterable[Example]
    ) -> Iterator[data.Answer | errors.BadFile]:
        tokenize = next((step for step in steps.steps if isinstance(step, Tokenize)), None)
        if tokenize is None:
            raise InputError("The model has no tokenizer with which to read the texts.")
        assert isinstance(steps.inference, Generate)
        limits = steps.inference.max_length, calls.range_of(calls.inputs[0].shape[1]).max
        window = min(filter(None, (*limits, steps.inference.restart_after)), default=2**31)
        size = min(calls.range_of(calls.inputs[0].shape[0]).max or self.group_size, self.group_size)
        waiting = iter(examples)
        while group := list(islice(waiting, size)):
            rows = [_tokens(tokenize, example.source) for example in group]
            try:
                with steps.blaming(steps.call):
                    parts = [
                        _losses(calls, [row[at : at + window] for row in rows])
                        for at in range(0, max(map(len, rows)) + 1, max(window - 1, 1))
                    ]
            except errors.BadFile as error:
                yield from [error] * len(rows)
                continue
            for row, total in zip(rows, np.sum(parts, 0).tolist(), strict=True):
                loss = Loss(total, max(len(row) - 1, 0))
                yield {"loss": loss} if math.isfinite(total) else errors.BadFile("Its loss is NaN")

    def outcome(self, example: Example, answer: data.Answer | None) -> Loss:
        return answer["loss"] if answer else Loss(math.inf, 1)

    def figures(self, outcomes: Sequence[Loss], counts: Array) -> dict[str, float]:
        total, tokens = _columns(outcomes)[:, counts > 0] @ counts[counts > 0]
        with np.errstate(all="ignore"):
            return {"perplexity": float(np.exp(total / tokens))}

    def notes(self, outcomes: Sequence[Loss]) -> list[str]:
        # Files with other tokenizers get notes that differ.
        return [f"The perplexity is for each of {sum(loss.tokens for loss in outcomes):,} tokens."]

    def in_words(self, outcome: Loss) -> str:
        return f"perplexity {math.exp(min(-self.quality(outcome), 700)):.4g}"

    def quality(self, outcome: Loss) -> float:
        return -outcome.total / max(outcome.tokens, 1)


@remembering
def _columns(outcomes: Sequence[Loss]) -> Array:
    return np.fromiter(outcomes, np.dtype((float, 2)), len(outcomes)).T


def _tokens(tokenize: Tokenize, text: str) -> list[int]:
    """Return the text's tokens after those that begin every text, and with none that end it."""
    whole = tokenize.loaded.encode("a")
    start = whole.ids[: [*whole.special_tokens_mask, 0].index(0)]
    return [*start, *tokenize.loaded.encode(text, add_special_tokens=False).ids]


def _losses(calls: network.Network, rows: Sequence[list[int]]) -> Array:
    """Return each row's summed loss. Tokens are read one by one, as in generation."""
    count, lengths = calls.filled(len(rows)), np.array(list(map(len, rows)))
    tokens, totals = np.zeros((count, lengths.max()), np.int64), np.zeros(len(rows))
    for row, own in zip(tokens, rows, strict=False):
        row[: len(own)] = own
    reader = decoder.Decoder(calls, count)
    for place in range(1, tokens.shape[1]):
        scores = reader.step(tokens[:, place - 1 : place], np.ones((count, 1), np.int64))
        going = np.flatnonzero(lengths > place)
        scores = scores[going].astype(np.float32, copy=False)
        scores -= scores.max(1, keepdims=True)
        own = scores[np.arange(len(going)), tokens[going, place]]
        totals[going] += np.log(np.exp(scores).sum(1)) - own
    return totals
