"""F1 of named entities. One is found if its type and both of its ends are right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxport._runner import data, network, pipeline, step
from onnxport._runner.steps.tokens import Entities
from onnxport.errors import InputError
from onnxport.evaluating import classes, examples, tables
from onnxport.evaluating.tables import Row
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.spec import Array

_COLUMNS = {
    "tokens": ("tokens", "words"),
    "tags": ("tags", "ner_tags", "labels"),
    "text": ("text",),
    "spans": ("spans", "entities", "label"),
}
_PREFIXES = ("B-", "I-", "E-", "S-", "L-", "U-")
_LONGEST_SHOWN = 200

Span = tuple[int, int, str]
"""Where an entity starts and ends among the characters, and its type."""


class Truth(NamedTuple):
    spans: list[Span]
    words: list[tuple[int, int]] | None = None
    """Where each word starts and ends, if the data gives a tag for each."""


class Found(NamedTuple):
    right: tuple[str, ...]
    """The types of those that were found."""
    wanted: tuple[str, ...]
    given: int
    said: str


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    last = steps.steps[-1]
    assert isinstance(last, Entities)
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Name a file of JSON lines, or a CoNLL file.")
    is_json = path.suffix.lower() in tables.JSON_SUFFIXES
    rows = tables.rows_in(path, _COLUMNS, optional=list(_COLUMNS)) if is_json else _conll(path)
    return Recognition(rows, path, steps, last.labels)


def _conll(path: Path) -> Iterator[Row]:
    """Yield the sentences of a file with a word first and a tag last on each line."""
    lines = enumerate(map(str.split, tables.lines_in(path)), 1)
    for is_sentence, group in groupby(lines, lambda line: bool(line[1])):
        block = list(group)
        while (
            is_sentence and block and block[0][1][0] in ("-DOCSTART-", "#") and not _is_hash(block)
        ):
            block.pop(0)
        if not (is_sentence and block):
            continue
        for number, cells in block:
            if len(cells) < 2:
                raise Row(path, number, {}).error("it is not a word and its tag")
        tokens, tags = ([cells[n] for _, cells in block] for n in (0, -1))
        yield Row(path, block[0][0], {"tokens": tokens, "tags": tags})


def _is_hash(block: Sequence[tuple[int, list[str]]]) -> bool:
    """Tell the word # from the start of a comment."""
    first = block[0][1]
    return first[0] == "#" and (first[-1] == "O" or first[-1].startswith(_PREFIXES))


