"""Ends a run whose `while` loop does not end, as `while x.max() < 10: x = x * 2` on zeros."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from onnxport.building.model.location import locate, model_frames
from onnxport.building.model.statements import is_in_a_while
from onnxport.exporting.rewrites.calls import call_name

_MOST_TESTS = 2**14
_READS = {"__bool__", "item", "__float__", "__int__", "allclose", "equal"}


class TurnLimit(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._reads = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call_name(func) in _READS:
            self._reads += 1
            if self._reads > _MOST_TESTS and any(map(is_in_a_while, frames := model_frames())):
                raise RuntimeError(f"the loop at {locate(frames, {}).short} does not end")
        return func(*args, **(kwargs or {}))
