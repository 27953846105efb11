"""What an exporter takes and gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxport._torch.guards import Guard
from onnxport._torch.tracer import Tracer
from onnxport.building.inputs.plan import Plan
from onnxport.building.model.program import Program
from onnxport.errors import ExportError, OnnxportError
from onnxport.spec import Feed

HarmlessValues = Mapping[tuple[str, int, str], Any]
"""Values that the model reads only to check or log them, by file, line and call."""
MODULE_LINE = "module: "
"""Starts a line of a node's stack trace that names its module, if the node's name does not."""


@dataclass(frozen=True)
class ExportStrategy:
    exporter: Exporter
    opset: int
    strict: bool = False
    """Capture the model from its bytecode instead of by running it."""
    rewrites: bool = True
    branches: bool = False
    """Export each path through the model's Python branches, and join them with If."""
    lifts: bool = False
    """Trace its Python loops and branches as regions, which become Loop and If."""
    hides_export: bool = False
    """Those are the branches that it takes when it is not being exported."""

    @property
    def capture(self) -> str:
        """How the model is recorded, whatever the opset."""
        return self.exporter.name + (" (strict)" if self.strict else "")

    def __str__(self) -> str:
        rewrites = "" if self.rewrites else ", without rewrites"
        lifts = ", with its loops and branches lifted" if self.lifts else ""
        branches = ", path by path" if self.branches else ""
        hidden = ", as it runs when it is not exported" if self.hides_export else ""
        return f"{self.capture} at opset {self.opset}{rewrites}{lifts}{branches}{hidden}"


@dataclass(frozen=True)
class Request:
    program: Program
    plan: Plan
    example: Feed
    harmless_values: HarmlessValues = field(default_factory=dict)
    with_sources: bool = False
    """Leave in each node's doc string the stack trace that made it."""


@dataclass(frozen=True)
class FailedExport:
    """A strategy that gave no good file. Without an error, it gave a wrong one."""

    strategy: ExportStrategy
    error: OnnxportError | None
    used_rewrites: bool


@dataclass(frozen=True)
class Exporter(ABC):
    name: str
    """As `--exporter` takes it."""
    title: str
    """As messages name it."""
    oldest_opset: int
    """The oldest opset that it writes without a conversion."""
    tracer: Tracer
    """Runs a model as it does. Whether sizes are tensors there decides which rewrites apply."""
    freezes_values: bool
    """Whether it records one run, and so silently freezes every value that Python reads."""
    runs_in_child: bool
    """Whether it is run in a forked process where possible, because it can crash."""

    @abstractmethod
    def is_available(self) -> bool:
        """Return whether the installed torch has it."""

    @abstractmethod
    def strategies(self, opset: int, is_required: bool) -> list[ExportStrategy]:
        """Return what to try first, in order. The user may have required this opset."""

    @abstractmethod
    def retries(self, failure: FailedExport, avoids_operators: bool) -> list[ExportStrategy]:
        """Return what may succeed where one of its strategies failed.

        `avoids_operators` says that the user forbids some.
        """

    @abstractmethod
    def export(self, request: Request, strategy: ExportStrategy, path: Path) -> list[Guard] | None:
        """Save the model at `path`, with external data beside it. Raises `ExportError`.

        Returns the conditions on sizes that the graph assumes, or None if they are not known.
        """


class UnsupportedOperator(ExportError):
    """The exporter has no translation for an operator, or none at this opset."""

    def __init__(self, operator: str, first_opset: int | None = None) -> None:
        super().__init__(f"The operator {operator} cannot be exported.")
        self.operator = operator
        self.first_opset = first_opset

    def __reduce__(self) -> tuple[Any, ...]:
        return UnsupportedOperator, (self.operator, self.first_opset), vars(self)
