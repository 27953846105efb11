"""A program that takes given branches, and can show what it decided on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch

from onnxport._torch.capture import export_hidden
from onnxport._torch.tracer import Tracer
from onnxport.building.model.location import module_names
from onnxport.building.model.outputs import Keys, keys_of
from onnxport.building.model.program import Program
from onnxport.exporting.steering.decisions import BranchChoices, Decision, Steering

Part = Literal["outputs", "conditions", "operands"]
ALL_PARTS: Sequence[Part] = ("outputs", "conditions", "operands")


class LeftPath(Exception):
    """The model took other decisions than those of the path that it was sent down."""


@dataclass(frozen=True)
class SteeredRun:
    """How a `SteeredProgram` runs, and what it returns."""

    choices: BranchChoices
    expected: Sequence[Decision] | None = None
    """The decisions that each run must take. Without them, the outputs have no names."""
    parts: Sequence[Part] = ALL_PARTS
    tracer: Tracer = field(default_factory=Tracer)
    """Only where sizes are tensors can the length of a selection be steered."""
    taken: list[Decision] = field(default_factory=list)
    """Filled with the decisions of the last run."""
    output_keys: list[Keys] = field(default_factory=list)
    lines: set[tuple[str, int]] = field(default_factory=set)
    libraries_met: list[bool] = field(default_factory=list)
    """These three are filled by a run as well."""

    def names(self, part: Part) -> list[str]:
        """Return the output names of the conditions or the operands."""
        decisions = self.expected or ()
        count = len(decisions) if part == "conditions" else sum(d.operand_count for d in decisions)
        return [f"onnxport.{part}.{number}" for number in range(count)]


class SteeredProgram(Program):
    def __init__(self, program: Program, steered: SteeredRun) -> None:
        super().__init__(program.model, program.signature, program.around)
        self.steered = steered

    @property
    def output_names(self) -> list[str]:
        outputs = super().output_names
        return [
            name
            for part in self.steered.parts
            for name in (outputs if part == "outputs" else self.steered.names(part))
        ]

    def inside(self, outer: Callable[[], AbstractContextManager[object]]) -> Program:
        return SteeredProgram(super().inside(outer), self.steered)

    def in_float64(self) -> Program:
        return SteeredProgram(super().in_float64(), self.steered)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tracer = self.steered.tracer
        if not tracer.sizes_are_tensors:
            return self._steered(tensors)
        results: list[torch.Tensor] = []
        with warnings.catch_warnings(action="ignore"):
            tracer.trace(
                lambda *t: results.extend(self._steered(t)), tensors, list(self.parameters())
            )
        return tuple(results)

    def _steered(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        steered = self.steered
        steering = Steering(steered.choices, module_names(self.model))
        # The steering sees each call first, so that the rewrites apply to the calls that it makes.
        with (
            (self.around or nullcontext)(),
            steered.choices.instrumented.active(),
            export_hidden() if steered.choices.hides_export else nullcontext(),
            steering,
        ):
            try:
                leaves = self.leaves(*tensors)
            finally:
                steering.numbers.is_closed = True
            outputs = self.kept(leaves, tensors)
        steered.output_keys[:] = keys_of(leaves)
        steered.lines.update(steering.lines)
        steered.taken[:] = steering.decisions
        steered.libraries_met.append(steering.numbers.has_met_a_library)
        if steered.expected is not None and _outline(steered.taken) != _outline(steered.expected):
            raise LeftPath("it took another path through its branches")
        parts = {
            "outputs": outputs,
            "conditions": steering.conditions,
            "operands": steering.operands,
        }
        return tuple(tensor for part in steered.parts for tensor in parts[part])


def _outline(decisions: Sequence[Decision]) -> list[tuple[Decision, int]]:
    return [(decision, decision.operand_count) for decision in decisions]
