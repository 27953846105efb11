"""Builds a FastReID model and loads its checkpoint, older ones too."""

from __future__ import annotations

import re
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import onnxport
from onnxport import InputError
from onnxport_fastreid import framework

_TRAINING_ONLY = ["memory.*"]


class Normalized(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.normalize(self.model(images), dim=1)


def build(cfg: Any) -> nn.Module:
    from fastreid.modeling import build_model

    try:
        with chdir(framework.root()):  # RegNet and EfficientNet read files relative to it
            return build_model(cfg)
    except (KeyError, ValueError, AssertionError, AttributeError) as error:
        raise InputError(
            f"FastReID cannot build this config: {type(error).__name__}: {error}",
            "Check its MODEL section. Name modules of your own with --project PATH.",
        ) from error


def load_checkpoint(model: nn.Module, cfg: Any, options: onnxport.Options) -> None:
    path = options.weights or (Path(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None)

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        state = {_current_name(model, name, state): tensor for name, tensor in state.items()}
        _fit_classifiers(model, state)
        _compare_pixel_statistics(model, state)
        return state

    onnxport.load_weights(model, options, path, ignore=_TRAINING_ONLY, convert=convert)


def _current_name(model: nn.Module, name: str, state: dict[str, Tensor]) -> str:
    """Rename the `heads.bnneck.*` and `heads.classifier.*` keys of older checkpoints."""
    old = re.fullmatch(r"(\w+)\.(bnneck|classifier)\.(\w+)", name)
    head = getattr(model, old[1], None) if old else None
    if old is None or head is None or hasattr(head, old[2]):
        return name
    if old[2] == "classifier":
        new = f"{old[1]}.{old[3]}"
    else:  # the neck is now the last layer of a sequence
        new = f"{old[1]}.bottleneck.{len(getattr(head, 'bottleneck', ())) - 1}.{old[3]}"
    return new if new in model.state_dict() and new not in state else name


def _fit_classifiers(model: nn.Module, state: dict[str, Tensor]) -> None:
    """The trainer takes the number of classes from the data set, so configs do not have it."""
    for name, head in model.named_children():
        own, stored = getattr(head, "weight", None), state.get(f"{name}.weight")
        if own is not None and stored is not None and own.shape[1:] == stored.shape[1:]:
            head.weight = nn.Parameter(torch.empty(stored.shape))


def _compare_pixel_statistics(model: nn.Module, state: dict[str, Tensor]) -> None:
    for name in ("pixel_mean", "pixel_std"):
        stored, own = state.pop(name, None), getattr(model, name, None)
        if (
            stored is not None
            and own is not None
            and (stored.flatten() - own.flatten()).abs().max() > 0.01
        ):
            onnxport.notice(
                f"The checkpoint's {name} differs from the config's. As in FastReID, the "
                "config's is used."
            )
