"""Makes random offsets valid for a model that cuts a list of ids into bags by them.

They must start at 0, ascend, and stay inside the list. Independent draws are seldom like that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from onnxport._torch.dispatch import OperatorMode, address
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import Plan, sizes_above_one
from onnxport.building.model.program import to_tensor
from onnxport.spec import Array

_INCLUDE_LAST_OFFSET = 7
"""The position of that argument in torch's operators for a bag of embeddings."""


@dataclass(frozen=True)
class _Bags:
    offsets: str
    ids: str
    has_last_offset: bool

    def draw_offsets(self, drawn: Mapping[str, Array], rng: np.random.Generator) -> Array:
        shape, length = drawn[self.offsets].shape, drawn[self.ids].shape[-1]
        offsets = np.sort(rng.integers(length, size=shape, endpoint=True))
        if self.has_last_offset:
            offsets[..., -1:] = length
        offsets[..., :1] = 0
        return offsets


def with_valid_offsets(plan: Plan, call: Callable[..., Any]) -> Plan:
    """Give the plan a sampler for the inputs that the model takes as offsets, if there are any."""
    specs = plan.described.inputs
    integers = [name for name, spec in specs.items() if spec.dtype in ("int32", "int64")]
    if plan.described.sampler or len(integers) < 2:
        return plan
    if all(len(specs[name].shape) != 1 for name in integers):
        return plan
    tensors = dict(zip(specs, map(to_tensor, draw(plan, sizes_above_one(plan), (0,))), strict=True))
    # Zeros are valid both as ids and as offsets.
    zeros = {name: torch.zeros_like(tensors[name]) for name in integers}
    with _BagCalls(zeros) as calls, suppress(Exception):
        call(*(tensors | zeros).values())

    def sampler(drawn: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {bags.offsets: bags.draw_offsets(drawn, rng) for bags in found}

    found = calls.found
    return replace(plan, described=replace(plan.described, sampler=sampler)) if found else plan


class _BagCalls(OperatorMode):
    """Finds the pairs of inputs that a bag of embeddings gets as its ids and its offsets."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.found: list[_Bags] = []
        self._copies = {address(tensor): (name, tensor) for name, tensor in inputs.items()}

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "embedding_bag" in func.name():
            ids, offsets = (self._copies.get(address(tensor)) for tensor in args[1:3])
            if ids and offsets:
                has_last = len(args) > _INCLUDE_LAST_OFFSET and args[_INCLUDE_LAST_OFFSET]
                self.found.append(_Bags(offsets[0], ids[0], has_last))
                # Zeros are not valid as a last offset, and the run is to reach the later bags.
                valid = torch.zeros_like(args[2])
                valid[-1:] = len(args[1]) * has_last
                args = (*args[:2], valid, *args[3:])
        result = func(*args, **kwargs)
        if func.name() == "aten::_to_copy" and (source := self._copies.get(address(args[0]))):
            self._copies[address(result)] = source[0], result
        return result
