"""Which weights inference really reads."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from onnxport._torch.dispatch import OperatorMode, address, tensors_in


class Usage(OperatorMode):
    """While it is active, it notes the memory of every tensor that an operator reads."""

    def __init__(self) -> None:
        super().__init__()
        self._read: set[int] = set()

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._read.update(map(address, tensors_in((args, kwargs))))
        return func(*args, **kwargs)

    def unused(self, model: nn.Module) -> set[int]:
        """Return the ids of the model's tensors that no operator read."""
        tensors: list[torch.Tensor] = [*model.parameters(), *model.buffers()]
        return {id(tensor) for tensor in tensors if address(tensor) not in self._read}
