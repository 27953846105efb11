"""What the stages hand back to the run that surrounds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxport.errors import OnnxportError
from onnxport.report.picture import Picture
from onnxport.result import Result

if TYPE_CHECKING:
    from onnxport._support.context import RunContext
    from onnxport.building.upstream import Upstream
    from onnxport.graph.model_file import ModelFile


@dataclass(frozen=True)
class Conclusion:
    """An error is returned here, and not raised, when the report has more to say about it."""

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
