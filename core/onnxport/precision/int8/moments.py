"""The means and covariances of what a layer's weights are multiplied with."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch.nn import functional

from onnxport.spec import Array

_LARGEST_BLOCK = 768
"""Covariances are kept within blocks of columns. Their cost grows with the cube of this."""
_ROWS_PER_PRODUCT = 512


class Moments:
    def __init__(self, groups: int, columns: int) -> None:
        """`columns` is the number in each group."""
        self.groups, self.columns = groups, columns
        self.blocks = math.ceil(columns / _LARGEST_BLOCK)
        self.width = math.ceil(columns / self.blocks)
        self.count = 0
        self._waiting: list[Array] = []
        self._sums = torch.zeros(groups * self.blocks, self.width)
        self._products = torch.zeros(groups * self.blocks, self.width, self.width)

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        self.count += len(rows)
        if sum(map(len, self._waiting)) >= _ROWS_PER_PRODUCT:
            self._take_in()

    def mean_and_covariance(self) -> tuple[torch.Tensor, torch.Tensor]:
        """[blocks of all groups, width] and [blocks of all groups, width, width]."""
        self._take_in()
        mean = self._sums / self.count
        return mean, self._products / self.count - mean[:, :, None] * mean[:, None]

    def in_blocks(self, matrices: Array) -> torch.Tensor:
        """From [groups, rows, columns] to [blocks of all groups, rows, width]."""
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
