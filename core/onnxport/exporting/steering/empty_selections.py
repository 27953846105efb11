"""Makes a running model select nothing, which leads it down its paths for "nothing was found".

Such a path usually cannot be forced, since its code works on empty tensors only.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch import tracer
from onnxport._torch.dispatch import map_tensors, zero_unseen


def selecting_nothing(name: str, args: Any) -> Any:
    """The arguments of a torch call, with masks that are all false if the call selects."""
    if name in ("nonzero", "argwhere") or (name == "where" and len(args) == 1):
        return _cleared(args[0]), *args[1:]
    if name in ("__getitem__", "masked_select") and len(args) == 2:
        return args[0], map_tensors(lambda t: _cleared(t) if t.dtype == torch.bool else t, args[1])
    return args


def _cleared(mask: Tensor) -> Tensor:
    """A trace sees a plain copy, so its graph still selects by the true mask."""
    copy = mask.clone()
    with tracer.untraced():
        zero_unseen(copy)
    return copy
