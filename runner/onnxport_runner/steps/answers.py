"""The last steps, which turn the values into the answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from ..data import Data
from ..errors import BadFile
from ..step import Count, Role, Step


@dataclass(frozen=True, kw_only=True)
class Answering(Step):
    role: ClassVar[Role] = "answer"


@dataclass(frozen=True, kw_only=True)
class Classify(Answering):
    """Answers with the classes that score highest."""

    kind: ClassVar[str] = "classify"

    top: Count = 5
    threshold: float | None = None
    """If no score reaches it, the answer has no label."""
    labels: list[str] = field(default_factory=list)
    """Without them, a class's label is its index."""

    def apply(self, data: Data) -> None:
        scores = data.values.ravel().astype(float)
        if len(data.values) != 1 or len(self.labels) not in (0, len(scores)):
            raise BadFile(f"the shape {list(data.values.shape)} is not a score for each label")
        if np.isnan(scores).any():
            raise BadFile("the scores are not numbers")
        top = [
            {
                "label": self.labels[index] if self.labels else index,
                "score": float(scores[index]),
                "index": index,
            }
            for index in np.argsort(-scores, kind="stable")[: self.top].tolist()
        ]
        data.answer = {**top[0], "top": top}
        if self.threshold is not None and data.values.max() < self.threshold:
            data.answer |= {"label": None, "index": None}


@dataclass(frozen=True, kw_only=True)
class Embedding(Answering):
    """Answers with the values as one vector."""

    kind: ClassVar[str] = "embedding"

    def apply(self, data: Data) -> None:
        data.answer = {"embedding": data.values.ravel()}


@dataclass(frozen=True, kw_only=True)
class Mask(Answering):
    """Answers with the values as a mask, in the file's own order of axes."""

    kind: ClassVar[str] = "mask"

    def apply(self, data: Data) -> None:
        mask = np.moveaxis(data.values[0], 0, -1)
        mask = mask.swapaxes(0, 1) if data.is_width_first else mask
        as_bytes = mask.astype(np.uint8)
        mask = as_bytes if np.array_equal(as_bytes, mask) else mask
        data.answer = {"mask": mask[..., 0] if mask.shape[-1] == 1 else mask}


@dataclass(frozen=True, kw_only=True)
class Missing(Step):
    """The consumer must supply this step of the framework, which no kind can express."""

    kind: ClassVar[str] = "missing"

    name: str

    def apply(self, data: Data) -> None:
        data.answer = {"outputs": data.outputs, "missing_step": self.name}


@dataclass(frozen=True, kw_only=True)
class LeftOut(Step):
    """Names a step of the framework that the answer is made without, to warn the user."""

    kind: ClassVar[str] = "left_out"

    name: str

    @property
    def warning(self) -> str:
        return f"The file leaves out {self.name}, so its answers may be worse than the model's."

    def apply(self, data: Data) -> None:
        pass
