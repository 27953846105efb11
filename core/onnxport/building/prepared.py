"""The first stage: the model as its plugin built it, ready to be run, patched and exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from onnx import ModelProto
from torch import nn

from onnxport._support import context
from onnxport.building.inputs import first_run, pixels
from onnxport.building.inputs.describe import plan_for
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import Plan, apply_options
from onnxport.building.model import outputs
from onnxport.building.model.arrays import to_tensor
from onnxport.building.model.copying import copy_sharing_weights
from onnxport.building.model.device import moved_to
from onnxport.building.model.inference import for_inference, plain_execution
from onnxport.building.model.program import Program, Signature, bind
from onnxport.building.model.randomness import seeded
from onnxport.building.model.snapshot import Snapshot
from onnxport.building.weights import tracking
from onnxport.building.weights.activity import UnloadedWeights
from onnxport.building.weights.untrained import rescale_random_weights
from onnxport.building.weights.usage import Usage
from onnxport.errors import InputError, listing
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.spec import Array, Feed, Measure, Model, Sizes


@dataclass(frozen=True)
class PreparedModel:
    program: Program
    """The unpatched model, which every file is compared with."""
    plan: Plan
    sizes: Sizes
    """The size of each dynamic axis in the example that the exporter gets."""
    snapshot: Snapshot
    seed: int
    device: str
    measure: Measure | None
    metadata: Mapping[str, Any]
    built: Model
    """What `build_model` returned."""
    patch: Callable[[nn.Module, ExitStack], nn.Module] | None
    """The plugins' `patch_for_export` hooks, if they have any."""
    post_process: Callable[[ModelProto], ModelProto] | None
    """The plugins' `post_process` hooks, if they have any."""

    @property
    def output_names(self) -> list[str]:
        return self.program.output_names

    def output_axis_names(self, index: int) -> Mapping[int, str]:
        """The names that the plugin gave to axes of the file's output at `index`."""
        position = list(self.program.signature.outputs)[index]
        named = self.built.outputs
        axes = list(named.values()) if isinstance(named, Mapping) else []
        return axes[position] if position < len(axes) else {}

    def draw(self, sizes: Sizes, index: int, gain: float = 1.0) -> Feed:
        """Random inputs at these sizes. The same `index` always gives the same values."""
        return draw(self.plan, sizes, (self.seed, index), gain)

    def example_inputs(self) -> Feed:
        return self.draw(self.sizes, 0)

    def run(self, feed: Feed) -> list[Array]:
        """Run the model on `--device`. It stays there until the snapshot is restored."""
        with moved_to(self.device, self.program):
            return self.program.run(feed, self.device)

    @contextmanager
    def patched(
        self, rewrites: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Iterator[Program]:
        """The model as exporters get it: with every plugin's patch, and running in `rewrites`."""
        self.snapshot.restore()
        with ExitStack() as stack:
            stack.callback(self.snapshot.restore)
            module = self.program.model
            if self.patch:
                module = self.patch(copy_sharing_weights(module), stack)
                module = for_inference(module, _input_dtypes(self.plan))
            keywords = bind(module, list(self.plan.described.inputs), self.built.constants)
            yield Program(module, replace(self.program.signature, keywords=keywords), rewrites)


@contextmanager
def prepare_model(
    host: Host, options: Options, adapt: Callable[[Plan], Plan] = lambda plan: plan
) -> Iterator[PreparedModel]:
    """Call `build_model` and `make_dummy_inputs`, and run the model once.

    `adapt` may change the description of the inputs. On the way out, the model and torch's global
    settings are put back as they were.
    """
    with ExitStack() as stack:
        stack.enter_context(seeded(options.seed))
        # The caller may be in inference mode, and the model's code may switch gradients off.
        stack.enter_context(torch.inference_mode(False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())

        context.progress("Building the model")
        loaded = tracking.build_model(host, options)
        model = loaded.model
        plan = plan_for(host.make_dummy_inputs(options, model))
        plan = apply_options(plan, options.input_names, options.static, options.dynamic)
        plan = adapt(pixels.apply_options(plan, options))
        stack.callback(Snapshot(model.module).restore)
        stack.enter_context(plain_execution())
        module = for_inference(model.module, _input_dtypes(plan))
        program = Program(module, _input_signature(module, plan, model.constants))

        context.progress("Running the model")
        plan, sizes, leaves = _first_run(program, plan, options, loaded.unloaded)
        signature = _with_outputs(program.signature, leaves, model, plan, options)

        def patch(copy: nn.Module, undo: ExitStack) -> nn.Module:
            return host.patch_for_export(options, copy, model.context, undo)

        def post_process(onnx_model: ModelProto) -> ModelProto:
            return host.post_process(options, onnx_model, model.context)

        yield PreparedModel(
            Program(module, signature),
            plan,
            sizes,
            Snapshot(module),
            seed=options.seed,
            device=options.device,
            measure=options.measure or model.measure,
            metadata={**model.metadata, **pixels.metadata(plan, options)},
            built=model,
            patch=patch if host.implements("patch_for_export") else None,
            post_process=post_process if host.implements("post_process") else None,
        )


def _input_dtypes(plan: Plan) -> list[str]:
    return [spec.dtype for spec in (*plan.specs, *plan.converted.values())]


def _input_signature(module: nn.Module, plan: Plan, constants: Mapping[str, Any]) -> Signature:
    is_complex = [spec.dtype.startswith("complex") for spec in plan.specs]
    if any(is_complex):
        context.notice("A complex tensor has a last axis of 2 in the file: real, imaginary.")
    names = list(plan.described.inputs)
    from_bytes = {names.index(name): spec for name, spec in plan.converted.items()}
    return Signature(bind(module, names, constants), is_complex, constants, from_bytes)


@torch.no_grad()
def _first_run(
    program: Program, plan: Plan, options: Options, unloaded: Sequence[UnloadedWeights]
) -> tuple[Plan, Sizes, list[tuple[str, Any]]]:
    """Find inputs that the model accepts, and settle what depends on seeing it run."""
    snapshot, usage = Snapshot(program.model), Usage()
    # A lazy layer creates its weights on the first call, which must not be undone.
    has_lazy_layers = any(map(nn.parameter.is_lazy, program.parameters()))

    def call(*tensors: torch.Tensor) -> list[tuple[str, Any]]:
        try:
            with usage if unloaded else nullcontext():
                return program.leaves(*tensors)
        finally:
            if not has_lazy_layers:
                snapshot.restore()

    plan, sizes, leaves = first_run.find_accepted_inputs(plan, call, options.seed)
    for weights in unloaded:
        weights.require_unused(usage.unused(program.model))
    if options.random_weights:
        feed = draw(plan, sizes, (options.seed, 0))
        rescale_random_weights(program.model, lambda: program.leaves(*map(to_tensor, feed)))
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
        context.notice(f"Outputs that are not tensors were left out: {listing(others)}.")
    kept = outputs.choose(
        names, list(model.outputs), options.outputs, options.output_names, plan.names
    )
    return replace(signature, outputs=kept, output_count=len(names))
