"""Calls `build_model`, and makes sure that the model holds the values of `--weights`.

A plugin may load the file by any means, so the checks go from cheap to costly:

1. `load_weights` filled the model from the file and no parameter has changed since, or the file
   held the model itself.
2. The values of all the model's parameters are in the file.
3. Otherwise the model is built again. Parameters that change with the seed are random, and a
   model that stays the same when `--weights` names a missing file does not depend on the file.
"""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from onnxport._support import context
from onnxport._torch.dispatch import OperatorMode, address, tensors_in
from onnxport.building.model.inference import seeded
from onnxport.building.weights import checkpoint
from onnxport.building.weights.archives import load_archives_in
from onnxport.building.weights.checkpoint import (
    UnloadedWeights,
    WeightsLog,
    leading_values,
    logging_weights,
)
from onnxport.building.weights.checkpoint_file import (
    CheckpointFile,
    changed_while_loading,
    version_of,
)
from onnxport.errors import InputError, OnnxportError, listing
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.spec import Model

_WORTH_COLLECTING_BYTES = 2**26
_Fingerprint = tuple[int, int]
"""The number of values and the sum of their bits. Transposing or reshaping keeps both."""


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    unloaded: Sequence[UnloadedWeights]
    """Weights that the checkpoint lacked. That is an error only if inference reads them."""


def build_model(host: Host, options: Options) -> BuiltModel:
    """Call the plugin's `build_model`, and check that it loaded the weights."""
    check = _WeightsCheck(host, options, options.weights) if options.weights else None
    with logging_weights() as log:
        model = host.build_model(options)
    if run := context.current():
        run.origin = dict(model.origin)
    load_archives_in(model.module)
    log.require_files_unchanged()  # touching a mapped file that has shrunk would be a crash
    if check or log.reads:
        _copy_into_memory(model.module)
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


class _WeightsCheck:
    """Checks that a plugin's model holds the values of `--weights`.

    Create it before `build_model`, so that it can tell if the files change during the call.
    """

    def __init__(self, host: Host, options: Options, weights: Path) -> None:
        self._host, self._options, self._weights = host, options, weights
        self._versions = {path: version_of(path.stat()) for path in _files_of(weights)}

    def require_loaded(self, model: nn.Module, log: WeightsLog) -> list[UnloadedWeights]:
        """Raise if the plugin did not load the weights, and record the files if it did.

        Returns the parameters that are random, where that is an error only if they are used.
        """
        loaded = set().union(*(load.leading_values for load in log.loads))
        changed_since = bool(loaded) and not leading_values(model) <= loaded
        if self._came_through_onnxport(model, log) and not changed_since:
            return []
        parameters = _parameter_fingerprints(model)
        stored = self._stored_values(log)
        wanted = set(parameters.values())
        sources = [path for path, values in stored.items() if values & wanted]
        unloaded = []
        if not sources or not wanted <= set().union(*stored.values()):
            unloaded = self._check_by_rebuilding(model, parameters)
        if changed_since and not sources:
            context.notice(
                f"The plugin changed every weight after it loaded {self._weights.name}, so the "
                "file holds none of that checkpoint's values."
            )
        self._record(sources or list(self._versions))
        return unloaded

    def _came_through_onnxport(self, model: nn.Module, log: WeightsLog) -> bool:
        filled = [load.module for load in log.loads if self._is_part_of_weights(load.path)]
        for read in log.reads:
            if self._is_part_of_weights(read.file.absolute_path):
                saved = read.contents
                filled += saved.values() if isinstance(saved, dict) else [saved]
        own = _parts(model)
        return any(isinstance(module, nn.Module) and _parts(module) & own for module in filled)

    def _is_part_of_weights(self, path: Path) -> bool:
        # A file in a folder of weights may be a link that leads out of it, as in a model cache.
        weights = self._weights.resolve()
        return any(place.resolve() == weights for place in (path, *path.parents))

    def _stored_values(self, log: WeightsLog) -> dict[Path, set[_Fingerprint]]:
        already_read = {read.file.absolute_path: read.contents for read in log.reads}
        return {
            path: _checkpoint_fingerprints(
                already_read[path] if path in already_read else _read_if_safe(path)
            )
            for path in self._versions
        }

    def _check_by_rebuilding(
        self, model: nn.Module, parameters: dict[str, _Fingerprint]
    ) -> list[UnloadedWeights]:
        reseeded = self._rebuild(self._weights, other_seed=True)
        if reseeded is None:
            context.notice(
                f"Could not confirm that the plugin loaded all weights from {self._weights.name}: "
                "its build_model cannot be called a second time."
            )
            return []
        random = [name for name, value in parameters.items() if reseeded.get(name) != value]
        if random and len(random) == len(parameters):
            raise self._still_random(random)
        with tempfile.TemporaryDirectory(prefix="onnxport-") as folder:
            without = self._rebuild(Path(folder, f"missing-{self._weights.name}"), other_seed=False)
        if without == parameters:
            raise self._not_loaded("it builds the same model without that file")
        # A frozen parameter, such as a random projection, may be random on purpose.
        tensors = {
            name: tensor
            for name, tensor in model.named_parameters()
            if name in random and tensor.requires_grad
        }
        return [UnloadedWeights(tensors, self._still_random)]

    def _rebuild(self, weights: Path, other_seed: bool) -> dict[str, _Fingerprint] | None:
        """Build the model again, and return its fingerprints.

        None if the plugin fails to build it.
        """
        shift = int(other_seed)
        seed = (self._options.seed + shift) % 2**32
        options = self._options.model_copy(update={"weights": weights})
        manual_seed = torch.manual_seed
        with (
            context.recording(context.RunContext()),
            logging_weights(),
            seeded(seed),
            # A plugin that sets a seed of its own would hide that its weights are random.
            patch.object(torch, "manual_seed", lambda seed: manual_seed(int(seed) ^ shift)),
        ):
            try:
                return _parameter_fingerprints(self._host.build_model(options).module)
            except (OnnxportError, SystemExit):
                return None

    def _record(self, paths: Sequence[Path]) -> None:
        """Hash the files that the plugin read by its own means. The largest is recorded last."""
        run = context.current()
        if run is None or any(self._is_part_of_weights(read.path) for read in run.checkpoints):
            return
        for path in paths:
            if not path.is_file():
                raise changed_while_loading(path)
        for path in sorted(paths, key=lambda path: path.stat().st_size):
            checkpoint.record_checkpoint(CheckpointFile(path))
            if version_of(path.stat()) != self._versions[path]:
                raise changed_while_loading(path)

    def _still_random(self, names: list[str]) -> InputError:
        return self._not_loaded(f"these weights are still random: {listing(names, 4)}")

    def _not_loaded(self, evidence: str) -> InputError:
        return InputError(
            f"The plugin {self._host.adapter.name} did not load --weights {self._weights}: "
            f"{evidence}.",
            "Call onnxport.load_weights(model, options) in its build_model.",
        )


