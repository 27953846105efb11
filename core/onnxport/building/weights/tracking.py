"""Calls `build_model`, and keeps track of which weights it loaded."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxport._support import context
from onnxport.building.weights.loader import UnloadedWeights, collecting_unloaded
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.spec import Model

_WORTH_COLLECTING_BYTES = 2**26


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    unloaded: Sequence[UnloadedWeights]
    """Weights that the checkpoint lacked. That is an error only if inference reads them."""


def build_model(host: Host, options: Options) -> BuiltModel:
    with collecting_unloaded() as unloaded:
        model = host.build_model(options)
    # An exception caught while a framework is imported keeps the hook's frame alive, and with it
    # the checkpoint's tensors.
    if any(read.path.stat().st_size > _WORTH_COLLECTING_BYTES for read in _checkpoints()):
        gc.collect()
    return BuiltModel(model, unloaded)


def weights_record(options: Options) -> dict[str, Any]:
    """What the file's record says about where the weights came from."""
    if options.random_weights:
        return {"source": "random", "seed": options.seed}
    if not (checkpoints := _checkpoints()):
        return {"source": "model"}
    last = checkpoints[-1]
    return {"source": "checkpoint", "name": last.path.name, "sha256": last.sha256}


def _checkpoints() -> list[context.Checkpoint]:
    run = context.current()
    return run.checkpoints if run else []
