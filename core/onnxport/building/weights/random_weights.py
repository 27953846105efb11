"""`--random-weights`: weights through which the input still reaches the output.

Default initialization lets the signal die out or hides whole blocks behind a zero, and then a
broken graph gives the same outputs as a right one.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from onnxport._torch.layers import is_convolution, is_norm


@torch.no_grad()
def rescale_random_weights(model: nn.Module, forward: Callable[[], object]) -> None:
    """Refill the layers that start at zero, then rescale each layer in one forward pass."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-3:
            if parameter.ndim > 1 and name.endswith("weight"):
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.02)
            else:
                parameter.uniform_(0.1, 0.3)
    seen: dict[nn.Module, None] = {}

    def set_statistics(module: Any, args: Any) -> None:
        if module not in seen and module.running_mean is not None and args:
            seen[module] = None
            values = args[0].transpose(0, 1).reshape(args[0].shape[1], -1).float()
            # Subtracting the whole mean makes a deep network amplify rounding errors, so half is
            # used. A channel may have few values, so its variance is averaged with the layer's.
            mean = values.mean(1) / 2
            squares = (values - mean[:, None]).square()
            module.running_mean.copy_(mean)
            module.running_var.copy_((squares.mean(1) + squares.mean()) / 2 + 1e-12)

    def rescale(module: Any, args: Any, output: Any) -> Any:
        if module in seen or not isinstance(output, torch.Tensor) or output.numel() < 2:
            return None
        seen[module] = None
        bias = module.bias if isinstance(module.bias, torch.Tensor) else None
        # Scaling the weight scales the output only in torch's own `forward`, and only if the
        # weight is a parameter and not computed from others, as under weight normalization.
        has_torch_forward = type(module).forward.__module__.startswith("torch.")
        if not has_torch_forward or "weight" not in dict(module.named_parameters(recurse=False)):
            return None
        shape = [-1] if isinstance(module, nn.Linear) else [-1, *[1] * len(module.kernel_size)]
        offset = 0 if bias is None else bias.view(shape)
        magnitude = float((output - offset).square().mean().sqrt())
        if not 0 < magnitude < float("inf") or 0.2 < magnitude < 5:
            return None
        factor = 0.5 / magnitude
        module.weight.mul_(factor)
        return (output - offset) * factor + offset

    with ExitStack() as stack:
        for module in model.modules():
            if is_norm(module):
                stack.enter_context(module.register_forward_pre_hook(set_statistics))
            elif is_convolution(module) or isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(rescale))
        forward()
    # Gated activations overflow on inputs that are larger than the ones seen here. Halving the
    # output of the first norm leaves room for those.
    first: Any = next((module for module in seen if is_norm(module)), None)
    if first is not None and first.running_var is not None:
        first.running_var.mul_(4)
