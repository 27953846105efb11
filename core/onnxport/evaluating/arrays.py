"""The steps for examples that are the network's own inputs, in .npy and .npz files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxport._runner import data, errors, network, pipeline, step
from onnxport._runner.steps.inference import Run
from onnxport._support import context
from onnxport._support.arrays import keys_for
from onnxport.errors import listing
from onnxport.spec import Array

_TYPES = "token_type_ids"


def for_arrays(steps: pipeline.Pipeline | None, calls: network.Network) -> list[step.Step]:
    """Return steps that read arrays and call the network, and then go on as `steps` do."""
    run = steps.inference if steps and isinstance(steps.inference, Run) else Run()
    inputs = run.adapted(calls).inputs
    feeding = _RunArrays(output=run.output, has_batch_axis=run.has_batch_axis)
    return [_ReadArrays(inputs=inputs), feeding, *(steps.steps[steps.call + 1 :] if steps else ())]


@dataclass(frozen=True, kw_only=True)
class _ReadArrays(step.Decoder):
    kind: ClassVar[str] = "read_arrays"

    inputs: Sequence[network.Tensor]

    def apply(self, data: data.Data) -> None:
        loaded = np.load(data.source, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"arr_0": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
        names = [tensor.name for tensor in self.inputs]
        keys = keys_for(arrays, names)
        if not keys and names[-1] == _TYPES and (keys := keys_for(arrays, names[:-1])):
            # Without them, transformers too takes every token for one of the first text.
            arrays[_TYPES], keys = np.zeros_like(arrays[keys[0]]), [*keys, _TYPES]
        if not keys:
            raise errors.BadFile(f"it has {listing(arrays)}, and the model takes {listing(names)}")
        if "arr_1" in keys:
            context.notice(f"Arrays without names are taken in the order {listing(names)}.")
        data.values, *others = (
            arrays[key][None] if arrays[key].ndim < len(tensor.shape) else arrays[key]
            for key, tensor in zip(keys, self.inputs, strict=True)
        )
        # Not under their names, since the runner would cut the padding off by an attention_mask.
        data.beside = {str(n): array for n, array in enumerate(others)}


@dataclass(frozen=True, kw_only=True)
class _RunArrays(Run):
    def feed(self, data: data.Data) -> list[Array]:
        return [data.values, *data.beside.values()]
