"""What the three ways to name a network have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Signal:
    """One input. `channels` is None where the tensor has no channel axis."""

    channels: int | None
    size: Sequence[int]
    dtype: str = "float32"
    range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Source:
    network: nn.Module
    inputs: dict[str, Signal]
    output: str = "pred"
    batch_axis: str = "batch"
    spatial_axes: Sequence[str] = ("height", "width", "depth")
    """The names of the spatial axes, in MONAI's order."""
    is_segmentation: bool = True
    metadata: dict[str, Any] = field(default_factory=dict)
    preprocess: Callable[[Path], Tensor] | None = None
