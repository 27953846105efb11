"""Models that are prepared for quantization, with torch's observers and fake quantizers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onnxport._torch.layers import quantization_classes
from onnxport.errors import InputError, listing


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
