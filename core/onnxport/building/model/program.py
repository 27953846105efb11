"""The model with a flat signature, which is what gets run, analysed and exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxport._support.arrays import as_real, is_bfloat16, numpy_dtype
from onnxport.building.model.argument_snapshot import ArgumentSnapshot
from onnxport.building.model.arguments import Arguments
from onnxport.building.model.device import redirected_to
from onnxport.building.model.outputs import Keys, Leaf, Step, flatten, keys_of, tensors_among
from onnxport.building.model.state import State
from onnxport.spec import Array, Feed, Input


@dataclass(frozen=True)
class Signature:
    """How flat inputs reach `forward`, and which of its outputs are kept."""

    arguments: Arguments
    is_complex: Sequence[bool]
    from_bytes: Mapping[int, Input] = field(default_factory=dict)
    """For each image that the file takes as bytes, the input that the model takes instead."""
    outputs: Mapping[int, str] = field(default_factory=dict)
    """The name of each output that is kept, by its position among the tensors returned."""
    output_keys: Sequence[Keys] = ()
    """Where each of those tensors, kept or not, is in what the example returns."""
    state: State | None = None
    """It takes the last inputs, and gives the last outputs."""


class OutputsChanged(Exception):
    """The model returned more or fewer tensors than it did at first."""


class Program(nn.Module):
    """Wraps a model so that it takes and returns flat tuples of tensors.

    `around` is entered inside `forward`, and so inside any modes that an exporter sets.
    """

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        around: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.signature = signature
        self.around = around
        self.training = False
        self.redirects_gpu_code = True

    @property
    def output_names(self) -> list[str]:
        return list(self.signature.outputs.values())

    def inside(self, outer: Callable[[], AbstractContextManager[Any]]) -> Program:
        """Return the same program, with `outer` entered around its own context."""
        inner = self.around or nullcontext

        @contextmanager
        def both() -> Iterator[None]:
            with outer(), inner():
                yield

        return Program(self.model, self.signature, both)

    def in_float64(self) -> Program:
        """Convert the model in place. Restoring a snapshot undoes that."""
        images = {
            index: replace(spec, dtype="float64") if "float" in spec.dtype else spec
            for index, spec in self.signature.from_bytes.items()
        }
        return Program(self.model.double(), replace(self.signature, from_bytes=images), self.around)

    def leaves(self, *tensors: torch.Tensor) -> list[Leaf]:
        """Call the model and return all its results, flattened, whether they are tensors or not."""
        if (state := self.signature.state) is None:
            return self._returned(tensors)
        with state.bound(tensors) as next_state:
            leaves = self._returned(tensors[: len(self.signature.is_complex)])
            return leaves + state_leaves(next_state())

    def _returned(self, tensors: Sequence[torch.Tensor]) -> list[Leaf]:
        values = []
        for index, tensor in enumerate(tensors):
            value = torch.view_as_complex(tensor) if self.signature.is_complex[index] else tensor
            if index in self.signature.from_bytes:
                value = _from_bytes(value, self.signature.from_bytes[index])
            values.append(value)
        args, kwargs = self.signature.arguments.filled(values)
        given = ArgumentSnapshot([*args, *kwargs.values()])
        try:
            with redirected_to(tensors[0].device) if self.redirects_gpu_code else nullcontext():
                returned = self.model(*args, **kwargs)
            return flatten(returned)
        finally:
            given.restore()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.around is None:
            return self.kept(self.leaves(*tensors), tensors)
        with self.around():
            return self.kept(self.leaves(*tensors), tensors)

    def kept(
        self, leaves: Sequence[Leaf], inputs: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """Pick the file's outputs from the `leaves` that the model returned for these `inputs`."""
        found, keys, wanted = tensors_among(leaves), keys_of(leaves), self.signature.output_keys
        if len(found) != len(wanted):
            raise OutputsChanged(
                f"the model returns {len(found)} tensors here and {len(wanted)} "
                "for the example, but a file has a fixed number of outputs"
            )
        # Each path through the model may fill a dict in an order of its own.
        if set(keys) == set(wanted) and len(set(keys)) == len(keys):
            found = [found[keys.index(key)] for key in wanted]
        kept: list[torch.Tensor] = []
        for position in self.signature.outputs:
            # Each output needs a name of its own, so it cannot be an input or another output.
            is_shared = any(found[position] is other for other in (*inputs, *kept))
            kept.append(found[position].clone() if is_shared else found[position])
        return tuple(kept)

    def run(self, feed: Feed, device: str = "cpu") -> list[Array]:
        with torch.no_grad():
            tensors = (to_tensor(array).to(device) for array in feed)
            return [to_array(tensor) for tensor in self(*tensors)]


def state_leaves(values: Sequence[Any]) -> list[Leaf]:
    return [Leaf(value, (Step(None, f"<state {n}>", n),)) for n, value in enumerate(values)]


def _from_bytes(images: torch.Tensor, spec: Input) -> torch.Tensor:
    """Turn RGB bytes with the channels last into the input that `spec` describes."""
    pixels = spec.pixels
    assert pixels is not None
    dtype = getattr(torch, spec.dtype)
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


def to_array(tensor: torch.Tensor) -> Array:
    """Copy a tensor into an array, since a model may reuse the memory of what it returns."""
    return as_array(tensor).copy()


def as_array(tensor: torch.Tensor) -> Array:
    """Return a tensor as an array, which may share its memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(numpy_dtype("bfloat16"))
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    """Copy an array into a tensor, since a model may write into its inputs.

    Complex values become pairs of reals.
    """
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(as_real(array).copy())
