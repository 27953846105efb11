"""What a task makes of a model, and what a processor makes of a raw file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from onnxport import Axis, Input, Inputs, Reference

BATCH = Axis("batch")
Step = dict[str, Any]


@dataclass(frozen=True)
class Preparation:
    """The way from a raw file to the model's inputs."""

    processor: Any
    inputs: dict[str, Input]
    example: dict[str, Tensor]
    steps: list[Step]
    read: Callable[[Path], Any]
    """Gives the text, the image or the sound."""
    process: Callable[[Any], Mapping[str, Tensor]]
    """Takes that to the inputs, with the model's own processor."""

    @property
    def step_inputs(self) -> list[str]:
        """The inputs under the names by which the steps know them."""
        return ["values", *list(self.inputs)[1:]]

    def tensors(self, path: Path) -> dict[str, Tensor]:
        processed = self.process(self.read(path))
        return {name: processed[name] for name in self.inputs}

    def reference(self, path: Path, answer: Mapping[str, Any]) -> Reference:
        return Reference(next(iter(self.tensors(path).values())).numpy(), answer)


@dataclass(frozen=True)
class Part:
    """What becomes one file."""

    module: nn.Module
    inputs: Inputs
    outputs: Sequence[str] | Mapping[str, Mapping[int, str]]
    steps: Sequence[Step]
    infer: Callable[[Path], Reference] | None = None
    measure: Literal["top1", "cosine"] | None = None
