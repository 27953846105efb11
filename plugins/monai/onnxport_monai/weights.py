"""Loads weights, also those saved from the MONAI Generative Models package."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

import onnxport


def load_weights(network: Any, options: onnxport.Options, path: Path | None) -> None:
    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        if (
            not hasattr(network, "load_old_state_dict")
            or state.keys() >= network.state_dict().keys()
        ):
            return state
        # MONAI's conversion silently skips missing keys. Those parameters will still be NaN.
        for parameter in network.parameters():
            parameter.data.fill_(float("nan"))
        try:
            network.load_old_state_dict(dict(state))
        except (KeyError, RuntimeError):
            return state
        return {
            name: value for name, value in network.state_dict().items() if not value.isnan().any()
        }

    onnxport.load_weights(network, options, path, convert=convert)
