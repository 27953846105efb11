"""Finds the layers of a network that tell its channels and strides."""

from __future__ import annotations

from typing import Any

from torch import nn

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def convolutions(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, _CONVOLUTIONS)]
