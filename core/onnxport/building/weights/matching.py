"""Finds the model's weights among the contents of a checkpoint, without guessing."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxport._support import context
from onnxport.errors import InputError, did_you_mean, listing

State = dict[str, torch.Tensor]
USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")
_TRAINING_STATE = re.compile("optim|sched|scaler|loss|metric|callback|loop|rng|random|best|step")
WRAPPERS = ("module", "_orig_mod")


def find_state(contents: Any, wanted: Collection[str], key: str | None) -> State:
    """Return the checkpoint's tensors, renamed to the model's keys in `wanted` that they match."""
    flat = _flatten(contents)
    if not flat:
        raise InputError("The checkpoint holds no tensors.", "Save the model's state_dict().")
    if key is not None:
        prefix = key.rstrip(".") + "."
        if not (inside := _under(flat, prefix)):
            top_keys = dict.fromkeys(name.partition(".")[0] for name in flat)
            raise InputError(
                f"The checkpoint has no weights under {key}.",
                f"{did_you_mean(key, top_keys)}It has: {listing(top_keys)}.",
            )
        flat = inside
    own_names = {_without_wrappers(name): name for name in wanted}
    prefix = _best_prefix(flat, own_names)
    _notice_other_weights(flat, prefix)
    return {
        own_names.get(_without_wrappers(name), name): value
        for name, value in _under(flat, prefix).items()
    }


def _notice_other_weights(flat: State, prefix: str) -> None:
    depth = prefix.count(".")
    others = {".".join(name.split(".")[:depth]) for name in flat if not name.startswith(prefix)}
    if weights := sorted(name for name in others if not _TRAINING_STATE.search(name)):
        context.notice(
            f"Loaded the weights under {prefix[:-1]}, not {listing(weights, 3)}. "
            "Choose others with --weights-key."
        )


def _flatten(value: Any, prefix: str = "", depth: int = 8) -> State:
    if isinstance(value, torch.export.ExportedProgram):
        value = value.state_dict
    elif isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.ndim:
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return {prefix[:-1]: value} if prefix else {}
    if isinstance(value, list | tuple) and not prefix:
        value = dict(enumerate(value))
    flat: State = {}
    if isinstance(value, Mapping) and depth:
        for name, item in value.items():
            flat |= _flatten(item, f"{prefix}{name}.", depth - 1)
    return flat


def _under(flat: State, prefix: str) -> State:
    return {name[len(prefix) :]: value for name, value in flat.items() if name.startswith(prefix)}


def _without_wrappers(name: str) -> str:
    """Drop what `torch.compile` and DataParallel add to a key. They can wrap any submodule."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS), leaf])


def _best_prefix(flat: State, wanted: Collection[str]) -> str:
    """Return the key prefix, such as `state_dict.`, under which most wanted names are found."""
    hits: dict[str, int] = {}
    for name in flat:
        parts = name.split(".")
        for cut in range(len(parts)):
            if _without_wrappers(".".join(parts[cut:])) in wanted:
                prefix = "".join(f"{part}." for part in parts[:cut])
                hits[prefix] = hits.get(prefix, 0) + 1
                break
    if not hits:
        usual = (f"{key}." for key in USUAL_KEYS)
        return next((prefix for prefix in usual if _under(flat, prefix)), "")
    best = [prefix for prefix, count in hits.items() if count == max(hits.values())]
    usual_ones = [prefix for prefix in best if prefix.partition(".")[0] in ("", *USUAL_KEYS)]
    if len(usual_ones) == 1 or len(best) == 1:
        return (usual_ones or best)[0]
    raise InputError(
        f"The checkpoint holds several sets of weights: {listing(p[:-1] for p in best)}.",
        "Choose one with --weights-key.",
    )
