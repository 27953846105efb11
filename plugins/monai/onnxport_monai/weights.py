"""Loads weights, also those saved from the MONAI Generative Models package."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import onnxport
from onnxport import InputError
from onnxport_monai.options import Options

State = dict[str, Tensor]


def load_weights(network: Any, options: Options, path: Path | None) -> None:
    def convert(state: State) -> State:
        own = network.state_dict().keys()
        if (
            not hasattr(network, "load_old_state_dict")
            or state.keys() >= own
            or state.keys() <= own
        ):
            return state
        return _converted(network, _with_projections_settled(network, state, options))

    onnxport.load_weights(network, options, path, convert=convert)


def _with_projections_settled(network: Any, state: State, options: Options) -> State:
    """MONAI Generative stored a `proj_attn` in each attention block, and never ran it.

    MONAI's conversion copies it into a layer that does run. That is right only for a model that
    was trained with a fork of the package, and a checkpoint cannot tell.
    """
    names = [name for name in state if name.endswith(("proj_attn.weight", "proj_attn.bias"))]
    own = network.state_dict()
    placed = [name for name in names if name.replace("proj_attn", "attn.out_proj") in own]
    if placed and not options.proj_attn:
        raise InputError(
            f"The checkpoint has the keys of MONAI Generative, and does not say whether its "
            f"{placed[0].rpartition('.')[0]} and the like were ever run.",
            "That package left them unused, so most need --proj-attn unused. If your code ran "
            "them, pass --proj-attn used",
        )
    if options.proj_attn == "used":
        if unplaced := sorted(set(names) - set(placed)):
            raise InputError(
                f"The network has no layer for {unplaced[0]}.", "Build it with include_fc=true."
            )
        return state
    if names:
        onnxport.notice(f"The checkpoint's {len(names)} unused proj_attn keys were left out.")
    identity = {
        name: torch.eye(len(state[name]))
        if name.endswith("weight")
        else torch.zeros_like(state[name])
        for name in placed
    }
    return {name: tensor for name, tensor in state.items() if name not in names} | identity


def _converted(network: Any, state: State) -> State:
    """The keys that the conversion leaves over stay, so that the loader reports them."""
    # MONAI's conversion silently skips missing keys. Those parameters will still be NaN.
    for parameter in network.parameters():
        parameter.data.fill_(float("nan"))
    left_over = dict(state)
    try:
        network.load_old_state_dict(left_over)  # It pops each key that it takes.
    except (KeyError, RuntimeError):
        return state
    onnxport.notice("The checkpoint has an older MONAI's keys, which were converted.")
    taken = {name: value for name, value in network.state_dict().items() if not value.isnan().any()}
    return taken | left_over
