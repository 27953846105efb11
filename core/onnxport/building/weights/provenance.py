"""Makes sure that the model which a plugin built holds the values of `--weights`.

A plugin may load the file by any means, so the checks go from cheap to costly:

1. `load_weights` filled the model from the file and no parameter has changed since, or the file
   held the model itself.
2. The values of all the model's parameters are in the file.
3. Otherwise the model is built again. Parameters that change with the seed are random, and a
   model that stays the same when `--weights` names a missing file does not depend on the file.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from onnxport._support import context
from onnxport.building.model.randomness import seeded
from onnxport.building.weights import activity, checkpoint, fingerprints
from onnxport.building.weights.activity import Activity, UnloadedWeights
from onnxport.building.weights.file import CheckpointFile, changed_while_loading, version_of
from onnxport.building.weights.fingerprints import Fingerprint
from onnxport.errors import InputError, OnnxportError, listing
from onnxport.host.host import Host
from onnxport.options import Options


class WeightsCheck:
    """Checks that a plugin's model holds the values of `--weights`.

    Create it before `build_model`, so that it can tell if the files change during the call.
    """

    def __init__(self, host: Host, options: Options, weights: Path) -> None:
        self._host, self._options, self._weights = host, options, weights
        self._versions = {path: version_of(path.stat()) for path in _files_of(weights)}

    def require_loaded(self, model: nn.Module, log: Activity) -> list[UnloadedWeights]:
        """Raise if the plugin did not load the weights, and record the files if it did.

        Returns the parameters that are random, where that is an error only if they are used.
        """
        loaded = set().union(*(load.glimpses for load in log.loads))
        changed_since = bool(loaded) and not activity.glimpses_of(model) <= loaded
        if self._came_through_onnxport(model, log) and not changed_since:
            return []
        parameters = fingerprints.of_parameters(model)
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

    def _came_through_onnxport(self, model: nn.Module, log: Activity) -> bool:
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

    def _stored_values(self, log: Activity) -> dict[Path, set[Fingerprint]]:
        already_read = {read.file.absolute_path: read.contents for read in log.reads}
        return {
            path: fingerprints.of_checkpoint(
                already_read[path] if path in already_read else _read_if_safe(path)
            )
            for path in self._versions
        }

    def _check_by_rebuilding(
        self, model: nn.Module, parameters: dict[str, Fingerprint]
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

    def _rebuild(self, weights: Path, other_seed: bool) -> dict[str, Fingerprint] | None:
        """Build the model again, and return its fingerprints.

        None if the plugin fails to build it.
        """
        shift = int(other_seed)
        seed = (self._options.seed + shift) % 2**32
        options = self._options.model_copy(update={"weights": weights})
        manual_seed = torch.manual_seed
        with (
            context.recording(context.RunContext()),
            activity.watching(),
            seeded(seed),
            # A plugin that sets a seed of its own would hide that its weights are random.
            patch.object(torch, "manual_seed", lambda seed: manual_seed(int(seed) ^ shift)),
        ):
            try:
                return fingerprints.of_parameters(self._host.build_model(options).module)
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
            checkpoint.record(CheckpointFile(path))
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
        return checkpoint.read(path, trusted=False, code=(), may_map=True)[1]
    except InputError:
        return None
