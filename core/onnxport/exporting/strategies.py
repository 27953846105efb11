"""Which export strategies are tried, in what order, and what the user is told about the choice."""

from __future__ import annotations

from dataclasses import replace

import torch

from onnxport.errors import InputError
from onnxport.exporting import dynamo
from onnxport.exporting.dynamo import DynamoExporter
from onnxport.exporting.protocol import Exporter, ExportStrategy, Failure
from onnxport.exporting.torchscript import TorchScriptExporter
from onnxport.options import Options, first_opset

_TORCHSCRIPT = TorchScriptExporter()
_CHEAPEST_FIRST: tuple[Exporter, ...] = (_TORCHSCRIPT, DynamoExporter())


def exporters_for(options: Options) -> list[Exporter]:
    """Those that `--exporter` allows and the installed torch has."""
    allowed = [e for e in _CHEAPEST_FIRST if options.exporter in ("auto", e.name)]
    if available := [exporter for exporter in allowed if exporter.is_available()]:
        return available
    raise InputError(
        f"torch {torch.__version__} does not have the {options.exporter} exporter.",
        "Drop --exporter, or install a torch that has it, such as 2.16.",
    )


class StrategyQueue:
    """The strategies that are left to try. A failure may add further ones."""

    def __init__(
        self,
        options: Options,
        allow_tracing: bool,
        allow_capture: bool,
        newest_opset: int | None = None,
    ) -> None:
        """The analysis of the model says which kinds of exporter would freeze one of its values.

        `newest_opset` is the newest that every target loads.
        """
        self._options, self._newest_opset = options, newest_opset
        self._opset_is_required = "opset" in options.model_fields_set
        self._taken: list[ExportStrategy] = []
        self._waiting = [
            strategy
            for exporter in exporters_for(options)
            if (allow_tracing if exporter.traces else allow_capture)
            for strategy in exporter.strategies(first_opset(options), self._opset_is_required)
        ]

    def add_branching(self, first: bool) -> None:
        """Add the strategies that export each path, `first` or after the others."""
        strategies = [
            replace(strategy, branches=True)
            for exporter in exporters_for(self._options)
            for strategy in exporter.strategies(first_opset(self._options), self._opset_is_required)
            # The bytecode capture cannot be steered.
            if not strategy.strict
        ]
        self._waiting = [*strategies, *self._waiting] if first else [*self._waiting, *strategies]

    def add_next(self, strategy: ExportStrategy) -> None:
        if strategy not in (*self._taken, *self._waiting):
            self._waiting.insert(0, strategy)

    def drop_branching(self) -> None:
        self._waiting = [strategy for strategy in self._waiting if not strategy.branches]

    def take(self) -> ExportStrategy | None:
        """Going without rewrites is a last resort. Another opset than the required one comes after
        even that, since it can only serve as advice."""
        self._waiting.sort(key=lambda s: (not self.meets_request(s), not s.rewrites))
        while self._waiting:
            wanted = self._waiting.pop(0)
            allowed = replace(wanted, opset=min(wanted.opset, self._newest_opset or wanted.opset))
            is_new = allowed not in self._taken
            self._taken += [wanted, allowed]
            if is_new:
                return allowed
        return None

    def drop_exporter(self, exporter: Exporter) -> None:
        self._waiting = [strategy for strategy in self._waiting if strategy.exporter != exporter]

    def add_retries(self, failure: Failure) -> None:
        retries = failure.strategy.exporter.retries(failure, self._options)
        self._waiting[:0] = [s for s in retries if s not in (*self._taken, *self._waiting)]

    def meets_request(self, strategy: ExportStrategy) -> bool:
        return not self._opset_is_required or strategy.opset == self._options.opset


def why_not_the_cheapest(strategy: ExportStrategy, options: Options, frozen_at: str | None) -> str:
    """For the summary, or empty if there is nothing to explain. `frozen_at` is a FILE:LINE."""
    if options.exporter != "auto" or strategy.exporter == _TORCHSCRIPT:
        return ""
    if not _TORCHSCRIPT.is_available():
        reason = "is not part of this torch"
    else:
        reason = f"would freeze a value at {frozen_at}" if frozen_at else "failed"
    return f"used {strategy.exporter.name}, as TorchScript {reason}"


def why_opset_is_out_of_reach(opset: int) -> str:
    """Empty unless the cause is that torch lacks the one exporter which writes this opset."""
    if opset >= dynamo.OLDEST_OPSET or _TORCHSCRIPT.is_available():
        return ""
    return (
        f"Opset {opset} needs the TorchScript exporter, which torch {torch.__version__} does not "
        f"have. torch.export writes opset {dynamo.OLDEST_OPSET} and newer."
    )
