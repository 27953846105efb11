"""The call of a detector that was exported with `--end-to-end`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import numpy as np

from ..data import Array
from ..network import Network
from ..settings import Between
from ..step import Count, adjustable
from .inference import Run

_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class RunDetector(Run):
    """Runs a file that finds the boxes by itself, and passes it these settings."""

    kind: ClassVar[str] = "run_detector"
    SETTINGS: ClassVar[tuple[str, ...]] = ("threshold", "iou", "max_boxes")

    # The command's help has the words of the step `boxes`.
    threshold: Annotated[float, Between(0, 1)] = field(default=0.5, metadata=adjustable(""))
    iou: Annotated[float, Between(0, 1)] | None = field(default=None, metadata=adjustable(""))
    max_boxes: Count | None = field(default=None, metadata=adjustable(""))

    def inputs_by_name(self) -> dict[str, Array]:
        """Return the file's optional inputs, in their order."""
        return {
            "threshold": np.array(self.threshold, np.float32),
            "iou": np.array(1 if self.iou is None else self.iou, np.float32),
            "max_boxes": np.array(self.max_boxes or _NO_LIMIT, np.int64),
        }

    def adapted(self, network: Network) -> Network:
        optional = self.inputs_by_name().values()
        return replace(network, infer=lambda feed: network.infer([*feed, *optional]))
