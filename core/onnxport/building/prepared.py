"""The first stage: the model as its plugin built it, ready to be run, patched and exported."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto
from torch import nn

from onnxport._runner import network, vocabulary
from onnxport._runner import state as carrying
from onnxport._support import context
from onnxport._torch.unscripting import running_scripts
from onnxport.building.batch_axis import with_batches_recognized
from onnxport.building.inputs import pixels
from onnxport.building.inputs.describe import plans_for
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import InputChoices, Plan, names_an_axis
from onnxport.building.inputs.syntax import parse_dynamic
from onnxport.building.model import outputs
from onnxport.building.model.arguments import bind
from onnxport.building.model.device import gpu_code_allowed, moved_to, while_building
from onnxport.building.model.inference import (
    for_inference,
    freeze_quantizers,
    plain_execution,
    require_observers_off,
    seeded,
)
from onnxport.building.model.outputs import Leaf
from onnxport.building.model.program import Program, Signature, to_tensor
from onnxport.building.model.snapshot import Snapshot, copy_sharing_weights
from onnxport.building.steps import (
    FileSteps,
    assemble,
    classifying_steps,
    labels_for_scores,
    network_for,
    takes_one_image,
)
from onnxport.building.trial_runs import ModelRunner
from onnxport.building.weights import tracking
from onnxport.building.weights.checkpoint import UnloadedWeights
from onnxport.building.weights.random_weights import rescale_random_weights
from onnxport.building.working_call import find_working_call
from onnxport.errors import InputError, listing
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.spec import Array, Feed, Measure, Model, Reference, Sizes


@dataclass(frozen=True, eq=False)
class CallSequence:
    """Consecutive calls of a model that keeps state, from its first, with what it returned."""

    label: str
    feeds: list[Feed]
    expected: list[Sequence[Array]]
    is_real: bool = False


@dataclass(frozen=True)
class PreparedModel:
    """A model that has been built and run once, with its inputs and outputs settled."""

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
    held_outputs: Collection[int] = ()
    """The positions of the returned tensors that lie in a cache or another such object."""
    unloaded: Sequence[UnloadedWeights] = ()
    """Weights without trained values, which the example's path through the model does not read."""
    steps: FileSteps | None = None
    infer_with_framework: Callable[[Path], Reference | None] | None = None
    """The plugins' hooks of that name, if they have any."""
    is_part: bool = False
    state: Sequence[carrying.StatePair] = ()
    stateful: PreparedModel | None = None
    """If its state was lifted: the model as the user has it, which ran the `sequences`."""
    sequences: Sequence[CallSequence] = ()

    @property
    def output_names(self) -> list[str]:
        return self.program.output_names

    @property
    def network(self) -> network.Network:
        """The file as the runner sees it. Replace its `infer` to run it."""
        return replace(network_for(self.plan, self.output_names), state=self.state)

    def output_axis_names(self, index: int) -> Mapping[int, str]:
        """Return the names that the plugin gave to axes of the file's output at `index`."""
        position = list(self.program.signature.outputs)[index]
        named = self.built.outputs
        axes = list(named.values()) if isinstance(named, Mapping) else []
        return axes[position] if position < len(axes) else {}

    def draw(self, sizes: Sizes, index: int, gain: float = 1.0) -> Feed:
        """Return random inputs at these sizes. The same `index` always gives the same values."""
        return draw(self.plan, sizes, (self.seed, index), gain)

    def example_inputs(self) -> Feed:
        return self.draw(self.sizes, 0)

    def run(self, feed: Feed) -> list[Array]:
        """Run the model on `--device`. It stays there until the snapshot is restored."""
        scripts = running_scripts() if self.device == "cpu" else nullcontext()
        with moved_to(self.device, self.program), scripts:
            return self.program.run(feed, self.device)

    def carrier(self, infer: Callable[[Feed], Sequence[Array]]) -> carrying.Carrier:
        """Return what feeds the state back, for a function that takes and gives all arrays."""
        return carrying.Carrier(replace(self.network, infer=infer))

    @contextmanager
    def patched(
        self, rewrites: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Iterator[Program]:
        """Yield the model as exporters get it: with every plugin's patch, and inside `rewrites`."""
        self.snapshot.restore()
        with ExitStack() as stack:
            stack.callback(self.snapshot.restore)
            module, state = self.program.model, self.program.signature.state
            if self.patch:
                module = copy_sharing_weights(module)
                state = state and state.within(Snapshot(module))
                module = for_inference(self.patch(module, stack), _input_dtypes(self.plan))
            freeze_quantizers(module)
            arguments = bind(module, self.plan.arguments, self.built.constants)
            signature = replace(self.program.signature, arguments=arguments, state=state)
            yield Program(module, signature, rewrites)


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
        stack.enter_context(gpu_code_allowed())

        context.progress("Building the model")
        with while_building():
            loaded = tracking.build_model(host, options)
            model = loaded.model
            example = host.make_dummy_inputs(options, model)
        plans = plans_for(example, model)
        if host.part:
            # The other values are for other parts.
            own = _dynamic_for_part(options.dynamic, plans[0])
            options = options.model_copy(update={"dynamic": own})
        choices = InputChoices(
            options.input_names,
            options.static,
            options.dynamic,
            options.pixels,
            options.input_format,
        )
        stack.callback(Snapshot(model.module).restore)
        stack.enter_context(plain_execution())
        module = for_inference(model.module, _input_dtypes(plans[0]))
        require_observers_off(module)

        context.progress("Running the model")
        runner = ModelRunner(module, model.constants, options.seed, loaded.unloaded)
        plan, sizes, leaves = find_working_call(plans, runner, choices, adapt)
        program = runner.program(plan)
        runner.require_unloaded_weights_unused()
        if options.random_weights:
            feed = draw(plan, sizes, (options.seed, 0))
            rescale_random_weights(module, lambda: program.leaves(*map(to_tensor, feed)))
            context.notice("The weights are random. This file shows only that the model exports.")
        plan = with_batches_recognized(
            plan, partial(ModelRunner, module, model.constants, options.seed, ())
        )
        _notice_input_forms(plan)
        signature = _with_outputs(
            program.signature, leaves, model, plan, options.outputs, options.output_names
        )

        def patch(copy: nn.Module, undo: ExitStack) -> nn.Module:
            return host.patch_for_export(options, copy, model.context, undo)

        def post_process(onnx_model: ModelProto) -> ModelProto:
            return host.post_process(options, onnx_model, model.context)

        prepared = PreparedModel(
            Program(module, signature),
            plan,
            sizes,
            Snapshot(module),
            seed=options.seed,
            device=options.device,
            measure=options.measure or model.measure,
            metadata={**model.metadata, **pixels.metadata(plan, bool(options.pixels))},
            built=model,
            unloaded=loaded.unloaded,
            held_outputs=[
                position
                for position, leaf in enumerate(filter(_is_tensor, leaves))
                if leaf.is_attribute
            ],
            patch=patch if host.implements("patch_for_export", model) else None,
            post_process=post_process if host.implements("post_process") else None,
            infer_with_framework=partial(host.infer_with_framework, options, model)
            if host.implements("infer_with_framework", model)
            else None,
            is_part=host.part is not None,
        )
        yield _with_steps(prepared, has_own_pixels=bool(options.pixels))


def _dynamic_for_part(dynamic: Sequence[str], plan: Plan) -> list[str]:
    """Return the `--dynamic` values that are about an axis of this part of the model.

    That may also be an axis to which another value gives its name.
    """
    named = {parse_dynamic(text).name for text in dynamic if names_an_axis(text, plan)}
    return [t for t in dynamic if names_an_axis(t, plan) or parse_dynamic(t).axis in named]


def _with_steps(model: PreparedModel, has_own_pixels: bool) -> PreparedModel:
    """Add the labels and the steps to the model's metadata."""

    @cache
    def scores_at(gain: float) -> Array:
        try:
            return model.run(model.draw(model.sizes, 0, gain))[0]
        finally:
            model.snapshot.restore()

    given, kept = model.built.steps, list(model.program.signature.outputs)
    metadata, labels = dict(model.metadata), list[str]()
    if model.built.labels:
        labels = labels_for_scores(model.built.labels, scores_at(1.0), model.output_names[0])
        metadata["labels"] = labels
    run = {"kind": "run", "output": kept[0]}
    if labels and not given and takes_one_image(model.plan):
        if model.plan.specs[0].pixels:
            given = [run, *classifying_steps(scores_at)]
        else:
            context.notice("The file has labels, and needs --pixels to answer images with them.")
    if steps := assemble(given or [run], model.plan, kept, labels, has_own_pixels):
        metadata[vocabulary.METADATA_KEY] = steps.text
    return replace(model, steps=steps, metadata=metadata)


def _input_dtypes(plan: Plan) -> list[str]:
    return [spec.dtype for spec in (*plan.specs, *plan.converted.values())]


def _notice_input_forms(plan: Plan) -> None:
    if any(spec.dtype.startswith("complex") for spec in plan.specs):
        context.notice("A complex tensor has a last axis of 2 in the file: real, imaginary.")
    if constants := plan.arguments.constant_names:
        context.notice(f"These arguments are constants in the file: {listing(constants)}.")


def _is_tensor(leaf: Leaf) -> bool:
    return torch.is_tensor(leaf.value)


def _with_outputs(
    signature: Signature,
    leaves: list[Leaf],
    model: Model,
    plan: Plan,
    keep: Sequence[str],
    renamed: Sequence[str],
) -> Signature:
    """Choose and name the outputs. `keep` is `--outputs`, and `renamed` is `--output-names`."""
    tensors = list(filter(_is_tensor, leaves))
    others = [
        f"{leaf.name} ({type(leaf.value).__name__})" for leaf in leaves if not _is_tensor(leaf)
    ]
    if not tensors:
        raise InputError(
            f"The model returns no tensors: {listing(others) or 'None'}.",
            "Wrap it in a module that returns tensors, or tuples, dicts or dataclasses of them.",
        )
    if others:
        context.notice(f"Outputs that are not tensors were left out: {listing(others)}.")
    kept = outputs.choose(tensors, list(model.outputs), keep, renamed, plan.names)
    if not keep:
        # No comparison could check an empty tensor, such as a buffer that an object has not filled.
        unfilled = [i for i in kept if tensors[i].is_attribute and not tensors[i].value.numel()]
        kept = {i: name for i, name in kept.items() if i not in unfilled} or kept
    return replace(signature, outputs=kept, output_keys=outputs.keys_of(tensors))
