"""Keeps the mask of `nn.Transformer`, its encoder and its decoder in the graph."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from onnxport._torch.layers import causal_mask_detector
from onnxport.exporting.rewrites.calls import replaced
from onnxport.exporting.rewrites.log import RewriteLog


def masks_taken_as_given(log: RewriteLog) -> AbstractContextManager[Any]:
    """Keep the mask of `nn.Transformer`, its encoder and its decoder in the graph.

    torch compares a mask with the causal one in Python, only to choose a faster kernel. Applying
    the mask as it is gives the same result, whichever mask it is.
    """

    def detect(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
        if mask is not None and is_causal is None:
            log.used.append("the test for a causal mask")
        return is_causal is True

    detector = causal_mask_detector()
    return replaced(*detector, detect) if detector else nullcontext()
