"""The texts that a language model is calibrated and judged on: the user's, or its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from onnxport._runner import decoder, errors, network, pipeline, state
from onnxport._runner.steps.generation import Generate
from onnxport._runner.steps.tokens import Tokenize
from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport.errors import InputError
from onnxport.precision.language.samples import read_text
from onnxport.spec import Array

USERS = "your samples"
_LENGTH = 256
_CALIBRATION_ROWS, _SCORED_ROWS = 24, 16
_LONG_PROMPT, _AFTER_THE_PROMPT = 2100, 32
"""fp16 counts exactly up to 2,048."""
_COMMON_TOKENS = 8000
_RECENT, _MOST_REPEATS = 8, 4
_FREE = -1
"""Stands for a token that the model is to choose."""
_REQUESTS = (
    "Explain how tides come about.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 2.5 hours. How fast is it? Show each step.",
    "Write a short biography of a painter of the 19th century.",
    "What should I cook tonight? I have rice, eggs and leeks.",
    "Tell a story about a lighthouse keeper.",
    "Summarize the history of a city of your choice, with dates.",
    "Écris une lettre à un ami.",
)


@dataclass(frozen=True)
class Texts:
    """A batch of texts, padded on the left."""

    label: str
    tokens: Array
    mask: Array
    given: int = 1
    """How many tokens the first call reads. Each later one is predicted, and then read."""
    expected: list[Sequence[Array]] = field(default_factory=list)
    """For each of those, the logarithms of float32's probabilities."""

    def first(self, count: int) -> Texts:
        """Return the same texts, cut after so many tokens."""
        tokens, mask = self.tokens[:, :count], self.mask[:, :count]
        return replace(self, tokens=tokens, mask=mask, expected=self.expected[: count - self.given])

    def feeds(self, calls: network.Network, rows: int) -> list[dict[str, Array]]:
        """Return the inputs by name that read each text whole, so many rows at a time."""
        names = (pair.input for pair in calls.state)
        initial, feeds = dict(zip(names, state.Carrier(calls).initial(), strict=True)), []
        for cut in (slice(at, at + rows) for at in range(0, len(self.tokens), rows)):
            known = decoder.first_feed(calls, self.tokens[cut], self.mask[cut]) | initial
            feeds.append({t.name: network.cast(known[t.name], t) for t in calls.inputs})
        return feeds

    def predictions(self, calls: network.Network) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield each place with the logarithms of the probabilities of its token in each row."""
        reader, start = decoder.Decoder(calls, len(self.tokens)), 0
        for place in range(self.given, self.tokens.shape[1]):
            scores = reader.step(self.tokens[:, start:place], self.mask[:, start:place])
            yield place, torch.tensor(scores).float().log_softmax(1)
            start = place


@dataclass(frozen=True)
class Part:
    """The texts on which a file is scored."""

    texts: list[Texts]
    long: list[Texts]
    """The same joined into one long prompt, if the model takes one."""

    @property
    def count(self) -> int:
        return sum(len(batch.tokens) for batch in self.texts)


@dataclass(frozen=True)
class Corpus:
    calibration: list[Texts]
    choosing: Part
    held_out: Part
    """Only a file that has been chosen is run on it."""
    has_samples: bool


def gather_texts(
    calls: network.Network,
    steps: pipeline.Pipeline,
    samples: Path | None,
    held_out: Path | None,
    calibrates: bool,
    arrays: ArrayStore,
    seed: int,
) -> Corpus:
    """Split the user's texts, and let the float32 model write whatever is lacking."""
    assert isinstance(steps.inference, Generate)
    lengths = [calls.range_of(t.shape[1]).max for t in calls.inputs[:1]]
    limit = min(filter(None, (steps.inference.max_length, *lengths)), default=2**31)
    writer = _Writer(calls, steps, min(_LENGTH, limit), arrays, np.random.default_rng(seed))
    given, apart = writer.rows_of(samples), writer.rows_of(held_out)
    if not held_out:
        # In one piece, since neighbouring rows of a document are alike.
        count = -(-len(given) // 3) if calibrates else len(given)
        given, apart = given[: len(given) - count], given[len(given) - count :]
    given, half = _spread(given, _CALIBRATION_ROWS), len(apart) // 2
    lacking = _CALIBRATION_ROWS - len(given) if calibrates else 0
    calibration = [*given, *writer.beginnings(lacking)] if calibrates else []
    choosing = writer.part(apart[:half], limit)
    return Corpus(
        writer.written("calibration", calibration, is_judged=False),
        choosing,
        writer.part(apart[half:], limit),
        bool(apart),
    )


def _spread(rows: list[list[int]], most: int) -> list[list[int]]:
    picks = np.unique(np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int))
    return [rows[index] for index in picks]