class Recognition(Task[Found]):
    metrics = (Metric("f1"), Metric("precision"), Metric("recall"))

    def __init__(
        self, rows: Iterator[Row], path: Path, steps: pipeline.Pipeline, labels: Sequence[str]
    ) -> None:
        self._labels, self._has_indices = labels, False
        self.examples = examples.some(map(self._example, rows), path)
        counts = Counter(kind for one in self.examples for *_, kind in one.truth.spans)
        if not counts:
            raise InputError(f"{path} marks no entities.", "Check its tags.")
        self._own = sorted({_split(label)[1] for label in labels} - {"O"})
        found = classes.by_name(counts, self._own)
        if unknown := sorted(set(counts) - set(found)):
            raise InputError(
                f"The data's types {classes.shown(unknown)} do not match the model's: "
                f"{classes.shown(self._own)}.",
                "Rename them, or give --labels a file with the data's name for each tag, in order.",
            )
        self._types = {kind: self._own[index] for kind, index in found.items()}
        self.description = (
            f"{examples.counted(self.examples, steps)} with {counts.total():,} entities"
        )

    def _example(self, row: Row) -> Example:
        tokens, tags, text, spans = (row.cells.get(name) for name in _COLUMNS)
        if isinstance(tokens, list) and isinstance(tags, list):
            if not tokens or len(tokens) != len(tags):
                raise row.error(f"it has {len(tokens)} tokens and {len(tags)} tags")
            tokens = list(map(str, tokens))
            starts = accumulate((len(token) + 1 for token in tokens), initial=0)
            words = [(at, at + len(token)) for at, token in zip(starts, tokens, strict=False)]
            marked = _spans([self._tag(tag, row) for tag in tags], words)
            return Example(row.name, " ".join(tokens), Truth(marked, words))
        if not (isinstance(text, str) and isinstance(spans, list)):
            raise row.error("it has neither tokens and tags, nor text and spans", "Give either.")
        return Example(row.name, text, Truth([_span(span, text, row) for span in spans]))

    def _tag(self, tag: Any, row: Row) -> str:
        if (tag := str(tag)) in self._labels or not tag.isdecimal():
            return tag
        if int(tag) >= len(self._labels):
            raise row.error(f"it has the tag {tag}, and the model {classes.shown(self._labels)}")
        self._has_indices = True
        return self._labels[int(tag)]

    def steps_for(self, steps: pipeline.Pipeline | None, calls: network.Network) -> list[step.Step]:
        return [*super().steps_for(steps, calls)[:-1], _Tagging(labels=list(self._labels))]

    def outcome(self, example: Example, answer: data.Answer | None) -> Found:
        text, (spans, words) = example.source, example.truth
        if answer is None:
            given = []
        elif words:
            # A word has the tag of its first token, which is how these models are trained.
            tags = [answer["tags"].get(start, "O") for start, _ in words]
            given = _spans(tags, words)
        else:
            given = [_trimmed(e["start"], e["end"], e["label"], text) for e in answer["entities"]]
        wanted = sorted({(start, end, self._types[kind]) for start, end, kind in spans})
        right = tuple(span[2] for span in wanted if span in given)
        return Found(right, tuple(span[2] for span in wanted), len(given), _shown(given, text))

    def figures(self, outcomes: Sequence[Found], counts: Array) -> dict[str, float]:
        right, wanted, given = (_columns(outcomes) @ counts).tolist()
        return {
            "f1": 2 * right / (wanted + given or np.nan),
            "precision": right / (given or 1),
            "recall": right / (wanted or np.nan),
        }

    def by_class(self, outcomes: Sequence[Found]) -> dict[str, tuple[float, int]]:
        right = Counter(kind for one in outcomes for kind in one[0])
        wanted = Counter(kind for one in outcomes for kind in one[1])
        return {kind: (right[kind] / count, count) for kind, count in wanted.items()}

    def notes(self, outcomes: Sequence[Found]) -> list[str]:
        lacking = sorted(set(self._own) - set(self._types.values()))
        indices = f"The tags are taken as indices of the model's: {classes.shown(self._labels)}."
        extra = (
            f"The data marks no {classes.shown(lacking)}, so each that is found counts as wrong."
        )
        return [indices] * self._has_indices + [extra] * bool(lacking)

    def in_words(self, outcome: Found) -> str:
        return outcome.said

    def truth_in_words(self, example: Example) -> str:
        return _shown(example.truth.spans, example.source)

    def quality(self, outcome: Found) -> float:
        return 2 * len(outcome.right) - len(outcome.wanted) - outcome.given


@remembering
def _columns(outcomes: Sequence[Found]) -> Array:
    rows = ((len(one.right), len(one.wanted), one.given) for one in outcomes)
    return np.fromiter(rows, np.dtype((int, 3)), len(outcomes)).T


def _shown(spans: Sequence[Span], text: str) -> str:
    return ", ".join(f"{text[a:b]} ({kind})" for a, b, kind in spans)[:_LONGEST_SHOWN] or "none"


def _split(tag: str) -> tuple[str, str]:
    return (tag[0], tag[2:]) if tag.startswith(_PREFIXES) else ("I", tag)


def _spans(tags: Sequence[str], words: Sequence[tuple[int, int]]) -> list[Span]:
    """Join the words of each entity. As in CoNLL's scoring, an I- may also begin one."""
    spans, unfinished = list[Span](), None
    for (prefix, kind), (start, end) in zip(map(_split, tags), words, strict=True):
        if kind == unfinished and prefix in "IEL":
            start = spans.pop()[0]
        if kind != "O":
            spans.append((start, end, kind))
        unfinished = kind if prefix in "BI" and kind != "O" else None
    return spans


def _span(given: Any, text: str, row: Row) -> Span:
    if isinstance(given, dict):
        given = [given.get("start"), given.get("end"), given.get("label", given.get("type"))]
    match given:
        case [int(start), int(end), str(kind)] if 0 <= start < end <= len(text):
            return _trimmed(start, end, kind, text)
    raise row.error('a span is not like {"start": 0, "end": 5, "label": "PER"} within the text')


def _trimmed(start: int, end: int, kind: str, text: str) -> Span:
    words = text[start:end]
    return end - len(words.lstrip()), start + len(words.rstrip()), kind


@dataclass(frozen=True, kw_only=True)
class _Tagging(Entities):
    """Answers with the entities, and with the tag of the first token at each character."""

    def apply(self, data: data.Data) -> None:
        super().apply(data)
        tags, encoding = dict[int, str](), data.encoding
        for position in np.flatnonzero(np.logical_not(encoding.special_tokens_mask)).tolist():
            start, end = encoding.offsets[position].tolist()
            for character in range(start, max(end, start + 1)):
                tags.setdefault(character, self.labels[data.values[0, position].argmax()])
        data.marks["tags"] = tags
