"""Word and character error, for any model that answers with a text."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from onnxport._runner import data, pipeline
from onnxport.errors import InputError
from onnxport.evaluating import examples
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.spec import Array

_OF_A_FILE = ("text", "label", "transcription", "transcript", "sentence", "target")
_OF_A_TEXT = ("label", "target", "reference", "translation", "summary")
_LONGEST_SHOWN = 200


class Edits(NamedTuple):
    word_errors: int
    words: int
    character_errors: int
    characters: int
    said: str
    has_same_letters: bool = False
    """For the word accuracy of text recognition."""


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    if path.is_dir() and not examples.table_in(path):
        raise InputError(
            f"{path} has no table of texts.", "Name one with the columns file and text."
        )
    found = examples.examples_in(path, steps, _OF_A_TEXT if steps.takes_text else _OF_A_FILE)
    is_speech = steps.steps[0].kind == "decode_audio"
    return Transcription(found, steps, as_spoken if is_speech else as_written)


def as_written(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def as_spoken(text: str) -> str:
    """Return the words without case and punctuation, which nobody hears."""
    kept = text.casefold().replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")
    return as_written("".join(" " if unicodedata.category(c)[0] == "P" else c for c in kept))


class Transcription(Task[Edits]):
    def __init__(
        self, found: Sequence[Example], steps: pipeline.Pipeline, normalized: Callable[[str], str]
    ) -> None:
        self.examples, self._normalized = found, normalized
        self.description = examples.counted(found, steps)
        for example in found:
            if isinstance(example.truth, list | dict):
                raise InputError(f"{example.name} does not have one text as its label.")
        errors = [Metric(f"{unit}_error", True, (0, np.inf)) for unit in ("word", "character")]
        is_picture = steps.steps[0].kind == "decode_image"
        self.metrics = [*(errors[::-1] if is_picture else errors), Metric("exact_match")]
        if getattr(steps.inference, "do_sample", False):
            self.settings = {"do_sample": False}

    def outcome(self, example: Example, answer: data.Answer | None) -> Edits:
        said = answer["text"] if answer else ""
        truth, text = self._normalized(str(example.truth)), self._normalized(said)
        words = Levenshtein.distance(truth.split(), text.split()), len(truth.split())
        return Edits(*words, Levenshtein.distance(truth, text), len(truth), said[:_LONGEST_SHOWN])

    def hits(self, outcomes: Sequence[Edits]) -> dict[str, Array]:
        return {"exact_match": _columns(outcomes)[2] == 0}

    def figures(self, outcomes: Sequence[Edits], counts: Array) -> dict[str, float]:
        word_errors, words, character_errors, characters = (_columns(outcomes) @ counts).tolist()
        exact = int(counts @ self.hits(outcomes)["exact_match"])
        return {
            "word_error": word_errors / (words or np.nan),
            "character_error": character_errors / (characters or np.nan),
            "exact_match": exact / (int(counts.sum()) or np.nan),
        }

    def in_words(self, outcome: Edits) -> str:
        return outcome.said

    def quality(self, outcome: Edits) -> float:
        return -outcome.character_errors / max(outcome.characters, 1)


@remembering
def _columns(outcomes: Sequence[Edits]) -> Array:
    return np.fromiter((edits[:4] for edits in outcomes), np.dtype((int, 4)), len(outcomes)).T