def _files_of(weights: Path) -> list[Path]:
    """Return the file, or those in the folder. Hidden ones belong to tools such as git."""
    files = [weights.absolute()]
    for folder, subfolders, names in os.walk(weights.absolute()):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return [path for path in files if os.access(path, os.R_OK) and path.is_file()]


def _parts(model: nn.Module) -> set[int]:
    return {id(part) for part in (*model.modules(), *model.parameters())}


def _read_if_safe(path: Path) -> Any:
    """Read a checkpoint. None if it is in the plugin's own format, or would need to run code."""
    try:
        return checkpoint.open_checkpoint(path, trusted=False, code=(), may_map=True)[1]
    except InputError:
        return None


def _parameter_fingerprints(model: nn.Module) -> dict[str, _Fingerprint]:
    """Return the fingerprint of each parameter, by its name.

    Constant ones, such as a bias of zeros, are left out, since they match any checkpoint.
    """
    return {
        name: _fingerprint(tensor)
        for name, tensor in model.named_parameters()
        if _is_dense(tensor) and not _is_constant(tensor)
    }


def _checkpoint_fingerprints(contents: Any) -> set[_Fingerprint]:
    return {_fingerprint(tensor) for tensor in _tensors_in(contents) if _is_dense(tensor)}


def _fingerprint(tensor: torch.Tensor) -> _Fingerprint:
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.numel(), int(values.float().view(torch.int32).sum(dtype=torch.int64))


def _is_dense(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and tensor.numel() > 0


def _is_constant(tensor: torch.Tensor) -> bool:
    first = tensor.detach().flatten()[0]
    return bool((tensor == first).all()) if tensor.numel() > 1 else first.item() in (0, 1)


def _tensors_in(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.export.ExportedProgram):
        value = value.state_dict
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield torch.from_numpy(value.astype(np.float32))
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth - 1)


def _copy_into_memory(model: nn.Module) -> None:
    """Copy the model's tensors out of any memory that is mapped from a checkpoint.

    Otherwise, saving over the checkpoint would change the model in the middle of the run.
    `load_state_dict` copies, so this concerns only a pickled model and tensors that a plugin
    assigns. Views of one storage, such as tied weights, still share their memory afterwards.
    """
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, attributes)]
    copies: dict[tuple[int, int], torch.UntypedStorage] = {}
    for tensor in filter(_may_be_mapped, tensors):
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in copies:
            copies[key] = storage.clone()
        layout = tensor.storage_offset(), tensor.size(), tensor.stride()
        tensor.data = tensor.new_empty(0).set_(copies[key], *layout)


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or not tensor.is_cpu or tensor.is_quantized:
        return False
    return not tensor.untyped_storage().resizable()  # memory that torch allocated can be resized


class WeightUsage(OperatorMode):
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
