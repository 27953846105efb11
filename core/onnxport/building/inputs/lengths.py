"""Makes random lengths valid for a model that packs sequences by them.

A length must lie between 1 and that of the padded input. Many models also need the batch sorted by
length, or padded no further than its longest row. Independent draws are seldom like that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxport._support import context
from onnxport._torch.dispatch import OperatorMode, address, tensors_in
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import Plan, sizes_above_one
from onnxport.building.model.program import to_tensor
from onnxport.spec import Array, Axis, Input, Sizes

Call = Callable[..., Any]


@dataclass(frozen=True)
class _Lengths:
    """A sampler for an input that holds lengths, as numbers or as a padding mask."""

    name: str
    time: tuple[str, int] | None
    """The input and the axis that numbers count along. None for a mask."""
    is_sorted: bool = True
    is_tight: bool = True
    """The longest row fills the axis."""

    def __call__(self, drawn: Mapping[str, Array], rng: Any) -> dict[str, Array]:
        values = drawn[self.name]
        if not values.size:
            return {}
        if self.time is None:
            order = np.argsort(-values.astype(np.int64).sum(-1), kind="stable")
            return {self.name: values[order]} if self.is_sorted else {}
        longest = drawn[self.time[0]].shape[self.time[1]]
        lengths = values.astype(np.int64).clip(1, longest).ravel()
        if self.is_tight:
            lengths[lengths.argmax()] = longest
        return {
            self.name: (-np.sort(-lengths) if self.is_sorted else lengths).reshape(values.shape)
        }


def with_valid_lengths(plan: Plan, model: nn.Module, call: Call) -> Plan:
    """Give the plan a sampler that constrains the lengths no more than the model requires."""
    # Most models with a mask pack nothing, and need not pay for a run that shows it.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    suspects = (spec for spec in plan.specs if is_recurrent or not spec.padding_mask)
    if plan.described.sampler or not any(map(_may_hold_lengths, suspects)):
        return plan
    sizes = sizes_above_one(plan)
    found: list[_Lengths] = []
    # A run may end at the first lengths that it packs by, so the next needs another run.
    while more := _find_lengths(_with_samplers(plan, found), sizes, call, found):
        found.append(more)
    for index in range(len(found)):
        for loosen in (partial(replace, is_sorted=False), partial(replace, is_tight=False)):
            looser = [*found[:index], loosen(found[index]), *found[index + 1 :]]
            if _accepts(_with_samplers(plan, looser), sizes, call, looser[index]):
                found = looser
    for lengths in found:
        needs = ["sorted with the longest first"] * lengths.is_sorted
        needs += ["padded only to its longest row"] * (lengths.is_tight and bool(lengths.time))
        if needs:
            context.caveat(
                f"The model needs its batch {' and '.join(needs)}, going by the input "
                f"{lengths.name}. The file was checked only on such batches."
            )
    return _with_samplers(plan, found)


def _may_hold_lengths(spec: Input) -> bool:
    is_vector = len(spec.shape) == 1 or tuple(spec.shape[1:]) == (1,)
    return (spec.padding_mask and len(spec.shape) == 2) or (is_vector and "int" in spec.dtype)


def _with_samplers(plan: Plan, found: list[_Lengths]) -> Plan:
    def sampler(drawn: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {name: values for each in found for name, values in each(drawn, rng).items()}

    return replace(plan, described=replace(plan.described, sampler=sampler)) if found else plan


def _harmless_inputs(plan: Plan, sizes: Sizes) -> dict[str, Array]:
    """Draw inputs whose ids are all 1, since their range is not known yet."""
    inputs = dict(zip(plan.described.inputs, draw(plan, sizes, (0,)), strict=True))
    for name, spec in plan.described.inputs.items():
        if "int" in spec.dtype and spec.range is None and not _may_hold_lengths(spec):
            inputs[name] = np.ones_like(inputs[name])
    return inputs


def _find_lengths(plan: Plan, sizes: Sizes, call: Call, known: list[_Lengths]) -> _Lengths | None:
    inputs, specs = _harmless_inputs(plan, sizes), plan.described.inputs
    tensors = {name: to_tensor(array) for name, array in inputs.items()}
    unknown = [
        name
        for name, spec in specs.items()
        if _may_hold_lengths(spec) and all(name != lengths.name for lengths in known)
    ]
    if not unknown:
        return None
    with _PackingCalls({name: tensors[name] for name in unknown}) as calls, suppress(Exception):
        call(*tensors.values())
    for name, steps in calls.steps.items():
        if specs[name].padding_mask:
            return _Lengths(name, None)
        # The time axis has the length of the packed tensor, unless the model has strided over it.
        shared = specs[name].shape[0]
        axes = [
            ((other, position), inputs[other].shape[position] == steps, _is_free(dim))
            for other, spec in specs.items()
            for position, dim in enumerate(spec.shape)
            if not _may_hold_lengths(spec) and not (_is_free(dim) and dim == shared)
        ]
        place, fits, is_free = max(axes, key=lambda axis: axis[1:], default=(None, False, False))
        if fits or is_free:
            return _Lengths(name, place)
    return None


def _is_free(dim: int | Axis) -> bool:
    return isinstance(dim, Axis) and dim.dynamic


def _accepts(plan: Plan, sizes: Sizes, call: Call, lengths: _Lengths) -> bool:
    """Return whether the model runs on lengths that use every freedom that the sampler leaves."""
    inputs = _harmless_inputs(plan, sizes)
    values = inputs[lengths.name]
    if lengths.time:
        longest = inputs[lengths.time[0]].shape[lengths.time[1]]
        values[:] = max(longest * 3 // 4, 1)
        values[0] = max(longest // 2, 1)
    else:
        values[:] = 1
        values[0, max(values.shape[1] // 2, 1) :] = 0
    try:
        call(*map(to_tensor, (inputs | lengths(inputs, None)).values()))
    except Exception:
        return False
    return True


class _PackingCalls(OperatorMode):
    """Finds the inputs from which the lengths of a packed sequence are computed."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.steps: dict[str, int] = {}
        """By the name of such an input, the padded length of the sequence."""
        self._sources = {address(tensor): (name, tensor) for name, tensor in inputs.items()}

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "_pack_padded_sequence" in func.name():
            # Lengths that went through a list have lost their source, and are known by value.
            source = self._sources.get(address(args[1]))
            equal = (s for s in self._sources.values() if s[1].tolist() == args[1].tolist())
            if source := source or next(equal, None):
                self.steps.setdefault(source[0], args[0].shape[1 if args[2] else 0])
        result = func(*args, **kwargs)
        known = [self._sources.get(address(tensor)) for tensor in tensors_in((args, kwargs))]
        if source := next(filter(None, known), None):
            for tensor in tensors_in(result):
                if tensor.ndim <= 2:
                    self._sources.setdefault(address(tensor), (source[0], tensor))
        return result
