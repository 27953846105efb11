"""What an exporter takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxport.building.inputs.plan import Plan
from onnxport.building.model.program import Program
from onnxport.errors import ExportError
from onnxport.spec import Feed


@dataclass(frozen=True)
class Request:
    """An exporter is a function from this and a path, where it saves a light model."""

    program: Program
    plan: Plan
    feed: Feed
    opset: int
    harmless: Mapping[tuple[str, int, str], Any] = field(default_factory=dict)
    """Values of the input that may be frozen, by file, line and call."""
    with_sources: bool = False
    """Leave in each node's doc string the stack that made it."""


class Unsupported(ExportError):
    """The exporter has no translation for an operator, or none at this opset."""

    def __init__(self, operator: str, first_opset: int | None = None) -> None:
        super().__init__(f"The operator {operator} cannot be exported.")
        self.operator = operator
        self.first_opset = first_opset

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsupported, (self.operator, self.first_opset), vars(self)
