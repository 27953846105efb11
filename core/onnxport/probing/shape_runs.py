"""Runs the model on shapes alone, which costs the same at any size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from onnxport._torch import capture
from onnxport._torch.fake import CannotFake, ShapesOnly
from onnxport.building.model.arrays import to_tensor
from onnxport.building.prepared import PreparedModel
from onnxport.probing.probes import Probe
from onnxport.spec import Sizes


@dataclass(frozen=True)
class ShapeRun:
    output_shapes: list[tuple[int, ...]]
    inner_shapes: list[tuple[int, ...]]
    """Of each operator's results, in the order in which they were made."""
    cost: int
    """The elements that a real run would read and write."""


@dataclass
class ShapeRunner:
    model: PreparedModel
    example: Probe

    def at(self, sizes: Sizes) -> ShapeRun:
        """Raises `CannotFake`, or else the error with which the model rejects these sizes."""
        if not self._works_on_example:
            raise CannotFake
        return self._run(sizes)

    @cached_property
    def _works_on_example(self) -> bool:
        try:
            return self._run(self.example.sizes).output_shapes == self.example.output_shapes
        except Exception:
            return False

    def _run(self, sizes: Sizes) -> ShapeRun:
        model, mode = self.model, ShapesOnly()
        examples = [to_tensor(array) for array in self.example.feed]
        shapes = [
            (*shape, *example.shape[len(shape) :])  # A complex number is a pair.
            for shape, example in zip(model.plan.shapes(sizes), examples, strict=True)
        ]
        inputs = mode.inputs(shapes, [example.dtype for example in examples])
        model.snapshot.restore()
        try:
            # Libraries leave out their checks on values when they are told of a capture.
            with torch.no_grad(), capture.as_if_capturing(), mode:
                outputs = [tuple(output.shape) for output in model.program(*inputs)]
        finally:
            model.snapshot.restore()
        return ShapeRun(outputs, mode.shapes, mode.cost)
