"""Names a network's outputs, and adds the activation and the argmax to the graph."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from onnxport import InputError


class Head(nn.Module):
    def __init__(self, network: nn.Module, name: str, activation: str | None, argmax: bool) -> None:
        super().__init__()
        self.network = network
        self.name, self.activation, self.argmax = name, activation, argmax

    def forward(self, *inputs: Tensor) -> dict[str, Any]:
        output = self.network(*inputs)
        if isinstance(output, dict):
            # Not every output holds class scores: HoVerNet also returns distance maps.
            scores = [key for key in output if "pred" in key] or list(output)[:1]
            return {
                key: self._finish(item) if key in scores else item for key, item in output.items()
            }
        if isinstance(output, list | tuple):
            return {self.name: [self._finish(output[0]), *output[1:]]}
        return {self.name: self._finish(output)}

    def _finish(self, scores: Any) -> Any:
        if isinstance(scores, list | tuple):
            return [self._finish(item) for item in scores]
        if (self.argmax or self.activation == "softmax") and scores.shape[1] == 1:
            raise InputError(
                "The network has one output channel, where softmax and argmax are constant.",
                "Use --activation sigmoid.",
            )
        if self.activation:
            scores = scores.softmax(1) if self.activation == "softmax" else scores.sigmoid()
        return scores.argmax(1, keepdim=True) if self.argmax else scores
