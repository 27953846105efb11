"""Where the model runs. It is analysed and exported on the CPU, and probed on `--device`.

Code that was written for a GPU names it in many ways: `.cuda()`, `.to(self.device)`, a keyword, or
a tensor that is no buffer. All of those mean "where the model is", and here they are made to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import tensors_in
from onnxport.errors import InputError

_CPU = torch.device("cpu")
_TENSOR_TYPES = ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
_taken_off_gpu: ContextVar[list[tuple[Tensor, Tensor]] | None] = ContextVar("taken", default=None)
"""The tensors that `Module.to` does not move, each with its data on the GPU."""


def require_device(name: str) -> None:
    if name != "cpu" and (torch.device(name).index or 0) >= torch.cuda.device_count():
        why = "sees no such GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"--device {name} is not available: torch {torch.__version__} {why}.",
            "Check the driver and the build of torch, or drop --device.",
        )


class GpuRedirect(TorchFunctionMode):
    """Sends to `device` whatever the model's code sends to a GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._may_meet_gpu_tensors = device == _CPU and torch.cuda.is_initialized()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._may_meet_gpu_tensors:  # Such as one in a global, a closure or a helper object.
            take_off_gpu(tensors_in((args, kwargs)))
        if _is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": self._device}
        if func is Tensor.cuda:
            return args[0].to(self._device)
        if func is Tensor.pin_memory and self._device.type != "cuda":
            return args[0]
        if func is Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], self._device, *args[2:])
        elif func is Tensor.type and len(args) > 1 and (dtype := _dtype_of_gpu_type(args[1])):
            return args[0].to(self._device, dtype)
        return func(*args, **kwargs)


def redirected_to(device: torch.device) -> AbstractContextManager[Any]:
    # Strict torch.export reads the code, and does not run it.
    return nullcontext() if torch.compiler.is_dynamo_compiling() else GpuRedirect(device)


def while_building() -> AbstractContextManager[Any]:
    """Keep the model's constructor on the CPU. With a GPU, it is moved there afterwards instead."""
    return nullcontext() if torch.cuda.device_count() else GpuRedirect(_CPU)


def _is_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    # A number is the index of a GPU. For a tensor on the CPU, `get_device` gives -1.
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _dtype_of_gpu_type(kind: Any) -> torch.dtype | None:
    """Return the dtype of `torch.cuda.FloatTensor` and its like, also when given by name."""
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return getattr(torch, kind.removeprefix("torch.cuda.")).dtype
    return kind.dtype if getattr(kind, "is_cuda", False) is True else None


def take_off_gpu(tensors: Iterable[Tensor]) -> None:
    """Move each tensor to the CPU in place, until the run ends."""
    if (taken := _taken_off_gpu.get()) is not None:
        for tensor in tensors:
            if tensor.is_cuda:
                taken.append((tensor, tensor.data))
                tensor.data = tensor.data.cpu()


@contextmanager
def gpu_code_allowed() -> Iterator[None]:
    """Let code for a GPU run on the CPU. Afterwards, the caller's tensors are on the GPU again."""
    with ExitStack() as stack:
        taken: list[tuple[Tensor, Tensor]] = []
        stack.callback(_taken_off_gpu.reset, _taken_off_gpu.set(taken))
        if not torch.cuda.device_count():
            for name, stand_in in _stand_ins().items():
                if hasattr(torch.cuda, name):
                    _replace(stack, torch.cuda, name, stand_in)
            # The model's own code may load a checkpoint that was saved on a GPU.
            _replace(stack, torch.serialization, "default_restore_location", lambda cpu, _: cpu)
        try:
            yield
        finally:
            for tensor, data in reversed(taken):
                tensor.data = data


class _GpuTensorType(type):
    """Stands for `torch.cuda.FloatTensor` or its like. It makes tensors on the CPU.

    The CPU's own type would not do, since `isinstance` would then find every tensor on a GPU.
    """

    is_cuda = True
    on_cpu: Any

    @property
    def dtype(cls) -> torch.dtype:
        return cls.on_cpu.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.on_cpu(*args, **kwargs)


def _stand_ins() -> dict[str, Callable[..., Any]]:
    """Return what replaces the parts of `torch.cuda` that raise on a machine without a GPU."""
    names = [f"{name}Tensor" for name in _TENSOR_TYPES]
    return {
        **{name: _GpuTensorType(name, (), {"on_cpu": getattr(torch, name)}) for name in names},
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: None,
        "reset_peak_memory_stats": lambda device=None: None,
        "device": nullcontext,
    }


@contextmanager
def moved_to(name: str, model: nn.Module) -> Iterator[None]:
    """Move the model to a device for the block. It stays until its snapshot is restored.

    TF32 is off: its ten bits of precision would hide the errors that we look for.
    """
    with ExitStack() as stack:
        if name != "cpu":
            model.to(name)
            taken = [tensor for tensor, _ in _taken_off_gpu.get() or ()]
            for tensor in taken:
                tensor.data = tensor.data.to(name)
            stack.callback(_to_cpu, taken)
            _switch_tf32_off(stack)
        yield


def _to_cpu(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.data = tensor.data.cpu()


def _switch_tf32_off(stack: ExitStack) -> None:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # From torch 2.9 there are two settings, and the old one cannot be read once the new one is set.
    if hasattr(cudnn, "conv"):
        for backend in (matmul, cudnn.conv, cudnn.rnn):
            _replace(stack, backend, "fp32_precision", "ieee")
    else:
        for backend in (matmul, cudnn):
            _replace(stack, backend, "allow_tf32", False)


def _replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
