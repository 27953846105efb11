"""What a run hands to the stages, and what it gets back. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from onnxport.errors import OnnxportError, Suggestion
from onnxport.result import Picture, Result

if TYPE_CHECKING:
    from onnxport._support.context import RunContext
    from onnxport.building.upstream import Upstream
    from onnxport.graph.packing import ModelFile
    from onnxport.host.host import Host
    from onnxport.options import Options
    from onnxport.runtimes.targets.target_process import TargetProcess

MAX_RETRIES = 48
"""For a whole run, with its parts and its trials of advice. It is a backstop: a model that needs
every exporter, every repair and every rewrite for a target takes about 40."""


@dataclass(frozen=True)
class RunSetup:
    host: Host
    options: Options
    targets: Sequence[TargetProcess]
    folder: Path
    """For temporary files."""
    retries: Iterator[object]
    """The run's budget. Each attempt that follows a failed one takes an item."""
    trial: Suggestion | None = None
    """The advice that is being tried. Then nothing is written."""
    upstream: Upstream | None = None
    """The part before this one, in a model of several."""


@dataclass(frozen=True)
class Conclusion:
    """How the stages ended. An error is returned, not raised, if the report has more to say."""

    result: Result
    file: ModelFile | None = None
    error: OnnxportError | None = None
    pictures: Sequence[Picture] = ()
    for_next_part: Upstream | None = None
    run: RunContext | None = None
    """What was collected for this part's record, in a model of several."""

    @classmethod
    def failed(cls, plugin: str, error: OnnxportError | None) -> Conclusion:
        return cls(Result(plugin), error=error)
