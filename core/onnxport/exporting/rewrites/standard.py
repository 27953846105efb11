"""The table of the core's rewrites, and those that are too short for a file of their own.

A rewrite takes the arguments of the call that it replaces. It returns `NotImplemented` unless this
call is one that an exporter gets wrong or refuses.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional

from onnxport._torch.tracer import untraced
from onnxport.building.inputs.plan import Plan
from onnxport.exporting.rewrites.attention import attention
from onnxport.exporting.rewrites.calls import Rewrite, Rewriting, call_name, replaced
from onnxport.exporting.rewrites.pooling import adaptive_average, adaptive_maximum, fixed_window

Table = dict[str, tuple[Rewrite, str]]
"""By the name of a torch call: its rewrite, and what the summary calls it."""


def _table(plan: Plan, opset: int, traced: bool) -> Table:
    table: Table = {
        "data": (_data, ".data"),
        "__deepcopy__": (_deepcopy, "a deep copy of a tensor"),
        "instance_norm": (_instance_norm, "instance normalization with running statistics"),
        "log_sigmoid": (_log_sigmoid, "logsigmoid"),
        "atan2": (_atan2, "atan2"),
        "arctan2": (_atan2, "atan2"),
        "cumsum": (_cumsum, "cumsum of booleans"),
        "max": (_max, "max of booleans"),
    }
    fixed, ranks = _only_batch_varies(plan), (1, 2, 3)
    for rank in ranks:
        table[f"adaptive_max_pool{rank}d"] = adaptive_maximum(rank, fixed), "adaptive max pooling"
    if not traced:
        return table | {"conv3d": (_conv3d, "a 3D convolution without a bias")}
    table |= {
        "squeeze": (_squeeze, "squeeze"),
        "unflatten": (_unflatten, "unflatten"),
        "scaled_dot_product_attention": (attention(opset), "fused attention"),
    }
    for rank in ranks:
        average = adaptive_average(rank, fixed)
        table[f"adaptive_avg_pool{rank}d"] = average, "adaptive average pooling"
        for name in (f"avg_pool{rank}d", f"max_pool{rank}d"):
            rewrite = fixed_window(getattr(functional, name))
            table[name] = rewrite, "pooling with a window taken from a size"
    return table


def _only_batch_varies(plan: Plan) -> bool:
    rest_is_fixed = all(isinstance(d, int) for shape in plan.declared_shapes() for d in shape[1:])
    return rest_is_fixed and all(name.startswith("batch") for name in plan.axes)


class StandardRewrites:
    def __init__(self, plan: Plan, opset: int, traced: bool) -> None:
        """`traced` is for an exporter that traces, which needs more help than `torch.export`."""
        table = _table(plan, opset, traced)
        rewrites = {name: rewrite for name, (rewrite, _) in table.items()}
        self._descriptions = dict(table.values())
        self._mode = Rewriting(lambda func: rewrites.get(call_name(func)))
        self._skipped_checkpointing = False

    @property
    def used(self) -> list[str]:
        """What has been rewritten so far, in words."""
        used = list(dict.fromkeys(self._descriptions[rewrite] for rewrite in self._mode.used))
        return [*used, "activation checkpointing"] if self._skipped_checkpointing else used

    @contextmanager
    def active(self) -> Iterator[None]:
        checkpointing = torch.utils.checkpoint.CheckpointFunction
        with replaced(checkpointing, "apply", self._call_without_checkpoint), self._mode:
            yield

    def _call_without_checkpoint(self, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        """Checkpointing matters only for the backward pass, and hides the function from a trace."""
        self._skipped_checkpointing = True
        return function(*args)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    with untraced():
        return tuple(tensor.shape)


def _data(tensor: Tensor) -> Any:
    """An exporter takes the result of `.data` for a constant."""
    return NotImplemented if isinstance(tensor, torch.nn.Parameter) else tensor.detach()


def _deepcopy(tensor: Tensor, memo: Any) -> Any:
    """An exporter takes a deep copy for a constant."""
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
    """With running statistics this is batch normalization, which exports correctly."""
    if use_input_stats:
        return NotImplemented
    return functional.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)


def _log_sigmoid(input: Tensor) -> Any:
    """Exported as the log of a sigmoid, it would be minus infinity from -18 down."""
    return -functional.softplus(-input)


def _atan2(input: Tensor, other: Tensor) -> Any:
    """The exporters' own translations are wrong where either argument is zero."""
    at_origin = (input == 0) & (other == 0)
    angle = torch.atan(input / torch.where(at_origin, torch.ones_like(other), other))
    turn = torch.where(input < 0, angle - torch.pi, angle + torch.pi)
    return torch.where(other < 0, turn, angle)


def _conv3d(input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Where there is no bias, dynamo adds one of the wrong shape."""
    if bias is not None:
        return NotImplemented
    return functional.conv3d(input, weight, weight.new_zeros(weight.shape[0]), *args, **kwargs)


def _cumsum(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CumSum takes neither booleans nor small integers."""
    if input.dtype not in (torch.bool, torch.uint8, torch.int8, torch.int16):
        return NotImplemented
    return input.long().cumsum(*args, **kwargs)


def _max(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """ArgMax takes no booleans, though models use it to find the first true value."""
    if input.dtype != torch.bool or not isinstance(
        kwargs.get("dim", args[0] if args else None), int
    ):
        return NotImplemented
    values, indices = input.int().max(*args, **kwargs)
    return torch.return_types.max((values.bool(), indices))


def _squeeze(input: Tensor, dim: Any = None) -> Any:
    """The exporter would add an If that tests whether the axis has the size 1."""
    dims = [dim] if isinstance(dim, int) else dim
    if not isinstance(dims, list | tuple) or not input.ndim:
        return NotImplemented
    shape, positions = _shape(input), sorted({index % input.ndim for index in dims})
    if any(shape[position] != 1 for position in positions):
        # It may be a dynamic axis that is 1 for other inputs, and then the If is needed.
        return NotImplemented
    for position in reversed(positions):
        input = input.select(position, 0)
    return input


def _unflatten(input: Tensor, dim: int, sizes: Any) -> Any:
    """The exporter has no translation below opset 13, and its own loses dynamic sizes."""
    if not isinstance(dim, int):
        return NotImplemented
    shape, position = list(input.shape), dim % input.ndim
    return input.reshape(*shape[:position], *sizes, *shape[position + 1 :])
