"""Finds inputs that the model takes, where their description leaves that open."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from onnxport._support import context
from onnxport._torch.dispatch import OperatorMode, address
from onnxport.building.inputs.draw import draw, takes_gain
from onnxport.building.inputs.plan import Plan, nearest_allowed
from onnxport.building.model.arrays import to_tensor
from onnxport.building.model.outputs import Leaf, tensors_among
from onnxport.errors import InputError, brief
from onnxport.spec import Input, Sizes

_OTHER_CAUSES = {
    r"CUDA|NVIDIA|is_cuda|torch\.cuda|No viable backend": (
        "The model's code needs a GPU, and it is exported on the CPU",
        "Make that line depend on the tensor's device, as with `if x.is_cuda`.",
    ),
    r"\b(Half|BFloat16)\b": (
        "The model is exported in float32, and its code uses half precision",
        "Cast to the dtype of a weight there, and make any tensor in half precision a buffer.",
    ),
}
"""By a pattern in the error or its line, failures for which the inputs are not to blame."""

Call = Callable[..., list[Leaf]]
_POSITIVE = (0.01, 1.0)


class FirstRun(NamedTuple):
    plan: Plan
    """With its ranges filled in."""
    sizes: Sizes
    """The sizes to trace at."""
    leaves: list[Leaf]
    """What the model returned."""


class InputsRejected(InputError):
    """The model raises an error on every input that was tried."""


def given_sizes(plan: Plan) -> Sizes:
    return {name: nearest_allowed(axis, max(axis.size, 1)) for name, axis in plan.axes.items()}


def sizes_above_one(plan: Plan) -> Sizes:
    """Return the given sizes raised to 2, since an exporter may take a 1 for a constant."""
    given = given_sizes(plan)
    return {name: nearest_allowed(plan.axes[name], max(size, 2)) for name, size in given.items()}


def find_accepted_inputs(plan: Plan, call: Call, seed: int, at: Sizes | None = None) -> FirstRun:
    """Run the model on ever narrower values, until it accepts them.

    It runs `at` these sizes, or else at those that suit an exporter best.
    """
    given, above_one = given_sizes(plan), sizes_above_one(plan)
    usual = [above_one] if above_one == given else [above_one, given]
    failure: Exception | None = None
    all_nan_run = None
    for sizes in usual if at is None else [at]:
        ranged = _with_integer_ranges(plan, sizes, call)
        for candidate in _with_fallback_ranges(ranged):
            feed = draw(candidate, sizes, (seed, 0))
            try:
                leaves = call(*map(to_tensor, feed))
            except InputError:
                raise
            except Exception as error:
                failure = error if candidate is ranged else failure
                continue
            if _is_all_nan(leaves):
                all_nan_run = all_nan_run or FirstRun(candidate, sizes, leaves)
                continue
            if candidate is not ranged:
                context.notice(
                    "The model needs values between 0 and 1, so the probes keep to them."
                )
            return FirstRun(candidate, sizes, leaves)
    if all_nan_run:
        return all_nan_run
    assert failure is not None
    shapes = ", ".join(
        f"{name} {spec.dtype} {list(shape)}"
        for name, spec, shape in zip(plan.names, plan.specs, plan.shapes(given), strict=True)
    )
    for sign, (cause, fix) in _OTHER_CAUSES.items():
        if re.search(sign, "".join(traceback.format_exception(failure, limit=-1))):
            raise InputsRejected(f"{cause}: {brief(failure)}", fix) from failure
    raise InputsRejected(
        f"The model rejects its inputs ({shapes}): {brief(failure)}",
        "Check their number, shapes, dtypes and value ranges.",
    ) from failure


def _is_all_nan(leaves: list[Leaf]) -> bool:
    floats = [
        tensor for tensor in tensors_among(leaves) if tensor.is_floating_point() and tensor.numel()
    ]
    return bool(floats) and all(tensor.isnan().float().mean() > 0.9 for tensor in floats)


def _is_integer_without_range(spec: Input) -> bool:
    return "int" in spec.dtype and spec.range is None and not spec.padding_mask


def _with_fallback_ranges(plan: Plan) -> list[Plan]:
    """Return the plan, and then one in which inputs without a range lie between 0 and 1."""
    narrowed = [
        replace(spec, range=_POSITIVE if takes_gain(spec) else (0, 1))
        if takes_gain(spec) or _is_integer_without_range(spec)
        else spec
        for spec in plan.specs
    ]
    return [plan] if narrowed == plan.specs else [plan, plan.with_specs(narrowed)]


def _with_integer_ranges(plan: Plan, sizes: Sizes, call: Call) -> Plan:
    """Give each integer input the range of the embedding table that it indexes, or a byte's."""
    if not any("int" in spec.dtype for spec in plan.specs):
        return plan
    lowest = [max(spec.range[0], 0) if spec.range else 0 for spec in plan.specs]
    small = [
        replace(spec, range=(low, low)) if "int" in spec.dtype else spec
        for spec, low in zip(plan.specs, lowest, strict=True)
    ]
    tensors = [to_tensor(array) for array in draw(plan.with_specs(small), sizes, (0,))]
    with _EmbeddingLookups(tensors) as lookups:
        try:
            call(*tensors)
        except Exception:  # The run that follows reports it.
            return plan
    specs = list(plan.specs)
    for index, spec in enumerate(specs):
        rows = lookups.rows.get(index, 256 if spec.dtype == "uint8" else None)
        if index in lookups.rows and spec.range and spec.range[1] >= lookups.rows[index]:
            raise InputError(
                f"The range of {plan.names[index]} runs past its embedding table.",
                f"Both ends are included, so end it at {lookups.rows[index] - 1}, or leave it out.",
            )
        if rows and _is_integer_without_range(spec):
            largest = torch.iinfo(tensors[index].dtype).max
            specs[index] = replace(spec, range=(0, min(rows - 1, largest)))
    return plan.with_specs(specs)


class _EmbeddingLookups(OperatorMode):
    """Finds the number of rows in the smallest embedding table that each input indexes."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.rows: dict[int, int] = {}
        self._copies = {address(tensor): (index, tensor) for index, tensor in enumerate(inputs)}

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = func.name().removeprefix("aten::")
        if name in ("_to_copy", "clone") and (source := self._copies.get(address(args[0]))):
            self._copies[address(result)] = source[0], result
        elif "embedding" in name and (source := self._copies.get(address(args[1]))):
            self.rows[source[0]] = min(len(args[0]), self.rows.get(source[0], len(args[0])))
        return result
