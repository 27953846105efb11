"""Gives `Model.labels` to the classes of an output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnxport._support import context
from onnxport._support.files.labels import for_classes
from onnxport.building.steps.pixel_steps import Entry
from onnxport.errors import InputError
from onnxport.spec import Array


def labels_of(labels: Sequence[str] | Mapping[int, str], scores: Array, name: str) -> list[str]:
    """Return a label for each column of the scores, or raise if the two do not fit."""
    if scores.ndim < 2 or set(scores.shape[2:]) - {1} or scores.dtype.kind in "iubc":
        raise InputError(
            f"Labels name the columns of scores as [batch, classes], and {name} is "
            f"{scores.dtype} {list(scores.shape)}.",
            "Drop --labels, or choose the scores with --outputs.",
        )
    return for_classes(labels, scores.shape[1])


def classifying_steps(scores_at: Callable[[float], Array]) -> list[Entry]:
    """Return the steps that turn scores into a class, with a softmax if they are logits.

    `scores_at` runs the model on noise of some gain. Logits would not stay within 0 and 1.
    """
    # A single score says yes or no.
    is_single = scores_at(1.0).shape[1] == 1
    classify = {"kind": "classify", "threshold": 0.5 if is_single else None}
    runs = (scores_at(gain) for gain in (1.0, 100.0))
    if all(0 <= scores.min() <= scores.max() <= 1 for scores in runs):
        context.notice("The model's scores lie within 0 and 1, so its steps apply no softmax.")
        return [classify]
    return [{"kind": "sigmoid" if is_single else "softmax"}, classify]
