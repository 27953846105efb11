"""Runs the model while its inputs are being settled, and leaves it as it was."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from onnxport._torch.dispatch import OperatorMode
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.first_run import FirstRun, find_accepted_inputs
from onnxport.building.inputs.lengths import with_valid_lengths
from onnxport.building.inputs.plan import Plan
from onnxport.building.model.arrays import to_tensor
from onnxport.building.model.binding import bind
from onnxport.building.model.outputs import Leaf
from onnxport.building.model.program import Program, Signature
from onnxport.building.model.snapshot import Snapshot
from onnxport.building.weights.activity import UnloadedWeights
from onnxport.building.weights.usage import Usage
from onnxport.spec import Feed, Sizes


class _OperatorCounter(OperatorMode):
    count = 0

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.count += 1
        return func(*args, **kwargs)


class Runner:
    """Runs the model while its inputs are being settled, and leaves it as it was."""

    def __init__(
        self,
        module: nn.Module,
        constants: Mapping[str, Any],
        seed: int,
        unloaded: Sequence[UnloadedWeights],
    ) -> None:
        self._module, self._constants, self._seed = module, constants, seed
        self._unloaded, self._usage = unloaded, Usage()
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

        plan = with_valid_lengths(plan, self._module, call)
        return find_accepted_inputs(plan, call, self._seed, at)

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
