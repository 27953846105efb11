"""Chooses the task that a model's steps answer, and reads the data for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxport._runner import pipeline
from onnxport.errors import InputError
from onnxport.evaluating.task import Task
from onnxport.evaluating.tasks import (
    classification,
    detection,
    entities,
    perplexity,
    reidentification,
    segmentation,
    similarity,
    text_detection,
    text_recognition,
    transcription,
)

Reader = Callable[[Path, pipeline.Pipeline, Mapping[str, Any]], Task[Any]]
"""Takes the data, the steps, and the file's metadata, such as its `labels`."""


def _either(is_first: Callable[[pipeline.Pipeline], bool], first: Reader, other: Reader) -> Reader:
    return lambda path, steps, facts: (first if is_first(steps) else other)(path, steps, facts)


READERS: dict[str, Reader] = {
    "classify": _either(similarity.gives_one_score, similarity.read, classification.read),
    "embedding": _either(reidentification.takes_images, reidentification.read, similarity.read),
    "boxes": detection.read,
    "mask": segmentation.read,
    "text_regions": text_detection.read,
    "entities": entities.read,
    "decode_speech": transcription.read,
    "decode_text": text_recognition.read,
    "detokenize": _either(perplexity.continues_texts, perplexity.read, transcription.read),
}
"""By the kind of the last step."""


def read_task(
    path: Path, steps: pipeline.Pipeline | None, metadata: Mapping[str, Any]
) -> Task[Any]:
    """Read the data. A model without a step that answers is taken for a classifier."""
    if not path.exists():
        raise InputError(f"The data at {path} do not exist.", "Check the path.")
    if steps and (missing := [one for one in steps.missing if one in steps.steps[steps.call :]]):
        raise InputError(
            f"No step can express {missing[0].name}, so the model has no answers to score.",
            "Score its outputs with the framework's own evaluator.",
        )
    if steps is None or (last := steps.steps[-1]).role != "answer":
        return classification.read(path, steps, metadata)
    if last.kind not in READERS:
        raise InputError(f"There is no metric for the answers of the step {last.kind}.")
    return READERS[last.kind](path, steps, metadata)