@dataclass(frozen=True)
class _Writer:
    calls: network.Network
    steps: pipeline.Pipeline
    length: int
    arrays: ArrayStore
    rng: np.random.Generator

    def rows_of(self, path: Path | None) -> list[list[int]]:
        """Join the texts of a file or a folder, and cut their tokens into rows of one length."""
        if path is None:
            return []
        if (tokenize := self._tokenize) is None:
            raise InputError(
                f"The file has no tokenizer with which to read {path}.",
                "Drop it, and the model is judged on text that it writes itself.",
            )
        ids = tokenize.loaded.encode(read_text(path, self.steps), add_special_tokens=False).ids
        start = self._start()
        if len(ids) < 2:
            raise InputError(f"{path} holds only one token.", "Give a few pages of text.")
        room = self.length - len(start)
        return [[*start, *ids[at : at + room]] for at in range(0, len(ids) - 1, room)]

    def part(self, given: list[list[int]], limit: int) -> Part:
        """Make the texts to score on, of the user's rows first. No prompt exceeds `limit`."""
        given = _spread(given, _SCORED_ROWS)
        lacking = _SCORED_ROWS - len(given)
        texts = [
            *self.written(USERS, given, is_judged=True),
            *self.written("its own text", self.beginnings(lacking), is_judged=True),
        ]
        joined = np.concatenate([batch.tokens[batch.mask == 1] for batch in texts])
        joined = joined[None, : min(_LONG_PROMPT + _AFTER_THE_PROMPT, limit)]
        after = min(_AFTER_THE_PROMPT, joined.shape[1] // 2)
        long = Texts("after a long prompt", joined, np.ones_like(joined), joined.shape[1] - after)
        takes_one = self.calls.filled(1) == 1
        return Part(texts, [self.completed(long, is_judged=True)] if takes_one else [])

    def beginnings(self, count: int) -> list[list[int]]:
        """Begin a quarter of the texts with a request, and the rest with any word."""
        rows, known = [], self.calls.outputs[0].shape[-1]
        common = min(known, _COMMON_TOKENS) if isinstance(known, int) else 100
        for number in range(count):
            row = [*self._start(), int(self.rng.integers(common))]
            if number % 4 == 3 and self.steps.can_prepare:
                row = self._request(_REQUESTS[self.rng.integers(len(_REQUESTS))]) or row
            rows.append([*row, *[_FREE] * (self.length - len(row))])
        return rows

    def written(self, label: str, rows: list[list[int]], is_judged: bool) -> list[Texts]:
        """Put the rows into batches that the file takes, and fill in their free tokens."""
        allowed = self.calls.range_of(self.calls.inputs[0].shape[0])
        size, batches = allowed.max or max(len(rows), 1), []
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            part = [part[index % len(part)] for index in range(allowed.filled(len(part)))]
            # Rows of unlike lengths put the padding to the test as well.
            part = [row[: max(len(row) - is_judged * (n % 4), 2)] for n, row in enumerate(part)]
            tokens = decoder.padded([np.array([row]) for row in part], on_the_left=True)
            mask = decoder.padded([np.ones((1, len(r)), np.int64) for r in part], on_the_left=True)
            batches.append(self.completed(Texts(label, tokens, mask), is_judged))
        return batches

    def completed(self, batch: Texts, is_judged: bool) -> Texts:
        """Draw each free token by the model's own probabilities, and keep those if it is judged."""
        tokens, expected = batch.tokens, []
        if is_judged or (tokens == _FREE).any():
            context.progress(f"Running the float32 file on {tokens.size:,} tokens ({batch.label})")
            for place, logs in batch.predictions(self.calls):
                sums = logs.exp().cumsum(1).numpy()
                for row in np.flatnonzero(tokens[:, place] == _FREE):
                    tokens[row, place] = self._drawn(sums[row], tokens[row, :place])
                if is_judged:
                    expected.append(self.arrays.keep([logs.clamp(min=-6e4).half().numpy()]))
        return replace(batch, expected=expected)

    def _drawn(self, sums: Array, before: Array) -> int:
        """Draw a token by its cumulative probability. A text that is stuck would show no error."""
        token = min(sums.searchsorted(np.float32(self.rng.random()) * sums[-1]), len(sums) - 1)
        is_stuck = np.count_nonzero(before[-_RECENT:] == token) >= _MOST_REPEATS
        return int(self.rng.integers(min(len(sums), _COMMON_TOKENS)) if is_stuck else token)

    @property
    def _tokenize(self) -> Tokenize | None:
        return next((step for step in self.steps.steps if isinstance(step, Tokenize)), None)

    def _start(self) -> list[int]:
        """Return the special tokens that the tokenizer puts before every text."""
        if (tokenize := self._tokenize) is None:
            return []
        encoding = tokenize.loaded.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def _request(self, text: str) -> list[int]:
        try:
            ids = self.steps.prepare(text).values[0].tolist()
        except errors.BadFile:
            return []
        return ids if len(ids) <= self.length // 2 else []
