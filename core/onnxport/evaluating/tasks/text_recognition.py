"""Word accuracy beside the character and word error, for models that read an image of a text."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import data, pipeline
from onnxport.errors import InputError
from onnxport.evaluating import classes, examples
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.evaluating.tasks import image_files, transcription
from onnxport.evaluating.tasks.text_annotations import has_data_list, read_data_list
from onnxport.evaluating.tasks.transcription import Edits, Transcription, as_written
from onnxport.spec import Array


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    if path.is_dir() and not examples.table_in(path):
        path = image_files.find_json(path, "textrecog") or path
    document = None
    if path.is_file() and path.suffix.lower() == ".json":
        with suppress(InputError):  # It may be JSON lines.
            document = image_files.read_json(path)
    if has_data_list(document):
        return TextRecognition(read_data_list(document, path, '{"text": "..."}', _text), steps)
    return TextRecognition(transcription.read(path, steps, metadata).examples, steps)


def _text(file: Path, entry: Any) -> tuple[Path, str]:
    if len(instances := entry["instances"]) != 1 or "polygon" in instances[0]:
        raise ValueError("it marks texts in a picture, and the model reads a crop of one")
    if not isinstance(text := instances[0]["text"], str | int):
        raise ValueError("it has no text")
    return file, str(text)


def _letters(text: str) -> str:
    """Return the letters and digits of any script, in lower case."""
    return "".join(c for c in as_written(text).lower() if unicodedata.category(c)[0] in "LMN")


class TextRecognition(Transcription):
    def __init__(self, found: Sequence[Example], steps: pipeline.Pipeline) -> None:
        super().__init__(found, steps, as_written)
        self.metrics = [Metric("word_accuracy"), *self.metrics]
        dictionary = getattr(steps.steps[-1], "dictionary", [])
        known = {entry for entry in dictionary if len(entry) == 1}
        written = Counter(c for example in found for c in as_written(str(example.truth)))
        self._unknown = [c for c, _ in written.most_common() if c not in known]
        letters = Counter(_letters("".join(written.elements())))
        readable = set(_letters("".join(known)))
        if 2 * sum(letters[c] for c in readable) < letters.total():
            raise InputError(
                f"The model lacks most letters of the labels: {classes.shown(self._unknown)}."
                f"\nThe model has {len(known)}: {classes.shown(sorted(known))}.",
                "Give data in the script that it was trained on.",
            )

    def outcome(self, example: Example, answer: data.Answer | None) -> Edits:
        is_read = answer is not None and _letters(answer["text"]) == _letters(str(example.truth))
        return super().outcome(example, answer)._replace(has_same_letters=is_read)

    def hits(self, outcomes: Sequence[Edits]) -> dict[str, Array]:
        return {"word_accuracy": _are_read(outcomes), **super().hits(outcomes)}

    def figures(self, outcomes: Sequence[Edits], counts: Array) -> dict[str, float]:
        share = float(counts @ _are_read(outcomes) / (counts.sum() or np.nan))
        return {"word_accuracy": share, **super().figures(outcomes, counts)}

    def notes(self, outcomes: Sequence[Edits]) -> list[str]:
        note = (
            f"The model cannot write {classes.shown(self._unknown)}, which the labels have. Only "
            "word_accuracy ignores case and symbols."
        )
        return [note] * bool(self._unknown)


@remembering
def _are_read(outcomes: Sequence[Edits]) -> Array:
    return np.array([outcome.has_same_letters for outcome in outcomes], bool)
