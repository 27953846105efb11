"""Calls `build_model`, and keeps track of which weights it loaded."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxport._support import context
from onnxport.building.weights import activity, deferred, mapped
from onnxport.building.weights.activity import UnloadedWeights
from onnxport.building.weights.provenance import WeightsCheck
from onnxport.errors import InputError, listing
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
    """Call the plugin's `build_model`, and check that it loaded the weights."""
    check = WeightsCheck(host, options, options.weights) if options.weights else None
    with activity.watching() as log:
        model = host.build_model(options)
    if run := context.current():
        run.origin = dict(model.origin)
    deferred.load_archives_in(model.module)
    log.require_files_unchanged()  # touching a mapped file that has shrunk would be a crash
    if check or log.reads:
        mapped.copy_into_memory(model.module)
    still_random = check.require_loaded(model.module, log) if check else []
    log.require_files_unchanged()
    log.reads.clear()
    log.loads.clear()
    # An exception caught while a framework is imported keeps the hook's frame alive, and with it
    # the checkpoint's tensors.
    if log.bytes_read > _WORTH_COLLECTING_BYTES:
        gc.collect()
    unloaded = [*log.unloaded, *still_random, _untrained(model)]
    return BuiltModel(model, [weights for weights in unloaded if weights.tensors])


def _untrained(model: Model) -> UnloadedWeights:
    def error_for(names: list[str]) -> InputError:
        return InputError(
            f"No weights were given for {len(names)} of the tensors that the model uses, so they "
            f"are random: {listing(names, 4)}.",
            f"Check that the config of {model.origin['name']} fits its weights."
            if "name" in model.origin
            else "Pass --weights FILE, or --random-weights to try the model before it is trained.",
        )

    own = dict(model.module.named_parameters(remove_duplicate=False)) if model.untrained else {}
    if unknown := [name for name in model.untrained if name not in own]:
        raise InputError(f"`untrained` names no parameter of the model: {listing(unknown)}.")
    return UnloadedWeights({name: own[name] for name in model.untrained}, error_for)


def origin_of_weights(options: Options) -> dict[str, Any]:
    """Say where the weights came from, for the result and the record.

    `name` and `sha256` are those of the last checkpoint that was read. If there were several,
    `checkpoints` lists them all in order.
    """
    if options.random_weights:
        record: dict[str, Any] = {"source": "random", "seed": options.seed}
    else:
        record = {"source": "model"}
    run = context.current()
    reads = run.checkpoints if run else []
    files = [{"name": read.path.name, "sha256": read.sha256} for read in dict.fromkeys(reads)]
    if reads and not options.random_weights:
        record = {"source": "checkpoint", "name": reads[-1].path.name, "sha256": reads[-1].sha256}
    # With --random-weights a plugin may still read a checkpoint, such as a backbone's.
    if len(files) > 1 or (files and options.random_weights):
        record["checkpoints"] = files
    return record | (run.origin if run else {})
