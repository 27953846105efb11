"""Makes the masks of a batch's padding part of the graph.

MMOCR builds them in loops like this, which a trace would freeze:

    for i, ratio in enumerate(ratios):
        mask[i, :, min(w, math.ceil(w * ratio)):] = 1

Here the loop gets a single ratio that stands for the whole batch. It passes through that
arithmetic, and the assignment that it ends up in is done for all images at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import onnxport
from onnxport_mmocr.recognition import Recognizer


@dataclass
class _Widths:
    """A number for each image: first its ratio, and then its width in some feature map."""

    values: Tensor

    def __rmul__(self, length: Any) -> _Widths:
        return _Widths(self.values * length)

    def __ceil__(self) -> _Widths:
        # ONNX Runtime has Ceil only for float32.
        whole = self.values.long()
        return _Widths(whole + (self.values > whole.double()).long())

    def __lt__(self, length: Any) -> bool:
        return True  # no ratio is above 1, so this is always the minimum


@dataclass
class _Batch:
    ratios: Tensor

    def __iter__(self) -> Iterator[dict[str, _Widths]]:
        yield {"valid_ratio": _Widths(self.ratios)}

    def __len__(self) -> int:
        return len(self.ratios)  # only asserts ask


def vectorize(task: Recognizer, stack: ExitStack) -> None:
    latest: list[_Batch] = []

    def samples_of(valid_widths: Tensor, width: Any) -> _Batch:
        # In float64, as Python computes it: a product often falls exactly on a whole number.
        ratios = valid_widths.double() / width
        latest[:] = [_Batch(torch.where(ratios > 1, torch.ones_like(ratios), ratios))]
        return latest[0]

    def at_last_valid_step(module: Any, args: Any, output: Any) -> Any:
        steps = output[0]
        last = (steps.shape[1] * _Widths(latest[0].ratios)).__ceil__().values - 1
        return steps.gather(1, last[:, None, None].expand(-1, 1, steps.shape[2])), output[1]

    task.samples_of = samples_of
    encoder = getattr(task.model, "encoder", None)
    if type(encoder).__name__ == "SAREncoder" and encoder and encoder.mask:
        # It picks a step instead of masking. Unmasked, it takes the last one that it is given.
        encoder.mask = False
        encoder.rnn_encoder.register_forward_hook(at_last_valid_step)
    stack.enter_context(onnxport.rewrite_calls({Tensor.__setitem__: _assign}))


def _assign(mask: Tensor, index: Any, value: Any) -> Any:
    for dim, part in enumerate(index if isinstance(index, tuple) else ()):
        bounds = (part.start, part.stop) if isinstance(part, slice) else ()
        for edge in (bound for bound in bounds if isinstance(bound, _Widths)):
            positions = torch.arange(mask.shape[dim]).view(-1, *[1] * (mask.ndim - dim - 1))
            inside = positions < edge.values.view(-1, *[1] * (mask.ndim - 1))
            mask.masked_fill_(inside if edge is part.stop else ~inside, value)
            return None
    return NotImplemented
