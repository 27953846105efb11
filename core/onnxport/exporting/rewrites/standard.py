"""The core's rewrites. Each steps in only for a call that an exporter gets wrong or refuses.

The first line of a rewrite's docstring is what the summary says about it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional

from onnxport._torch.dispatch import untraced
from onnxport.exporting.rewrites.attention import attention
from onnxport.exporting.rewrites.calls import Rewrite, Rewriting, call_name, replaced
from onnxport.exporting.rewrites.pooling import adaptive_average, adaptive_maximum, fixed_window


@dataclass(frozen=True)
class Target:
    opset: int
    traced: bool
    """For the TorchScript exporter, which needs more help than dynamo."""
    only_batch_varies: bool


class StandardRewrites:
    def __init__(self, target: Target) -> None:
        table: dict[str, Rewrite] = {"data": _data, "__deepcopy__": _deepcopy}
        table |= {"instance_norm": _instance_norm, "log_sigmoid": _log_sigmoid}
        table |= {"atan2": _atan2, "arctan2": _atan2}
        if target.traced:
            table |= {"cumsum": _cumsum, "max": _max, "squeeze": _squeeze, "unflatten": _unflatten}
            for rank in (1, 2, 3):
                fixed = target.only_batch_varies
                table[f"adaptive_avg_pool{rank}d"] = adaptive_average(rank, fixed)
                table[f"adaptive_max_pool{rank}d"] = adaptive_maximum(rank, fixed)
                for name in (f"avg_pool{rank}d", f"max_pool{rank}d"):
                    table[name] = fixed_window(getattr(functional, name))
            table["scaled_dot_product_attention"] = attention(target.opset)
        else:
            table["conv3d"] = _conv3d
        self._mode = Rewriting(lambda func: table.get(call_name(func)))

    @property
    def used(self) -> list[str]:
        lines = ((rewrite.__doc__ or "").splitlines()[0].rstrip(".") for rewrite in self._mode.used)
        return list(dict.fromkeys(line[0].lower() + line[1:] for line in lines))

    @contextmanager
    def active(self) -> Iterator[None]:
        checkpointing = torch.utils.checkpoint.CheckpointFunction
        with replaced(checkpointing, "apply", self._skip_checkpoint), self._mode:
            yield

    def _skip_checkpoint(self, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        """Activation checkpointing."""
        self._mode.used.append(self._skip_checkpoint)
        return function(*args)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    with untraced():
        return tuple(tensor.shape)


def _data(tensor: Tensor) -> Any:
    """.data."""
    return NotImplemented if isinstance(tensor, torch.nn.Parameter) else tensor.detach()


def _deepcopy(tensor: Tensor, memo: Any) -> Any:
    """A deep copy of a tensor."""
    return NotImplemented if isinstance(tensor, torch.nn.Parameter) else tensor.clone()


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Instance normalization with running statistics."""
    if use_input_stats:
        return NotImplemented
    return functional.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)


def _log_sigmoid(input: Tensor) -> Any:
    """LogSigmoid.

    As the log of a sigmoid, it would be minus infinity from -18 down.
    """
    return -functional.softplus(-input)


def _atan2(input: Tensor, other: Tensor) -> Any:
    """Atan2.

    The exporters' forms are wrong on the axes.
    """
    at_origin = (input == 0) & (other == 0)
    angle = torch.atan(input / torch.where(at_origin, torch.ones_like(other), other))
    turn = torch.where(input < 0, angle - torch.pi, angle + torch.pi)
    return torch.where(other < 0, turn, angle)


def _conv3d(input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A 3D convolution without a bias.

    Dynamo makes up one of the wrong shape.
    """
    if bias is not None:
        return NotImplemented
    return functional.conv3d(input, weight, weight.new_zeros(weight.shape[0]), *args, **kwargs)


def _cumsum(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A running sum of booleans."""
    if input.dtype not in (torch.bool, torch.uint8, torch.int8, torch.int16):
        return NotImplemented
    return input.long().cumsum(*args, **kwargs)


def _max(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The first true of booleans."""
    if input.dtype != torch.bool or not isinstance(
        kwargs.get("dim", args[0] if args else None), int
    ):
        return NotImplemented
    values, indices = input.int().max(*args, **kwargs)
    return torch.return_types.max((values.bool(), indices))


def _squeeze(input: Tensor, dim: Any = None) -> Any:
    """Squeeze.

    The exporter would leave an If, though the real shapes decide it.
    """
    dims = [dim] if isinstance(dim, int) else dim
    if not isinstance(dims, list | tuple) or not input.ndim:
        return NotImplemented
    shape, positions = _shape(input), sorted({index % input.ndim for index in dims})
    if any(shape[position] != 1 for position in positions):
        return NotImplemented  # it may be a dynamic axis, which is 1 at other times
    for position in reversed(positions):
        input = input.select(position, 0)
    return input


def _unflatten(input: Tensor, dim: int, sizes: Any) -> Any:
    """Unflatten."""
    if not isinstance(dim, int):
        return NotImplemented
    shape, position = list(input.shape), dim % input.ndim
    return input.reshape(*shape[:position], *sizes, *shape[position + 1 :])
