"""Describes the inputs, with the multiple that each spatial axis must keep."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from onnxport import Axis, Input, InputError
from onnxport_monai.layers import convolutions
from onnxport_monai.options import Options
from onnxport_monai.source import Signal, Source, zeros_for


def described(source: Source, options: Options) -> dict[str, Input]:
    batch = Axis(source.batch_axis, options.batch_size or 1, dynamic=options.batch_size is None)
    first = next(iter(source.inputs.values()))
    # A bundle's own size is known to fit, and finding the multiples costs a run.
    uses_bundle_size = options.bundle and not (
        options.size or options.dynamic or options.dynamic_spatial
    )
    multiples = [1] * len(first.size) if uses_bundle_size else _multiples(source, first)
    spatial = [
        Axis(name, length, multiple=multiple, dynamic=options.dynamic_spatial)
        for name, length, multiple in zip(source.spatial_axes, first.size, multiples, strict=False)
    ]
    return {
        name: Input(
            [batch, *signal.channel_axes, *(spatial if signal.size == first.size else signal.size)],
            signal.dtype,
            range=signal.range,
        )
        for name, signal in source.inputs.items()
    }


def _multiples(source: Source, signal: Signal) -> list[int]:
    """The total stride along each axis, for a network that upsamples again, and otherwise 1.

    At other sizes its skip connections differ in shape, or get padding that a trace freezes.
    """
    maps, error = _feature_maps(source)
    if not maps:
        return [1] * len(signal.size)
    smallest = [min(lengths) for lengths in zip(*maps, strict=True)]
    multiples = [
        length // small if length % small == 0 else 2 ** round(math.log2(length / small))
        for length, small in zip(signal.size, smallest, strict=True)
    ]
    if error and any(length % step for length, step in zip(signal.size, multiples, strict=True)):
        raise InputError(
            f"The network rejects its inputs at the size {' x '.join(map(str, signal.size))}.",
            f"Give a --size in multiples of {' x '.join(map(str, dict.fromkeys(multiples)))}.",
        ) from error
    return [1] * len(signal.size) if maps[-1] == smallest else multiples


@torch.no_grad()
def _feature_maps(source: Source) -> tuple[list[list[int]], Exception | None]:
    """The size of each convolution's output, and the error if the network failed on the way."""
    rank = len(next(iter(source.inputs.values())).size)
    maps: list[list[int]] = []

    def note(module: nn.Module, args: Any, output: torch.Tensor) -> None:
        shape = list(output.shape[2:])
        if len(shape) == rank and max(shape) > 1:  # not the pooled map of an attention block
            maps.append(shape)

    with ExitStack() as stack:
        for module in convolutions(source.network):
            stack.enter_context(module.register_forward_hook(note))
        try:
            source.network(*zeros_for(source.inputs))
        except Exception as error:
            return maps, error
    return maps, None
