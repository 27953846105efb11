"""The exporters, the order of their strategies, and what the user is told about the choice."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from onnxport.errors import InputError
from onnxport.exporting.dynamo import DynamoExporter
from onnxport.exporting.protocol import Exporter, ExportStrategy
from onnxport.exporting.torchscript.exporter import TorchScriptExporter
from onnxport.options import Options, first_opset

EXPORTERS: tuple[Exporter, ...] = (
    TorchScriptExporter(),
    DynamoExporter(),
)
"""Cheapest first."""


def available_exporters() -> list[Exporter]:
    return [exporter for exporter in EXPORTERS if exporter.is_available()]


@dataclass(frozen=True)
class Constraints:
    """What the user and the targets ask of an export."""

    exporters: Sequence[Exporter]
    is_exporter_required: bool
    opset: int
    """The one that was asked for, or else the default."""
    is_opset_required: bool
    first_opset: int
    """The one to start with, which int8 may have raised."""
    newest_opset: int | None
    """The newest that every target loads."""
    avoids_operators: bool

    @classmethod
    def from_options(cls, options: Options, newest_opset: int | None = None) -> Constraints:
        exporters = [e for e in available_exporters() if options.exporter in ("auto", e.name)]
        if not exporters:
            raise InputError(
                f"torch {torch.__version__} does not have the {options.exporter} exporter.",
                "Drop --exporter, or install a torch that has it, such as 2.16.",
            )
        return cls(
            exporters,
            is_exporter_required=options.exporter != "auto",
            opset=options.opset,
            is_opset_required="opset" in options.model_fields_set,
            first_opset=first_opset(options),
            newest_opset=newest_opset,
            avoids_operators=bool(options.forbid_op),
        )

    def strategies(self) -> list[ExportStrategy]:
        """Return what each exporter would try first."""
        return [
            strategy
            for exporter in self.exporters
            for strategy in exporter.strategies(self.first_opset, self.is_opset_required)
        ]

    def are_met_by(self, strategy: ExportStrategy) -> bool:
        return not self.is_opset_required or strategy.opset == self.opset

    def untried(
        self, wanted: Iterable[ExportStrategy], tried: Collection[ExportStrategy] = ()
    ) -> list[ExportStrategy]:
        """Return the `wanted` strategies that are left, in the order in which to try them.

        Going without rewrites is a last resort. Another opset than the required one comes after
        even that, since it can only serve as advice.
        """
        allowed = (replace(s, opset=min(s.opset, self.newest_opset or s.opset)) for s in wanted)
        left = [strategy for strategy in allowed if strategy not in tried]
        return sorted(left, key=lambda s: (not self.are_met_by(s), not s.rewrites))


def why_not_the_cheapest(exporter: Exporter, frozen_at: str | None) -> str:
    """Return the summary's words for the choice of an exporter, if it needs any.

    `frozen_at` is the FILE:LINE at which the model reads a value, if it does.
    """
    cheapest = EXPORTERS[0]
    if exporter == cheapest:
        return ""
    if not cheapest.is_available():
        reason = "is not part of this torch"
    else:
        reason = f"would freeze a value at {frozen_at}" if frozen_at else "failed"
    return f"used {exporter.name}, as {cheapest.title} {reason}"


def why_opset_is_out_of_reach(opset: int) -> str:
    """Return the reason if this torch lacks the one exporter that writes `opset`, or else ""."""
    writers = [exporter for exporter in EXPORTERS if exporter.oldest_opset <= opset]
    if not writers or any(exporter.is_available() for exporter in writers):
        return ""
    other = available_exporters()[0]
    return (
        f"Opset {opset} needs the {writers[0].title} exporter, which torch {torch.__version__} "
        f"does not have. {other.title} writes opset {other.oldest_opset} and newer."
    )
