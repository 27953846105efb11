"""Makes the masks of a batch's padding part of the graph.

MMOCR builds them in loops like this, which a trace would freeze:

    for i, ratio in enumerate(ratios):
        mask[i, :, min(w, math.ceil(w * ratio)):] = 1

During the export, the loop runs once, with an object in place of `ratio` that holds the ratios of
the whole batch as a tensor. The object supports the arithmetic above. When it arrives as the bound
of a slice, the assignment is replaced by one that masks all images at once.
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
        # ONNX Runtime has Ceil only for float32, and these values are float64.
        whole = self.values.long()
        return _Widths(whole + (self.values > whole.double()).long())

    def __lt__(self, length: Any) -> bool:
        return True  # No ratio is above 1, so `min(w, widths)` is always `widths`.


@dataclass
class _Batch:
    """Stands in for the list of data samples, and yields a single one for the whole batch."""

    ratios: Tensor

    def __iter__(self) -> Iterator[dict[str, _Widths]]:
        yield {"valid_ratio": _Widths(self.ratios)}

    def __len__(self) -> int:
        return len(self.ratios)  # MMOCR uses the length only in assertions.


def vectorize(task: Recognizer, stack: ExitStack) -> None:
    latest: list[_Batch] = []

    def make_data_samples(valid_widths: Tensor, width: Any) -> _Batch:
        # Python computes this in float64. `w * ratio` is often a whole number exactly, and the
        # rounding error of float32 would then move its ceiling by one.
        ratios = valid_widths.double() / width
        latest[:] = [_Batch(torch.where(ratios > 1, torch.ones_like(ratios), ratios))]
        return latest[0]

    def at_last_valid_step(module: Any, args: Any, output: Any) -> Any:
        steps = output[0]
        last = (steps.shape[1] * _Widths(latest[0].ratios)).__ceil__().values - 1
        return steps.gather(1, last[:, None, None].expand(-1, 1, steps.shape[2])), output[1]

    task.make_data_samples = make_data_samples
    encoder = getattr(task.model, "encoder", None)
    if type(encoder).__name__ == "SAREncoder" and encoder and encoder.mask:
        # This encoder does not mask, but picks each image's last valid step in a loop. With its
        # mask off it picks the very last step, so the hook hands it only the valid one.
        encoder.mask = False
        encoder.rnn_encoder.register_forward_hook(at_last_valid_step)
    stack.enter_context(onnxport.rewrite_calls({Tensor.__setitem__: _assign}))


def _assign(mask: Tensor, index: Any, value: Any) -> Any:
    """Does `mask[index] = value` for the whole batch, if a slice has `_Widths` as a bound."""
    for dim, part in enumerate(index if isinstance(index, tuple) else ()):
        bounds = (part.start, part.stop) if isinstance(part, slice) else ()
        for edge in (bound for bound in bounds if isinstance(bound, _Widths)):
            positions = torch.arange(mask.shape[dim]).view(-1, *[1] * (mask.ndim - dim - 1))
            inside = positions < edge.values.view(-1, *[1] * (mask.ndim - 1))
            mask.masked_fill_(inside if edge is part.stop else ~inside, value)
            return None
    return NotImplemented
