"""Rounds weights so that a layer's outputs change least, and not each weight.

The columns are rounded one after another. Inputs are correlated, so the error of one column can be
made up for in those that are still to come. This is the method of GPTQ (Frantar et al., 2022). What
then remains of the error's mean is taken out of the bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from onnxport.spec import Array

_DAMPING = 0.05
"""Added to each variance, as a share of their mean, since the samples show only some inputs."""
_DAMPING_OF_FEW = 0.3
"""So much more for each column per vector. With few vectors, the rounding would fit their luck."""
_COLUMNS_PER_UPDATE = 64
_LARGEST_BLOCK = 768
"""Covariances are kept within blocks of columns. Their cost grows with the cube of this."""
_ROWS_PER_PRODUCT = 512


class Moments:
    """The means and covariances of the vectors that a layer's weights are multiplied with."""

    def __init__(self, groups: int, columns: int) -> None:
        """Start with no vectors, for `columns` in each group."""
        self.groups, self.columns = groups, columns
        self.blocks = math.ceil(columns / _LARGEST_BLOCK)
        self.width = math.ceil(columns / self.blocks)
        self.count = self.zeros = 0
        self._waiting: list[Array] = []
        self._sums = torch.zeros(groups * self.blocks, self.width)
        self._products = torch.zeros(groups * self.blocks, self.width, self.width)

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        self.count += len(rows)
        self.zeros += int(np.count_nonzero(rows == 0))
        if sum(map(len, self._waiting)) >= _ROWS_PER_PRODUCT:
            self._take_in()

    def mean_and_covariance(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return them as [blocks of all groups, width] and [blocks of all groups, width, width]."""
        self._take_in()
        mean = self._sums / self.count
        return mean, self._products / self.count - mean[:, :, None] * mean[:, None]

    def mean_squares(self) -> Array:
        """Return the mean square of each column, as [groups, 1, columns]."""
        self._take_in()
        return self.from_blocks(self._products.diagonal(dim1=1, dim2=2)[:, None] / self.count)

    def in_blocks(self, matrices: Array) -> torch.Tensor:
        """Rearrange [groups, rows, columns] as [blocks of all groups, rows, width]."""
        padded = functional.pad(
            torch.tensor(matrices), (0, self.blocks * self.width - self.columns)
        )
        return padded.unflatten(2, (self.blocks, self.width)).transpose(1, 2).flatten(0, 1)

    def from_blocks(self, blocks: torch.Tensor) -> Array:
        whole = blocks.unflatten(0, (self.groups, self.blocks)).transpose(1, 2).flatten(2)
        return whole[:, :, : self.columns].numpy()

    def _take_in(self) -> None:
        if self._waiting:
            rows = np.concatenate(self._waiting).reshape(-1, self.groups, self.columns)
            blocks = self.in_blocks(rows.swapaxes(0, 1)).nan_to_num(0, 0, 0)
            self._sums += blocks.sum(1)
            self._products.baddbmm_(blocks.mT, blocks)
            self._waiting = []


@dataclass(frozen=True)
class Rounded:
    integers: Array
    """[groups, outputs of a group, columns]."""
    mean_error: Array
    """For each output, by how much its mean falls through the rounding."""


def rounded(
    matrices: Array,
    steps: Array,
    largest: int,
    moments: Moments | None,
    input_scales: Array,
    has_bias: bool = True,
) -> Rounded:
    """Round each row to multiples of its step, of at most `largest`.

    The `moments` are those of inputs that have since been divided by `input_scales`. Without a bias
    to take the mean error, the weights make up for that too.
    """
    units = matrices / steps.reshape(*matrices.shape[:2], 1)
    if moments is None or not moments.count:
        return Rounded(np.rint(units).astype(np.int8), np.zeros(steps.shape, np.float32))
    factors = moments.in_blocks(1 / input_scales)
    mean, covariance = moments.mean_and_covariance()
    blocks = moments.in_blocks(units)
    covariance = covariance * factors * factors.mT
    level = covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    if not has_bias:
        scaled_mean = mean[:, None] * factors
        covariance += scaled_mean * scaled_mean.mT
    damping = _DAMPING + _DAMPING_OF_FEW * moments.width / moments.count
    damped = covariance / level.clamp(min=1e-30) + damping * torch.eye(covariance.shape[1])
    integers = compensated(blocks, damped, (-largest, largest), torch.ones(()).expand_as(blocks))
    error = moments.from_blocks((blocks - integers) * mean[:, None] * factors).sum(2)
    return Rounded(moments.from_blocks(integers).astype(np.int8), error.ravel() * steps)


def compensated(
    weights: torch.Tensor, covariance: torch.Tensor, limits: tuple[int, int], steps: torch.Tensor
) -> torch.Tensor:
    """Return [blocks, rows, columns] of weights as whole multiples of their steps, within limits.

    The covariance is [blocks, columns, columns], and must be positive definite.
    """
    variances = covariance.diagonal(dim1=1, dim2=2)
    # The columns that matter most go first, while many are left to make up for them.
    order = variances.argsort(dim=1, descending=True, stable=True)
    blocks = torch.arange(len(order))[:, None]
    shares = _shares(covariance[blocks[..., None], order[..., None], order[:, None]]).numpy()
    exact, units = (values.mT[blocks, order].numpy() for values in (weights, steps))
    wanted, integers = exact.copy(), np.empty_like(exact)
    for start in range(0, exact.shape[1], _COLUMNS_PER_UPDATE):
        end = min(start + _COLUMNS_PER_UPDATE, exact.shape[1])
        errors = np.zeros_like(exact[:, start:end])
        for column in range(start, end):
            owed, unit = shares[:, column, None, start:end] @ errors, units[:, column]
            integers[:, column] = np.rint((wanted[:, column] + owed[:, 0]) / unit).clip(*limits)
            errors[:, column - start] = exact[:, column] - integers[:, column] * unit
        wanted[:, end:] += shares[:, end:, start:end] @ errors
    return torch.from_numpy(integers)[blocks, order.argsort(dim=1)].mT


def _shares(covariance: torch.Tensor) -> torch.Tensor:
    """Return how much each column takes over of the error of each earlier one.

    These are the coefficients of the covariance's Cholesky factor, taken from the last column on.
    """
    identity = torch.eye(covariance.shape[1])
    factor, failures = torch.linalg.cholesky_ex(covariance.flip(1, 2))
    factor = factor.flip(1, 2)
    shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT
    # Where float32 cannot resolve the variances, each weight goes to its nearest integer.
    is_sound = (failures == 0) & shares.isfinite().all(2).all(1)
    return torch.where(is_sound[:, None, None], shares, identity).contiguous()
