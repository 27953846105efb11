"""The answers of classifiers, encoders and segmenters: as steps, and as torch computes them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

import onnxport
from onnxport import Reference
from onnxport_generic.presets import Size, Step, Task, try_on

_RUN: Step = {"kind": "run"}


def labels_for(classes: int, file: Path | None, known: Sequence[str]) -> list[str]:
    """Return the user's names for the classes, or else the library's if it has one for each."""
    if file:
        return list(map(str, onnxport.read_labels(file, classes)))
    return list(known) if len(known) == classes else []


def width_of(output: Any) -> int:
    """Return the number of values of an output that is one row, and 0 for any other."""
    is_row = isinstance(output, Tensor) and output.ndim == 2 and len(output) == 1
    return output.shape[1] if is_row and output.is_floating_point() else 0


def classification(trial: nn.Module, batch: Tensor, scores: Tensor, labels: list[str]) -> Task:
    """Answer with the best class. `scores` is what the model `trial` gives for `batch`."""
    is_single = scores.shape[1] == 1
    activation: list[Step] = [{"kind": "sigmoid" if is_single else "softmax"}]
    # Logits would not stay within 0 and 1 on an input that is far too large.
    if _are_shares(scores) and _are_shares(try_on(trial, 100 * batch)):
        onnxport.notice("The model's scores lie within 0 and 1, so its steps apply no softmax.")
        activation = []

    def reference(model: nn.Module, batch: Tensor, size: Size) -> Reference:
        (scores,) = model(batch.clone())
        if activation:
            scores = scores.sigmoid() if is_single else scores.softmax(0)
        index, score = int(scores.argmax()), float(scores.max())
        found = {"index": index, "label": labels[index] if labels else index}
        if is_single and score < 0.5:
            return Reference(batch.numpy(), dict.fromkeys(found) | {"score": score})
        return Reference(batch.numpy(), found | {"score": score})

    classify = {"kind": "classify", "threshold": 0.5 if is_single else None}
    return Task([_RUN, *activation, classify], reference, labels)


def _are_shares(scores: Tensor) -> bool:
    return bool(0 <= scores.min() <= scores.max() <= 1)


def embedding() -> Task:
    def reference(model: nn.Module, batch: Tensor, size: Size) -> Reference:
        return Reference(batch.numpy(), {"embedding": model(batch.clone())[0].numpy()})

    return Task([_RUN, {"kind": "embedding"}], reference)


def segmentation(labels: list[str]) -> Task:
    """Answer with the best class at each pixel of the photograph."""

    def reference(model: nn.Module, batch: Tensor, size: Size) -> Reference:
        scores = functional.interpolate(model(batch.clone())["out"], size, mode="bilinear")
        return Reference(batch.numpy(), {"mask": scores[0].argmax(0).numpy()})

    steps = [_RUN, {"kind": "restore"}, {"kind": "argmax"}, {"kind": "mask"}]
    return Task(steps, reference, metadata={"labels": labels} if labels else {})
