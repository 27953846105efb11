"""A traced shape that is compared as a whole.

Python compares two shapes size by size, which makes three paths of `if a.shape[2:] != b.shape[2:]`
and 81 of a U-Net with four such lines. As one decision each, they make 16.
"""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import torch


class WholeShape(tuple[Any, ...]):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`torch.Size` cannot be subclassed, but this satisfies `isinstance`."""
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return WholeShape(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        return not self or bool(reduce(operator.and_, map(operator.eq, self, other)))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def numel(self) -> Any:
        return math.prod(self)


def as_whole_shape(result: Any) -> Any:
    """Any other result of a torch call stays as it is."""
    is_traced_shape = type(result) is torch.Size and any(map(torch.is_tensor, result))
    return WholeShape(result) if is_traced_shape else result
