"""Runs the model while its inputs are being settled.

The description of an input may leave its values open, so these runs find some that the model takes.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from onnxport._support import context
from onnxport._torch.dispatch import OperatorMode, address
from onnxport.building.inputs.draw import draw, takes_gain
from onnxport.building.inputs.lengths import with_valid_lengths
from onnxport.building.inputs.offsets import with_valid_offsets
from onnxport.building.inputs.plan import Plan, given_sizes, sizes_above_one
from onnxport.building.model.arguments import bind
from onnxport.building.model.outputs import Leaf, tensors_among
from onnxport.building.model.program import Program, Signature, to_tensor
from onnxport.building.model.snapshot import Snapshot
from onnxport.building.weights.checkpoint import UnloadedWeights
from onnxport.building.weights.tracking import WeightUsage
from onnxport.errors import InputError, brief
from onnxport.spec import Feed, Input, Sizes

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

_Call = Callable[..., list[Leaf]]
_POSITIVE = (0.01, 1.0)


class FirstRun(NamedTuple):
    plan: Plan
    """The plan, with the ranges that the model accepted."""
    sizes: Sizes
    """The sizes to trace at."""
    leaves: list[Leaf]
    """What the model returned."""


class InputsRejected(InputError):
    """The model raises an error on every input that was tried."""


def _find_accepted_inputs(plan: Plan, call: _Call, seed: int, at: Sizes | None = None) -> FirstRun:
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


def _with_integer_ranges(plan: Plan, sizes: Sizes, call: _Call) -> Plan:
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


class _OperatorCounter(OperatorMode):
    count = 0

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.count += 1
        return func(*args, **kwargs)


class ModelRunner:
    """Runs the model while its inputs are being settled, and leaves it as it was."""

    def __init__(
        self,
        module: nn.Module,
        constants: Mapping[str, Any],
        seed: int,
        unloaded: Sequence[UnloadedWeights],
    ) -> None:
        self._module, self._constants, self._seed = module, constants, seed
        self._unloaded, self._usage = unloaded, WeightUsage()
        self._snapshot = Snapshot(module)
        # A lazy layer creates its weights on the first call, which must not be undone.
        self._has_lazy_layers = any(map(nn.parameter.is_lazy, module.parameters()))

    @property
    def needs_run_at_traced_size(self) -> bool:
        """Whether a run settles more than the inputs, so that one at another size will not do."""
        return self._has_lazy_layers or bool(self._unloaded)

    def program(self, plan: Plan) -> Program:
        names = list(plan.described.inputs)
        signature = Signature(
            bind(self._module, plan.arguments, self._constants),
            is_complex=[spec.dtype.startswith("complex") for spec in plan.specs],
            from_bytes={names.index(name): spec for name, spec in plan.converted.items()},
        )
        return Program(self._module, signature)

    def first_run(self, plan: Plan, at: Sizes | None = None) -> FirstRun:
        """Run the model on values that it accepts. Raises `InputsRejected` if there are none."""
        program = self.program(plan)

        def call(*given: torch.Tensor) -> list[Leaf]:
            return self._call(program, given)

        plan = with_valid_offsets(with_valid_lengths(plan, self._module, call), call)
        return _find_accepted_inputs(plan, call, self._seed, at)

    def draw(self, plan: Plan, sizes: Sizes) -> Feed:
        return draw(plan, sizes, (self._seed, 0))

    def try_run(self, plan: Plan, feed: Feed) -> list[Leaf] | None:
        """Run the model and return its outputs, or None if it raises."""
        try:
            return self._call(self.program(plan), list(map(to_tensor, feed)))
        except Exception:
            return None

    def operator_count(self, plan: Plan, sizes: Sizes) -> int:
        feed = self.draw(plan, sizes)
        with _OperatorCounter() as counter:
            self.try_run(plan, feed)
        return counter.count

    def require_unloaded_weights_unused(self) -> None:
        """Raise if a run has read a weight that got no trained value."""
        for weights in self._unloaded:
            weights.require_unused(self._usage.unused(self._module))
            weights.give_notice()

    @torch.no_grad()
    def _call(self, program: Program, tensors: Sequence[torch.Tensor]) -> list[Leaf]:
        try:
            with self._usage if self._unloaded else nullcontext():
                return program.leaves(*tensors)
        finally:
            if not self._has_lazy_layers:
                self._snapshot.restore()
