"""FlexibleUNet, with the interface that the old script gave it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from monai.networks.nets import FLEXUNET_BACKBONE, FlexibleUNet
from torch import nn

import onnxport
from onnxport import InputError
from onnxport_monai.options import Options
from onnxport_monai.source import Signal, Source

_MULTIPLE = 32


def load(options: Options) -> Source:
    backbones = list(FLEXUNET_BACKBONE.register_dict)
    if options.backbone not in backbones:
        raise InputError(
            f"FlexibleUNet has no backbone {options.backbone}.",
            f"Choose from {', '.join(backbones)}.",
        )
    size = options.size or [options.width, options.height]
    if len(size) != 2 or any(length % _MULTIPLE for length in size):
        raise InputError(
            f"FlexibleUNet cannot take the size {' x '.join(map(str, size))}.",
            f"Make --width and --height multiples of {_MULTIPLE}.",
        )
    network = _build(options, options.backbone)

    def check_backbone(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if _encoder(state) != _encoder(network.state_dict()):
            _suggest_backbone(options, state, backbones)
        return state

    onnxport.load_weights(network, options, convert=check_backbone)
    inputs = {"INPUT__0": Signal(options.in_channels, size)}
    return Source(network, inputs, "OUTPUT__0", "batch_size", ("width", "height"))


def _build(options: Options, backbone: str) -> nn.Module:
    dropout: Any = None
    return FlexibleUNet(
        options.in_channels, options.out_channels, backbone, is_pad=False, dropout=dropout
    )


def _encoder(state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Leaves out the second axis, where the first layer has the input's channels."""
    return {
        name: tensor.shape[:1]
        for name, tensor in state.items()
        if name.startswith("encoder.") and name.endswith("weight")
    }


def _suggest_backbone(
    options: Options, state: dict[str, torch.Tensor], backbones: list[str]
) -> None:
    for backbone in backbones if _encoder(state) else ():
        try:
            with torch.device("meta"):
                candidate = _build(options, backbone)
        except (ValueError, RuntimeError):  # some take only certain channels
            continue
        if _encoder(candidate.state_dict()) == _encoder(state):
            raise InputError(
                f"The weights are for the backbone {backbone}, not {options.backbone}.",
                f"Pass --backbone {backbone}",
            )
