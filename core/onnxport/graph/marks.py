"""The nodes that show, in a flat trace, where a loop or a branch begins and ends.

Such a trace holds one turn of each lifted loop and both sides of each lifted branch. The marks,
with their inputs, are:

    loop:    index(), carried(first value)...,
             loop(count, test, index, next test, carried..., next values...), result(loop, ...)...
    branch:  sides(), branch(condition, sides, values if true..., values if false...),
             result(branch, ...)...

A Python list whose length varies is an ONNX sequence. An exporter knows only tensors, so there it
is a tensor with one more axis in front, and its operators are marks too.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import onnx

DOMAIN, OPERATOR = "onnxport", "Mark"
Shape = Sequence[int | None]


@dataclass(frozen=True)
class Mark:
    role: str
    """One of those above, or the name of an operator on sequences."""
    region: str = ""
    """What the name of the Loop or the If starts with."""
    position: int = 0
    """Which of the region's results it is, or the axis along which a sequence is joined."""
    like: Sequence[int] = ()
    """The positions of the inputs that tell its shape. Without any, only its rank is known."""
    varies: bool = False
    """Its shape may depend on the values of the model's inputs."""
    is_sequence: bool = False
    dtype: str = ""
    rank: int = 0

    @classmethod
    def parse(cls, text: str | bytes) -> Mark:
        return cls(**json.loads(text))

    @classmethod
    def of(cls, node: onnx.NodeProto) -> Mark | None:
        return cls.parse(node.attribute[0].s) if node.domain == DOMAIN else None

    @property
    def text(self) -> str:
        return json.dumps(asdict(self))

    def shape(self, inputs: Sequence[Shape | None]) -> list[int | None]:
        """Return the sizes that are known, given the shapes of the inputs."""
        shapes = [self._from(list(s)) if (s := inputs[n]) is not None else [] for n in self.like]
        if not shapes or any(len(shape) != self.rank for shape in shapes):
            return [None] * self.rank
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]

    def _from(self, shape: list[int | None]) -> list[int | None]:
        if self.role == "SequenceInsert":
            return [None, *shape]
        if self.role in ("Stack", "Concat"):
            before, after = shape[1:][: self.position], shape[1:][self.position :]
            return [*before, None, *(after if self.role == "Stack" else after[1:])]
        return shape
