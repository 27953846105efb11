"""Rounds a matrix to 4 or 8 bits, with a scale for each block of a row, as MatMulNBits takes it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from onnxport.precision.rounding import compensated
from onnxport.spec import Array

BLOCK = 32
"""The runtime rounds the inputs to int8 in blocks of this size too, so a larger one costs twice."""
_STRETCHES = (1.0, 0.96, 0.92, 0.88, 0.84, 1.04)
"""Tried for each scale. One below 1 clips the largest weight, and rounds the others more finely."""
_DAMPING = 1.6
"""Each input's mean square is raised by this, times the columns over the vectors that were seen.
The fewer those are, the more of their correlation is chance."""
_LARGEST_GROUP = 2048
"""Columns make up for each other within groups, whose cost grows with the cube of this."""
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Blocks:
    integers: Array
    """[rows, blocks, bytes], each above the middle of its range by its value."""
    scales: Array
    """[rows, blocks] in fp16."""


def nearest(matrix: Array, bits: int) -> Blocks:
    """Round each weight of [rows, columns] to its nearest step."""
    parts = []
    for rows in np.array_split(matrix, -(-matrix.size // _VALUES_AT_ONCE)):
        blocks = _in_blocks(rows)
        if bits == 8:
            scales = _stored(_widest_scales(blocks, bits))
        else:
            scales = _best_scales(blocks, bits, torch.ones(()))
        parts.append(_packed(_integers(blocks, scales, bits), scales, bits))
    return Blocks(*(np.concatenate(each) for each in zip(*parts, strict=True)))


class Products:
    """The sum of x xᵀ over the inputs x of a layer, within each group of its columns."""

    def __init__(self, columns: int) -> None:
        self.groups = -(-columns // _LARGEST_GROUP)
        self.width = -(-columns // self.groups)
        self.sums = torch.zeros(self.groups, self.width, self.width)
        self.count = 0

    def add(self, inputs: Array) -> None:
        rows = self.grouped(torch.from_numpy(inputs).flatten(0, -2).nan_to_num(0, 0, 0))
        self.sums.baddbmm_(rows.mT, rows)
        self.count += rows.shape[1]

    def grouped(self, rows: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """Rearrange [rows, columns] as [groups, rows, width]."""
        padded = functional.pad(rows, (0, self.groups * self.width - rows.shape[1]), value=fill)
        return padded.unflatten(1, (self.groups, self.width)).transpose(0, 1)


def least_harmful(matrix: Array, bits: int, products: Products) -> Blocks:
    """Round so that the layer's outputs change least."""
    blocks, half, damped = _in_blocks(matrix), 2 ** (bits - 1), products.sums.clone()
    squares = damped.diagonal(dim1=1, dim2=2)
    squares += (
        max(_DAMPING * products.width / max(products.count, 1), 0.01) * squares
        + 1e-3 * squares.median()
        + 1e-20
    )

    def ungrouped(values: torch.Tensor) -> torch.Tensor:
        return _in_blocks(values.transpose(0, 1).flatten(1)[:, : matrix.shape[1]].numpy())

    scales = _best_scales(blocks, bits, ungrouped(squares[:, None]))
    steps = products.grouped(scales.expand_as(blocks).flatten(1), fill=1)
    integers = compensated(products.grouped(blocks.flatten(1)), damped, (-half, half - 1), steps)
    return Blocks(*_packed(ungrouped(integers), scales, bits))


def _in_blocks(matrix: Array) -> torch.Tensor:
    rows = torch.from_numpy(np.array(matrix, order="C"))
    return functional.pad(rows, (0, -matrix.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def _widest_scales(blocks: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the scales that put each block's largest weight on the longer, negative end."""
    low, high = blocks.aminmax(dim=2, keepdim=True)
    return torch.where(high > -low, high, low) / -(2 ** (bits - 1))


def _best_scales(blocks: torch.Tensor, bits: int, importance: torch.Tensor) -> torch.Tensor:
    widest = _widest_scales(blocks, bits)
    best, least = _stored(widest), torch.full_like(widest, torch.inf)
    for scales in (_stored(widest * stretch) for stretch in _STRETCHES):
        errors = _integers(blocks, scales, bits).mul_(scales).sub_(blocks).square_()
        loss = errors.mul_(importance).sum(2, keepdim=True)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return best


def _stored(scales: torch.Tensor) -> torch.Tensor:
    """Round scales as the file holds them, but never to zero."""
    limits = np.finfo(np.float16)
    sizes = scales.abs().clamp(float(limits.smallest_subnormal), float(limits.max))
    return sizes.copysign(scales).half().float()


def _integers(blocks: torch.Tensor, scales: torch.Tensor, bits: int) -> torch.Tensor:
    return (blocks / scales).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _packed(integers: torch.Tensor, scales: torch.Tensor, bits: int) -> tuple[Array, Array]:
    unsigned = (integers + 2 ** (bits - 1)).to(torch.uint8).numpy()
    packed = unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4
    return packed, scales[..., 0].half().numpy()
