"""Makes a model ready for inference on the CPU. A snapshot undoes all of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from onnxport._support import context
from onnxport._torch import capture, compiled, tracer
from onnxport.building.model.device import take_off_gpu
from onnxport.building.model.snapshot import Snapshot
from onnxport.errors import InputError


def for_inference(model: nn.Module, input_dtypes: Sequence[str]) -> nn.Module:
    """Unwrap the model, and put it on the CPU, in eval mode and in the dtype of its inputs."""
    model = unwrapped(model)
    for module in list(model.modules()):
        if not tracer.is_scripted(module):
            compiled.undo_compile_in_place(module)
            compiled.replace_children(module, unwrapped)
    if any(tensor.is_meta for tensor in model.parameters()):
        raise InputError("The model is on the meta device.", "Build it with real weights.")
    try:
        model.eval()
    except NotImplementedError:  # An exported program keeps the mode that it was saved in.
        model.training = False
    model.cpu()
    if torch.cuda.is_initialized():
        take_off_gpu(Snapshot(model).tensors)
    dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in model.parameters()}
    for dtype in sorted(dtypes & {"float16", "bfloat16"} - set(input_dtypes)):
        context.notice(
            f"The {dtype} weights are exported as float32, since no input of the file is {dtype}."
        )
        model.float()
    return model


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside DataParallel, DistributedDataParallel and `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    original = compiled.original_of(module)
    return module if original is None else unwrapped(original)


@contextmanager
def plain_execution() -> Iterator[None]:
    """Run models as written: no compilation, no autocast, and no attention fast path.

    The fast path cannot be exported, and it alone returns zeros at padded positions.
    """
    with ExitStack() as stack:
        # The model's own autocast regions inherit the second setting. Cached casts stop a trace.
        stack.enter_context(torch.autocast("cpu", enabled=False, cache_enabled=False))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(tracer.scripts_unoptimized())
        stack.enter_context(compiled.compiled_functions_run_eagerly())
        stack.enter_context(capture.input_checks_hidden())
        yield
