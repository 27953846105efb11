"""The model with a flat signature, which is what gets run, watched and exported."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from onnxport.building.model.arrays import to_array, to_tensor
from onnxport.building.model.outputs import flatten
from onnxport.spec import Array, Feed, Input


@dataclass(frozen=True)
class Signature:
    """How flat inputs reach `forward`, and which of its outputs are kept."""

    keywords: Sequence[str | None]
    """For each input, its parameter, or None to pass it by position."""
    is_complex: Sequence[bool]
    constants: Mapping[str, Any]
    from_bytes: Mapping[int, Input] = field(default_factory=dict)
    """The images that arrive as bytes, as the model takes them."""
    outputs: Mapping[int, str] = field(default_factory=dict)
    output_count: int | None = None


class OutputsChanged(Exception):
    """The model returned more or fewer tensors than it did at first."""


class Program(nn.Module):
    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.signature = signature
        self.training = False
        self.is_wide = False
        """Whether the model is being run in float64."""
        # Exporters insert frames and modes of their own, so ours are entered inside `forward`.
        self.around: Callable[[], AbstractContextManager[Any]] | None = None

    def leaves(self, *tensors: torch.Tensor) -> list[tuple[str, Any]]:
        args, kwargs = [], dict(self.signature.constants)
        for index, tensor in enumerate(tensors):
            value = torch.view_as_complex(tensor) if self.signature.is_complex[index] else tensor
            if index in self.signature.from_bytes:
                value = _prepared(value, self.signature.from_bytes[index], self.is_wide)
            if (keyword := self.signature.keywords[index]) is None:
                args.append(value)
            else:
                kwargs[keyword] = value
        return flatten(self.model(*args, **kwargs))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.around is None:
            return self._kept(tensors)
        with self.around():
            return self._kept(tensors)

    def _kept(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        found = [leaf for _, leaf in self.leaves(*tensors) if isinstance(leaf, torch.Tensor)]
        if len(found) != self.signature.output_count:
            raise OutputsChanged(f"{len(found)} outputs, not {self.signature.output_count}")
        return tuple([found[position] for position in self.signature.outputs])

    def run(self, feed: Feed, device: str = "cpu") -> list[Array]:
        with torch.no_grad():
            tensors = (to_tensor(array).to(device) for array in feed)
            return [to_array(tensor) for tensor in self(*tensors)]


def _prepared(images: torch.Tensor, spec: Input, is_wide: bool) -> torch.Tensor:
    pixels = spec.pixels
    assert pixels is not None
    dtype = torch.float64 if is_wide and "float" in spec.dtype else getattr(torch, spec.dtype)
    order = list(range(len(spec.shape) - 1))
    order.insert(pixels.channel_axis, len(order))
    values = images.permute(order).contiguous().to(dtype)
    if pixels.bgr:
        values = values.index_select(pixels.channel_axis, torch.tensor([2, 1, 0]).to(values.device))
    if set(pixels.mean) == {0} and set(pixels.std) == {1}:
        return values
    shape = [-1] + [1] * (len(order) - 1 - pixels.channel_axis)
    mean, std = (torch.tensor(n, dtype=dtype).view(shape) for n in (pixels.mean, pixels.std))
    return (values - mean.to(values.device)) / std.to(values.device)


def bind(model: nn.Module, names: Sequence[str], constants: Mapping[str, Any]) -> list[str | None]:
    """Match inputs to parameters: by name where `forward` has it, and the rest in order."""
    if spec := getattr(model, "_in_spec", None):  # an exported program is called as it was then
        return [
            name if name in spec.unflatten([0] * spec.num_leaves)[1] else None for name in names
        ]
    if isinstance(model, torch.jit.ScriptModule):
        schema = model.forward.schema  # type: ignore[attr-defined]
        parameters = [argument.name for argument in schema.arguments[1:]]
        only_keywords = False
    else:
        found = inspect.signature(model.forward).parameters.values()
        kinds = {parameter.kind for parameter in found}
        parameters = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        only_keywords = kinds == {inspect.Parameter.VAR_KEYWORD}
        has_extras = inspect.Parameter.VAR_KEYWORD in kinds
        if has_extras and parameters and parameters[0] in names:
            # With the first input named, a name that `forward` lacks is meant for **kwargs.
            only_keywords = True
    if only_keywords:
        return list(names)
    if not set(names) & set(parameters):
        return [None] * len(names)
    free = iter([name for name in parameters if name not in names and name not in constants])
    return [name if name in parameters else next(free, name) for name in names]
