"""A program that takes a given route, and can show what it decided on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch

from onnxport._torch import tracer
from onnxport.building.model.location import module_names
from onnxport.building.model.outputs import Keys, keys_of
from onnxport.building.model.program import Program
from onnxport.exporting.steering.conversions import Shadow, shadowed
from onnxport.exporting.steering.decisions import Decision, Route, Steering

Part = Literal["outputs", "conditions", "operands"]
ALL_PARTS: Sequence[Part] = ("outputs", "conditions", "operands")


class LeftPath(Exception):
    """The model took other decisions than those of the path that it was sent down."""


@dataclass(frozen=True)
class Course:
    """How a `SteeredProgram` runs, and what it returns."""

    route: Route
    expected: Sequence[Decision] | None = None
    """The decisions that each run must take. Without them, the outputs have no names."""
    parts: Sequence[Part] = ALL_PARTS
    in_tracer: bool = False
    """Run inside a trace, where the length of a selection is a tensor and so can be steered."""
    taken: list[Decision] = field(default_factory=list)
    """Filled with the decisions of the last run."""
    missing_shadows: list[Shadow] = field(default_factory=list)
    output_keys: list[Keys] = field(default_factory=list)
    lines: set[tuple[str, int]] = field(default_factory=set)
    """These three are filled by a run as well."""

    def names(self, part: Part) -> list[str]:
        """Of the conditions or the operands."""
        decisions = self.expected or ()
        count = len(decisions) if part == "conditions" else sum(d.operand_count for d in decisions)
        return [f"onnxport.{part}.{number}" for number in range(count)]


class SteeredProgram(Program):
    def __init__(self, program: Program, course: Course) -> None:
        super().__init__(program.model, program.signature, program.around)
        self.course = course

    @property
    def output_names(self) -> list[str]:
        outputs = super().output_names
        return [
            name
            for part in self.course.parts
            for name in (outputs if part == "outputs" else self.course.names(part))
        ]

    def inside(self, outer: Callable[[], AbstractContextManager[object]]) -> Program:
        return SteeredProgram(super().inside(outer), self.course)

    def in_float64(self) -> Program:
        return SteeredProgram(super().in_float64(), self.course)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not self.course.in_tracer:
            return self._steered(tensors)
        results: list[torch.Tensor] = []
        with warnings.catch_warnings(action="ignore"):
            tracer.trace(
                lambda *t: results.extend(self._steered(t)), tensors, list(self.parameters())
            )
        return tuple(results)

    def _steered(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        course = self.course
        steering = Steering(course.route, module_names(self.model))
        # The steering sees each call first, so that the rewrites apply to the calls that it makes.
        with (self.around or nullcontext)(), shadowed(course.route.shadows), steering:
            leaves = self.leaves(*tensors)
            outputs = self.kept(leaves, tensors)
        course.output_keys[:] = keys_of(leaves)
        course.lines.update(steering.lines)
        course.taken[:] = steering.decisions
        course.missing_shadows[:] = dict.fromkeys(steering.missing_shadows)
        if course.expected is not None and _outline(course.taken) != _outline(course.expected):
            raise LeftPath("it took another path through its branches")
        parts = {
            "outputs": outputs,
            "conditions": steering.conditions,
            "operands": steering.operands,
        }
        return tuple(tensor for part in course.parts for tensor in parts[part])


def _outline(decisions: Sequence[Decision]) -> list[tuple[Decision, int]]:
    return [(decision, decision.operand_count) for decision in decisions]
