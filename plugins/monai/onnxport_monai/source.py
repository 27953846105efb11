"""What the three ways to name a network have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from onnxport_monai.workflow import Workflow


class CannotRun(Exception):
    """The network rejects zeros of the input's size."""


@dataclass(frozen=True)
class Signal:
    """One input. `channels` is None where the tensor has no channel axis."""

    channels: int | None
    size: Sequence[int]
    dtype: str = "float32"
    range: tuple[float, float] | None = None

    @property
    def channel_axes(self) -> list[int]:
        return [] if self.channels is None else [self.channels]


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
    workflow: Workflow = field(default_factory=Workflow)
    described_output: dict[str, Any] = field(default_factory=dict)
    """What a bundle's metadata says about the first output."""
    files: Any = None
    """Holding them keeps an unpacked zip in place."""

    @property
    def signal(self) -> Signal:
        return next(iter(self.inputs.values()))

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        """Of the first output, without the batch. It costs a run, so few options ask for it."""
        try:
            with torch.no_grad():
                output = self.network.eval()(*zeros_for(self.inputs))
        except Exception as error:
            raise CannotRun from error
        while not isinstance(output, Tensor):
            output = next(iter(output.values() if isinstance(output, dict) else output))
        return tuple(output.shape[1:])

    @property
    def gives_masks(self) -> bool:
        """Metadata gives the scores of a classifier a shape such as [1, 4]."""
        if shape := self.described_output.get("spatial_shape"):
            return len(shape) == len(self.signal.size) and str(shape[0]) != "1"
        return len(self.output_shape) > 1

    @property
    def labels(self) -> list[str]:
        names = self.described_output.get("channel_def") or {}
        count = self.output_shape[0]
        return [str(names.get(str(index), index)) for index in range(count)] if names else []


def zeros_for(inputs: dict[str, Signal]) -> list[Tensor]:
    return [
        torch.zeros(1, *signal.channel_axes, *signal.size, dtype=getattr(torch, signal.dtype))
        for signal in inputs.values()
    ]
