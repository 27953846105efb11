"""The model of a run, built by its plugin and ready to be run, patched and exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from onnxport._support import context
from onnxport.building.inputs import first_run, pixels
from onnxport.building.inputs.describe import plan_for
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import Plan, apply_options
from onnxport.building.model import outputs
from onnxport.building.model.arrays import to_tensor
from onnxport.building.model.copying import copy_sharing_weights
from onnxport.building.model.device import moved_to
from onnxport.building.model.prepare import for_inference, plain_execution
from onnxport.building.model.program import Program, Signature, bind
from onnxport.building.model.randomness import seeded
from onnxport.building.model.snapshot import Snapshot
from onnxport.building.weights import tracking
from onnxport.building.weights.untrained import enliven
from onnxport.building.weights.usage import Usage
from onnxport.errors import InputError, listing
from onnxport.exporting.rewrites.standard import StandardRewrites, Target
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.spec import Array, Feed, Measure, Model, Sizes


@dataclass(frozen=True)
class Subject:
    host: Host
    options: Options
    model: Model
    program: Program
    """The reference."""
    plan: Plan
    sizes: Sizes
    """The sizes to trace at."""
    snapshot: Snapshot

    def draw(self, sizes: Sizes, index: int, gain: float = 1.0) -> Feed:
        return draw(self.plan, sizes, (self.options.seed, index), gain)

    def run(self, feed: Feed) -> list[Array]:
        """Run the reference on `--device`. Restoring the snapshot brings it back."""
        with moved_to(self.options.device, self.program):
            return self.program.run(feed, self.options.device)

    @property
    def measure(self) -> Measure | None:
        return self.options.measure or self.model.measure

    @property
    def metadata(self) -> dict[str, Any]:
        return {**self.model.metadata, **pixels.facts(self.plan, self.options)}

    def output_axis_names(self, position: int) -> Mapping[int, str]:
        named = self.model.outputs
        axes = list(named.values()) if isinstance(named, Mapping) else []
        return axes[position] if position < len(axes) else {}

    def rewrites(self, opset: int, traced: bool) -> StandardRewrites:
        shapes = self.plan.declared_shapes()
        only_batch = all(isinstance(dim, int) for shape in shapes for dim in shape[1:])
        leading = [name for name in self.plan.axes if not name.startswith("batch")]
        return StandardRewrites(Target(opset, traced, only_batch and not leading))

    @contextmanager
    def patched(self, rewrites: StandardRewrites | None = None) -> Iterator[Program]:
        """The model as exporters get it: as it was built, with every plugin's patch."""
        self.snapshot.restore()
        with ExitStack() as stack:
            stack.callback(self.snapshot.restore)
            module = self.program.model
            if self.host.implements("patch_for_export"):
                module = copy_sharing_weights(module)
                module = self.host.patch_for_export(self.options, module, self.model.context, stack)
                module = for_inference(module, _model_dtypes(self.plan))
            names = list(self.plan.described.inputs)
            keywords = bind(module, names, self.model.constants)
            program = Program(module, replace(self.program.signature, keywords=keywords))
            program.around = rewrites.active if rewrites else ExitStack
            yield program


@contextmanager
def build(
    host: Host, options: Options, adapt: Callable[[Plan], Plan] = lambda plan: plan
) -> Iterator[Subject]:
    """Run the first two hooks. On the way out the model is put back as the plugin gave it."""
    with ExitStack() as stack:
        stack.enter_context(seeded(options.seed))
        # The caller may be in inference mode, and the model's code may switch gradients off.
        stack.enter_context(torch.inference_mode(False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        context.progress("Building the model")
        built = tracking.build_model(host, options)
        model = built.model
        plan = plan_for(host.make_dummy_inputs(options, model))
        plan = apply_options(plan, options.input_names, options.static, options.dynamic)
        plan = adapt(pixels.apply_options(plan, options))
        stack.callback(Snapshot(model.module).restore)
        stack.enter_context(plain_execution())
        module = for_inference(model.module, _model_dtypes(plan))
        is_complex = [spec.dtype.startswith("complex") for spec in plan.specs]
        if any(is_complex):
            context.notice("A complex tensor has a last axis of 2 in the file: real, imaginary.")
        names = list(plan.described.inputs)
        keywords = bind(module, names, model.constants)
        from_bytes = {names.index(name): spec for name, spec in plan.converted.items()}
        program = Program(module, Signature(keywords, is_complex, model.constants, from_bytes))

        context.progress("Running the model")
        plan, sizes, leaves = _first_run(program, plan, options, built.unloaded)
        program.signature = _with_outputs(program.signature, leaves, model, plan, options)
        yield Subject(host, options, model, program, plan, sizes, Snapshot(module))


def _model_dtypes(plan: Plan) -> list[str]:
    return [spec.dtype for spec in (*plan.specs, *plan.converted.values())]


@torch.no_grad()
def _first_run(
    program: Program, plan: Plan, options: Options, checks: Any
) -> tuple[Plan, Sizes, list[tuple[str, Any]]]:
    snapshot = Snapshot(program.model)
    has_lazy_layers = any(map(torch.nn.parameter.is_lazy, program.parameters()))
    usage = Usage()

    def call(*tensors: torch.Tensor) -> list[tuple[str, Any]]:
        try:
            with usage if checks else ExitStack():
                return program.leaves(*tensors)
        finally:
            if not has_lazy_layers:
                snapshot.restore()

    plan, sizes, leaves = first_run.settle(plan, call, options.seed)
    for check in checks:
        check.require_unused(usage.unused(program.model))
    if options.random_weights:
        feed = draw(plan, sizes, (options.seed, 0))
        enliven(program.model, lambda: program.leaves(*map(to_tensor, feed)))
        context.notice("The weights are random. This file shows only that the model exports.")
    return plan, sizes, leaves


def _with_outputs(
    signature: Signature, leaves: list[tuple[str, Any]], model: Model, plan: Plan, options: Options
) -> Signature:
    names = [name for name, leaf in leaves if isinstance(leaf, torch.Tensor)]
    others = [f"{n} ({type(leaf).__name__})" for n, leaf in leaves if not torch.is_tensor(leaf)]
    if not names:
        raise InputError(
            f"The model returns no tensors: {listing(others) or 'None'}.",
            "Wrap it in a module that returns tensors, or tuples, dicts or dataclasses of them.",
        )
    if others:
        context.notice(f"Not tensors, so not in the file: {listing(others)}.")
    kept = outputs.choose(
        names, list(model.outputs), options.outputs, options.output_names, plan.names
    )
    return replace(signature, outputs=kept, output_count=len(names))
