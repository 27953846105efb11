"""Builds and runs TensorRT engines. torch holds their memory on the GPU."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt
import torch

from onnxport.spec import Array

Shape = tuple[int, ...]


class _Output(trt.IOutputAllocator):
    """The memory of one output on the GPU.

    TensorRT asks for the memory while it runs, so the shape may depend on values.
    """

    def __init__(self) -> None:
        trt.IOutputAllocator.__init__(self)
        self.memory = torch.empty(0, dtype=torch.uint8)
        self.shape: Shape = ()

    def reallocate_output_async(
        self, name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        if len(self.memory) < max(size, 1):
            self.memory = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
        return self.memory.data_ptr()

    def notify_shape(self, name: str, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)


class Engine:
    """A file as a TensorRT engine, which is built again for inputs outside its range of sizes."""

    def __init__(self, path: Path, allows_tf32: bool) -> None:
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._builder, self._allows_tf32 = trt.Builder(self._logger), allows_tf32
        # Such a network computes in the types of the file, as every network does in TensorRT 11.
        strong = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        self._network = self._builder.create_network(0 if strong is None else 1 << int(strong))
        # The parser owns the weights, so it must live as long as the network.
        self._parser = trt.OnnxParser(self._network, self._logger)
        if not self._parser.parse_from_file(str(path)):
            raise RuntimeError(self._parser.get_error(0).desc())
        self._runtime = trt.Runtime(self._logger)
        self._ranges: dict[str, tuple[Shape, Shape]] = {}
        self._engine: Any = None
        self._context: Any = None
        self._timings: Any = None
        outputs = map(self._network.get_output, range(self._network.num_outputs))
        self._outputs = {tensor.name: _Output() for tensor in outputs}
        self.last_seconds = 0.0
        """The time of the last run, without the copies to and from the GPU."""

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        ranges = {name: self._widened(name, array.shape) for name, array in inputs.items()}
        if ranges != self._ranges or self._context is None:
            self._build(ranges)
        # The tensors must live until the run has ended.
        held = [self._on_device(name, array) for name, array in inputs.items()]
        stream, started = torch.cuda.current_stream(), time.perf_counter()
        if not self._context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("The engine fails to run.")
        stream.synchronize()
        self.last_seconds = time.perf_counter() - started
        del held
        return [self._on_host(name, self._outputs[name]) for name in outputs]

    def _on_device(self, name: str, array: Array) -> torch.Tensor:
        if self._engine.is_shape_inference_io(name):
            raise RuntimeError(f"The values of the input {name} decide a shape.")
        # An engine takes float32 for float64, and refuses a null address for an empty tensor.
        content = array.astype(trt.nptype(self._engine.get_tensor_dtype(name))).tobytes() or b"\0"
        tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8).cuda()
        if not self._context.set_input_shape(name, array.shape):
            raise RuntimeError(f"The engine refuses the shape {list(array.shape)} for {name}.")
        self._context.set_tensor_address(name, tensor.data_ptr())
        return tensor

    def _widened(self, name: str, shape: Shape) -> tuple[Shape, Shape]:
        low, high = self._ranges.get(name, (shape, shape))
        return tuple(map(min, low, shape)), tuple(map(max, high, shape))

    def _build(self, ranges: dict[str, tuple[Shape, Shape]]) -> None:
        config, profile = self._builder.create_builder_config(), None
        if not self._allows_tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        # With the timings of the last build, the next takes a fraction of the time.
        self._timings = self._timings or config.create_timing_cache(b"")
        config.set_timing_cache(self._timings, False)
        for tensor in map(self._network.get_input, range(self._network.num_inputs)):
            if -1 in tuple(tensor.shape):
                low, high = ranges[tensor.name]
                profile = profile or self._builder.create_optimization_profile()
                profile.set_shape(tensor.name, low, high, high)
        if profile:
            config.add_optimization_profile(profile)
        if (plan := self._builder.build_serialized_network(self._network, config)) is None:
            raise RuntimeError(f"No engine can be built for the sizes {ranges}.")
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context, self._ranges = self._engine.create_execution_context(), ranges
        for name, output in self._outputs.items():
            self._context.set_output_allocator(name, output)

    def _on_host(self, name: str, result: _Output) -> Array:
        dtype = np.dtype(trt.nptype(self._engine.get_tensor_dtype(name)))
        size = int(np.prod(result.shape)) * dtype.itemsize
        return result.memory[:size].cpu().numpy().view(dtype).reshape(result.shape)
