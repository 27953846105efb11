"""Arithmetic and layout, for values of any shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from ..data import Data
from ..settings import Between
from ..step import AxisIndex, Step


@dataclass(frozen=True, kw_only=True)
class Reverse(Step):
    """Reverses an axis, as from RGB to BGR."""

    kind: ClassVar[str] = "reverse"
    keeps_size: ClassVar[bool] = True

    axis: AxisIndex = -1

    def apply(self, data: Data) -> None:
        data.values = np.flip(data.values, self.axis)


@dataclass(frozen=True, kw_only=True)
class MoveAxis(Step):
    """Moves an axis, as to put the channels first."""

    kind: ClassVar[str] = "move_axis"
    keeps_size: ClassVar[bool] = True

    axis: AxisIndex
    to: AxisIndex

    def apply(self, data: Data) -> None:
        data.values = np.moveaxis(data.values, self.axis, self.to)


@dataclass(frozen=True, kw_only=True)
class GroupRows(Step):
    """Splits the first axis into several."""

    kind: ClassVar[str] = "group_rows"

    sizes: list[Annotated[int, Between(-1, 2**14)]]
    """One may be -1, for what is left."""

    def apply(self, data: Data) -> None:
        data.values = data.values.reshape(*self.sizes, *data.values.shape[1:])


@dataclass(frozen=True, kw_only=True)
class Normalize(Step):
    """Computes (value - mean) / std for each channel, in float32."""

    kind: ClassVar[str] = "normalize"
    keeps_size: ClassVar[bool] = True

    mean: list[float]
    std: list[float]
    axis: AxisIndex = 1

    def __post_init__(self) -> None:
        if not (self.mean and self.std and all(self.std)):
            raise ValueError("needs a mean, and a std that is not zero")

    def apply(self, data: Data) -> None:
        values = data.values.astype(np.float32, order="C")
        shape = [1] * values.ndim
        shape[self.axis] = -1
        values -= np.array(self.mean, np.float32).reshape(shape)
        values /= np.array(self.std, np.float32).reshape(shape)
        data.values = values


@dataclass(frozen=True, kw_only=True)
class Softmax(Step):
    """Turns logits into probabilities along an axis."""

    kind: ClassVar[str] = "softmax"

    axis: AxisIndex = 1

    def apply(self, data: Data) -> None:
        values = data.values.astype(np.float32)
        values -= values.max(self.axis, keepdims=True)
        np.exp(values, out=values)
        values /= values.sum(self.axis, keepdims=True)
        data.values = values


@dataclass(frozen=True, kw_only=True)
class Sigmoid(Step):
    """Turns each logit into a probability."""

    kind: ClassVar[str] = "sigmoid"

    def apply(self, data: Data) -> None:
        data.values = 1 / (1 + np.exp(-data.values.astype(np.float32, copy=False)))


@dataclass(frozen=True, kw_only=True)
class Log(Step):
    """Takes the natural logarithm, which turns probabilities back into logits."""

    kind: ClassVar[str] = "log"

    def apply(self, data: Data) -> None:
        data.values = np.log(np.maximum(data.values, np.finfo(np.float32).tiny, dtype=np.float32))


@dataclass(frozen=True, kw_only=True)
class AverageRows(Step):
    """Takes the mean over the rows, such as the views of a video."""

    kind: ClassVar[str] = "average_rows"

    def apply(self, data: Data) -> None:
        data.values = data.values.mean(0, np.float32, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class UnitLength(Step):
    """Scales each row to a Euclidean length of 1."""

    kind: ClassVar[str] = "unit_length"

    def apply(self, data: Data) -> None:
        data.values = data.values / np.linalg.norm(data.values, axis=1, keepdims=True).clip(1e-12)
