"""Makes a model ready for repeatable inference on the CPU. A snapshot undoes its changes."""

from __future__ import annotations

import copy
import inspect
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxport._support import context
from onnxport._torch import capture, compiled, control_flow, tracer
from onnxport._torch.layers import quantization_classes
from onnxport._torch.unscripting import unscripted
from onnxport.building.model.device import take_off_gpu
from onnxport.building.model.snapshot import Snapshot
from onnxport.errors import InputError, listing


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
    """Return the module inside DataParallel, DistributedDataParallel and `torch.compile`.

    A scripted module that may keep state is replaced by its twin.
    """
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    original = compiled.original_of(module)
    return unscripted(module) if original is None else unwrapped(original)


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
        stack.enter_context(control_flow.control_flow_in_python())
        yield


def require_observers_off(model: nn.Module) -> None:
    """Raise if a fake quantizer still observes its inputs.

    `eval()` leaves the observers on, and then each call moves the grid that it rounds to.
    """
    classes = quantization_classes()
    observing = [
        name or type(module).__name__
        for name, module in model.named_modules()
        if isinstance(module, classes.fake_quantizer) and not isinstance(module, classes.fixed)
        if _is_on(module, "observer_enabled") and _is_on(module, "fake_quant_enabled")
    ]
    if observing:
        raise InputError(
            "The model's quantization observers are still on, so each call changes its scales: "
            f"{listing(observing)}.",
            "After calibrating, call model.apply(torch.ao.quantization.disable_observer)",
        )


def freeze_quantizers(model: nn.Module) -> None:
    """Give each fake quantizer its scale as a constant. Restoring a snapshot undoes that.

    Their switches are buffers, which `torch.export` cannot branch on, and the fused kind is an
    operator that no exporter has. An observer alone passes its input on, and is left out.
    """
    classes = quantization_classes()
    for module in model.modules():
        # A scripted module raises if its class is asked for this in the usual way.
        forward = inspect.getattr_static(type(module), "forward")
        if any(forward is known.forward for known in classes.fake_quantizer):
            module.forward = _frozen(module)
        elif any(forward is known.forward for known in classes.observer):
            module.forward = _unchanged


def _is_on(quantizer: Any, switch: str) -> bool:
    return bool(getattr(quantizer, switch)[0])


def _unchanged(values: Tensor) -> Tensor:
    return values


def _frozen(quantizer: Any) -> Callable[[Tensor], Tensor]:
    if not _is_on(quantizer, "fake_quant_enabled"):
        return _unchanged
    observer = quantizer.activation_post_process
    if isinstance(quantizer, quantization_classes().fused):
        # It works its scale out anew on each call, so the stored one may be out of date.
        quantizer = copy.deepcopy(quantizer)
        shape = [1] * max(quantizer.ch_axis, 0) + [observer.min_val.numel(), 1]
        quantizer.forward(torch.zeros(shape))
    limits = {"quant_min": observer.quant_min, "quant_max": observer.quant_max}
    if quantizer.is_per_channel:
        return partial(
            torch.fake_quantize_per_channel_affine,
            scale=quantizer.scale.detach().clone(),
            zero_point=quantizer.zero_point.detach().clone(),
            axis=quantizer.ch_axis,
            **limits,
        )
    return partial(
        torch.fake_quantize_per_tensor_affine,
        scale=float(quantizer.scale),
        zero_point=int(quantizer.zero_point),
        **limits,
    )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch for the block, and restore them after."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def random_state() -> bytes:
    """Return a value that changes when any of the three random generators is used."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
