"""A decoder's cache, and the calls that read and write it: by copies, on a GPU, or in place."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from .data import Array
from .errors import BadModel
from .network import Network
from .providers import CPU, CUDA

METADATA_KEY, IN_PLACE = "onnxport_cache", "in place"
"""Marks a file whose `past` may be longer than its mask, and be the buffer of its `present`."""
_SMALLEST_BUFFER = 64


def cache_for(network: Network, outputs: Mapping[str, str]) -> Cache:
    """Return the fastest kind that the network allows. `outputs` names each input's successor."""
    returned = {tensor.name for tensor in network.outputs}
    if returned and (lacking := [name for name in outputs.values() if name not in returned]):
        raise BadModel(f"The step generate needs the decoder's output {lacking[0]}.")
    if network.session is None:
        return Cache(network, outputs)
    providers = network.session.get_providers()
    is_marked = network.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY) == IN_PLACE
    if is_marked and providers != [CPU]:
        warnings.warn(
            "The file's attention was fused for a CPU, and may be slow here. Export the model "
            "with this --provider, or with --no-fuse.",
            stacklevel=1,
        )
    if providers[0] == CUDA:
        return DeviceCache(network, outputs, "cuda")
    return (InPlaceCache if is_marked and providers == [CPU] else Cache)(network, outputs)


class Cache:
    """Each call returns the whole cache as new arrays."""

    def __init__(self, network: Network, outputs: Mapping[str, str]) -> None:
        self._network, self._outputs = network, outputs
        self._arrays: dict[str, Array] = {}

    def arrays(self) -> dict[str, Array]:
        """Return what it holds, by the names of the inputs."""
        return self._arrays

    def load(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    def call(self, feed: Mapping[str, Array], new_tokens: int) -> Array:
        """Run the network on the cache and these other inputs, and return its first output."""
        network, known = self._network, {**feed, **self._arrays}
        results = network.infer([known[tensor.name] for tensor in network.inputs])
        named = {tensor.name: array for tensor, array in zip(network.outputs, results, strict=True)}
        self._arrays = {name: named[output] for name, output in self._outputs.items()}
        return results[0]


class DeviceCache(Cache):
    """The cache stays on the device between calls, and so do the encoder's keys and values."""

    def __init__(self, network: Network, outputs: Mapping[str, str], device: str) -> None:
        super().__init__(network, outputs)
        self._device = device
        self._values: dict[str, Any] = {}
        self._copies: dict[str, tuple[Array, Any]] = {}

    def arrays(self) -> dict[str, Array]:
        return {name: value.numpy() for name, value in self._values.items()} or self._arrays

    def load(self, arrays: Mapping[str, Array]) -> None:
        super().load(arrays)
        self._values = {}

    def call(self, feed: Mapping[str, Array], new_tokens: int) -> Array:
        binding = self._network.session.io_binding()
        for name, array in {**feed, **self._arrays}.items():
            if array.ndim == 4 and array.size and name in feed:
                binding.bind_ortvalue_input(name, self._copy_of(name, array))
            else:
                binding.bind_cpu_input(name, array)
        for name, value in self._values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(self._network.outputs[0].name)
        for name in self._outputs.values():
            binding.bind_output(name, self._device)
        self._network.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        scores, *values = binding.get_outputs()
        self._arrays, self._values = {}, dict(zip(self._outputs, values, strict=True))
        return scores.numpy()

    def _copy_of(self, name: str, array: Array) -> Any:
        from onnxruntime import OrtValue

        if name not in self._copies or self._copies[name][0] is not array:
            self._copies[name] = array, OrtValue.ortvalue_from_numpy(array, self._device)
        return self._copies[name][1]


class InPlaceCache(Cache):
    """Each call adds its tokens to buffers, which double when they are full."""

    _length = 0
    _binding: Any = None

    def arrays(self) -> dict[str, Array]:
        return {name: buffer[:, :, : self._length] for name, buffer in self._arrays.items()}

    def load(self, arrays: Mapping[str, Array]) -> None:
        self._arrays, self._binding = dict(arrays), None
        self._length = next(iter(arrays.values())).shape[2]

    def call(self, feed: Mapping[str, Array], new_tokens: int) -> Array:
        total = self._length + new_tokens
        if self._binding is None or total > next(iter(self._arrays.values())).shape[2]:
            self._bind(max(2 * total, _SMALLEST_BUFFER))
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        # This forgets the last call's scores, whose shape the runtime would hold the next ones to.
        self._binding.bind_output(self._network.outputs[0].name)
        self._network.session.run_with_iobinding(self._binding)
        self._length = total
        return self._binding.get_outputs_as_ortvaluevector()[0].numpy()

    def _bind(self, capacity: int) -> None:
        from onnxruntime import OrtValue

        binding = self._network.session.io_binding()
        binding.bind_output(self._network.outputs[0].name)
        for name, held in self.arrays().items():
            rows, heads, length, width = held.shape
            # Zeros take no memory until they are written.
            buffer = self._arrays[name] = np.zeros((rows, heads, capacity, width), held.dtype)
            buffer[:, :, :length] = held
            value = OrtValue.ortvalue_from_numpy(buffer)
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(self._outputs[name], value)
        self._binding = binding
