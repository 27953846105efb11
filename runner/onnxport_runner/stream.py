"""`Stream`, which carries a file's state from call to call."""

from __future__ import annotations

from collections.abc import Iterator
from os import PathLike
from typing import Any

import numpy as np

from .data import Answer, Array, Data
from .errors import BadFile, BadModel, RunnerError, brief
from .network import Network, Tensor
from .pipeline import Pipeline
from .state import Carrier
from .steps.audio import DecodeAudio


class Stream:
    def __init__(self, pipeline: Pipeline | None, network: Network) -> None:
        self._pipeline, self._carrier = pipeline, Carrier(network)
        self._network = self._carrier.network
        self._last_shapes: dict[str, tuple[int, ...]] = {}
        """A small model's call takes little longer than the check of a shape."""

    def __call__(self, source: Any) -> Answer:
        """The answer to the next raw input, such as a frame. Without steps, this is `run`."""
        return self._pipeline(source, self._network) if self._pipeline else self.run(source)

    def run(self, *arrays: Any, **named: Any) -> dict[str, Array]:
        """The outputs by name, for the next inputs of the network. Neither holds the state."""
        inputs, outputs = self._network.inputs, self._network.outputs
        rest = [tensor.name for tensor in inputs[len(arrays) :]]
        if len(arrays) > len(inputs) or named.keys() != set(rest):
            raise BadFile(f"The model takes {', '.join(tensor.name for tensor in inputs)}.")
        feed = list(map(self._fitted, [*arrays, *map(named.get, rest)], inputs))
        try:
            results = self._network.infer(feed)
        except RunnerError:
            raise
        except Exception as error:
            raise BadFile(f"The model fails on this call: {brief(error)}") from error
        return {tensor.name: array for tensor, array in zip(outputs, results, strict=True)}

    def sound(
        self,
        source: str | PathLike[str] | Array,
        *,
        rate: int | None = None,
        chunk: int | None = None,
    ) -> Iterator[dict[str, Array]]:
        """Feed a sound in chunks, and yield the outputs for each.

        A file is mixed to one channel and resampled to `rate`, which is the model's. An array is
        taken to be at that rate. `chunk` is needed only if the model takes several lengths. The
        last chunk is padded with silence, if the model takes none so short.
        """
        tensor, *others = self._network.inputs
        if others or not tensor.shape:
            raise BadModel("sound() is for a model whose only input is a sound. Use run().")
        allowed = self._network.range_of(tensor.shape[-1])
        length = chunk or (allowed.min if allowed.min == allowed.max else 0)
        if length < 1 or not allowed.allows(length):
            raise BadFile(f"Give chunk=N. The model takes {allowed} samples at a time.")
        samples = _decoded(source, rate)
        chunks = (samples[start : start + length] for start in range(0, len(samples), length))
        padded = (
            c if len(c) == length else np.pad(c, (0, allowed.filled(len(c)) - len(c)))
            for c in chunks
        )
        return (self.run(each.reshape([1] * (len(tensor.shape) - 1) + [-1])) for each in padded)

    def reset(self) -> None:
        """Go back to the state of the first call."""
        self._carrier.reset()

    def _fitted(self, values: Any, tensor: Tensor) -> Array:
        try:
            array = np.asarray(values, tensor.dtype, order="C")
        except (TypeError, ValueError) as error:
            raise BadFile(f"{tensor.name} must be an array of {tensor.dtype}.") from error
        if self._last_shapes.get(tensor.name) == array.shape:
            return array
        sizes = zip(tensor.shape, array.shape, strict=False)
        unmet = [dim for dim, size in sizes if not self._network.range_of(dim).allows(size)]
        if unmet or array.ndim != len(tensor.shape):
            takes = self._network.in_words(tensor, unmet)
            raise BadFile(f"{tensor.name} has the shape {list(array.shape)}, and {takes}.")
        self._last_shapes[tensor.name] = array.shape
        return array


def _decoded(source: Any, rate: int | None) -> Array:
    if not (isinstance(source, np.ndarray) or 1000 <= (rate or 0) <= 384_000):
        raise BadFile("Give the model's sample rate, such as rate=16000, to read a file.")
    data = Data(source)
    try:
        DecodeAudio(rate=rate or 16_000).apply(data)
    except (BadFile, OSError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else brief(error)
        raise BadFile(f"The sound cannot be read: {reason}") from error
    return data.values[0]
