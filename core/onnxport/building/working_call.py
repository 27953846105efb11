"""Settles how the model is called: which reading of the example, and with which batch axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from onnxport._support import context
from onnxport.building import batch_axis
from onnxport.building.inputs import pixels
from onnxport.building.inputs.plan import (
    BATCH,
    InputChoices,
    Plan,
    given_sizes,
    name_of,
    nearest_allowed,
    size_of,
    sizes_above_one,
    with_names_and_axes,
)
from onnxport.building.inputs.syntax import parse_dynamic
from onnxport.building.model.outputs import tensors_among
from onnxport.building.trial_runs import FirstRun, InputsRejected, ModelRunner
from onnxport.errors import InputError, OnnxportError, Suggestion, VerificationError, listing
from onnxport.spec import Axis


def find_working_call(
    plans: Sequence[Plan], runner: ModelRunner, choices: InputChoices, adapt: Callable[[Plan], Plan]
) -> FirstRun:
    """Run the first plan that the model accepts, with `choices` and then `adapt` applied."""
    search = _CallSearch(runner, choices, adapt)
    errors: list[OnnxportError] = []
    for plan in plans:
        try:
            run = search.settle(plan)
        except InputError as error:
            # An option that names an input may fit only a later reading.
            errors.append(error)
        else:
            _notice_ambiguous_list(run, plans, runner)
            return run
    raise errors[0]


class _CallSearch:
    """Settles the batch axis of one plan after another, by running the model."""

    def __init__(
        self, runner: ModelRunner, choices: InputChoices, adapt: Callable[[Plan], Plan]
    ) -> None:
        self.runner, self.choices, self.adapt = runner, choices, adapt

    def settle(self, plan: Plan) -> FirstRun:
        if self._may_have_inner_batch(plan) and (settled := self._with_inner_batch(plan)):
            plan = settled
        elif self._is_batch_open(plan):
            if plan.arguments.is_flat and (run := self._with_first_guess(plan)):
                return run
            plan = self._with_batch_found(plan)
        run = self.runner.first_run(self._finished(plan))
        self._require_fixed_outputs(run)
        return run

    def _with_options(self, plan: Plan) -> Plan:
        return with_names_and_axes(plan, self.choices)

    def _finished(self, plan: Plan) -> Plan:
        return self.adapt(pixels.with_image_options(self._with_options(plan), self.choices))

    def _is_batch_open(self, plan: Plan) -> bool:
        if not plan.guessed or (self.choices.static and not self.choices.dynamic):
            return False
        return not plan.arguments.is_flat or self._guessed_axis(plan) is not None

    def _may_have_inner_batch(self, plan: Plan) -> bool:
        """Return whether flat inputs could have a sequence or shared matrix before the batch."""
        choices = self.choices
        is_placed_by_user = any(parse_dynamic(text).name == BATCH for text in choices.dynamic)
        is_declared = any(
            isinstance(dim, Axis)
            for index, spec in enumerate(plan.specs)
            if index not in plan.guessed
            for dim in spec.shape
        )
        is_static = choices.static and not choices.dynamic
        if not plan.arguments.is_flat or is_placed_by_user or is_declared or is_static:
            return False
        shapes = [shape for index in plan.guessed if len(shape := plan.specs[index].shape) > 1]
        if any(name_of(shape[0]) != BATCH for shape in shapes):
            return True
        return bool(shapes) and len(shapes[0]) == 3 and size_of(shapes[0][0]) > 1

    def _guessed_axis(self, plan: Plan) -> str | None:
        """Return the options' name for the guessed batch axis, if they leave it dynamic."""
        chosen = self._with_options(plan)
        for index in plan.guessed:
            shape = plan.specs[index].shape
            if shape and name_of(shape[0]) == BATCH:
                name = name_of(chosen.specs[index].shape[0])
                return name if name in chosen.axes else None
        return None

    def _with_first_guess(self, plan: Plan) -> FirstRun | None:
        """Run the model with the first axis as the batch. None if that is not confirmed.

        For most models it is, and the one run that is needed shows that. It only has to be at
        another batch size than the example's.
        """
        name = self._guessed_axis(plan)
        assert name is not None
        with suppress(OnnxportError):  # Whatever is wrong comes up again after the search.
            finished = self._finished(plan)
            traced = sizes_above_one(finished)
            sizes = traced | {name: _other_sizes(finished, name)[0]}
            if sizes == traced or not self.runner.needs_run_at_traced_size:
                run = self.runner.first_run(finished, sizes)
                if not self._count_change(run, name):
                    return run._replace(sizes=traced)
        return None

    def _with_batch_found(self, plan: Plan) -> Plan:
        try:
            example = self.runner.first_run(plan, given_sizes(plan))
        except InputsRejected:
            return plan  # The options may still change the sizes. If not, the next run reports it.
        if plan.arguments.is_flat and (name := self._guessed_axis(plan)):
            # Plain tensors keep their first axis dynamic if it can change, whatever it stands for.
            chosen = self._with_options(example.plan)
            sizes = given_sizes(chosen)
            counts = self._count_at_other_size(example._replace(plan=chosen, sizes=sizes), name)
            if counts is not None:
                is_steady = counts[1] == len(tensors_among(example.leaves))
                return plan if is_steady else _with_fixed_batch(plan)
        found = batch_axis.search(example, self.runner)
        if found.is_one_for_each:
            return _with_fixed_batch(batch_axis.placed(plan, found.places, found.size))
        # Plain tensors promise a batch on the first one's first axis, unless that is a scalar.
        if not found.places and plan.arguments.is_flat and plan.specs[0].shape:
            return plan  # The probes show that its first axis is fixed, and say how to go on.
        settled = batch_axis.placed(plan, found.places, found.size)
        _notice_unusual_batch(settled, self.choices)
        return settled

    def _with_inner_batch(self, plan: Plan) -> Plan | None:
        """Return the plan with its true batch, if that is not the first axis of flat inputs.

        A first axis that can change stays dynamic, under another name.
        """
        try:
            example = self.runner.first_run(plan, given_sizes(plan))
        except InputsRejected:
            return None
        found = batch_axis.search(example, self.runner)
        leading = [index for index, shape in enumerate(plan.declared_shapes()) if BATCH in shape]
        if not found.is_independent or any(found.places.get(index) == 0 for index in leading):
            return None
        settled = batch_axis.placed(plan, found.places, found.size)
        if other := self._count_at_other_size(example, BATCH):
            if other[1] != len(tensors_among(example.leaves)):
                return None  # There is a result for each entry, which marks a batch as well.
            first = replace(plan.axes[BATCH], name=f"{plan.names[leading[0]]}_0")
            settled = settled.map_dims(
                lambda index, position, dim: first if index in leading and position == 0 else dim
            )
            if self._loops_over_batch(settled):
                return None  # No file could follow that, and one with a free first axis can be had.
        try:
            self._finished(settled)
        except VerificationError:
            return None  # The file to verify fixes this batch, so it is held to the first axis.
        _notice_unusual_batch(settled, self.choices)
        return settled

    def _loops_over_batch(self, plan: Plan) -> bool:
        sizes = given_sizes(plan)
        fewer, more = (
            self.runner.operator_count(plan, sizes | {BATCH: sizes[BATCH] + extra})
            for extra in (1, 2)
        )
        return more > fewer

    def _count_at_other_size(self, run: FirstRun, name: str) -> tuple[int, int] | None:
        """Return another size of an axis that the model takes, and its number of outputs there."""
        for size in (given_sizes(run.plan)[name], *_other_sizes(run.plan, name)):
            if size != run.sizes[name]:
                feed = self.runner.draw(run.plan, run.sizes | {name: size})
                if (leaves := self.runner.try_run(run.plan, feed)) is not None:
                    return size, len(tensors_among(leaves))
        return None

    def _count_change(self, run: FirstRun, name: str) -> tuple[int, int] | None:
        """Return another size of an axis and the number of outputs there, if that differs."""
        other = self._count_at_other_size(run, name) if _may_be_one_for_each(run, name) else None
        return other if other and other[1] != len(tensors_among(run.leaves)) else None

    def _require_fixed_outputs(self, run: FirstRun) -> None:
        """Raise if a batch that was declared as dynamic decides the number of outputs."""
        shapes, count = run.plan.declared_shapes(), len(tensors_among(run.leaves))
        name = shapes[0][0] if shapes[0] else None
        if isinstance(name, str) and (other := self._count_change(run, name)):
            others = [axis for axis in run.plan.axes if axis != name]
            raise VerificationError(
                f"The model returns a result of its own for each entry along the axis {name}: "
                f"{count} tensors at {name}={run.sizes[name]}, and {other[1]} at {other[0]}. "
                "A file has a fixed number of outputs, so that axis cannot be dynamic.",
                suggestions=[Suggestion("Fix it with", {"static": True, "dynamic": others})],
            )


def _other_sizes(plan: Plan, name: str) -> list[int]:
    """Return sizes for an axis other than the example's, the cheapest first.

    A size of 1 shows nothing, since broadcasting lets it through on any axis.
    """
    axis, size = plan.axes[name], given_sizes(plan)[name]
    wanted = (size - axis.multiple, size + axis.multiple, size * 2, size // 2, size * 4)
    allowed = dict.fromkeys(nearest_allowed(axis, target) for target in wanted)
    return [other for other in allowed if other > 1 and other != size] or [size]


def _may_be_one_for_each(run: FirstRun, name: str) -> bool:
    """Return whether the outputs could be separate results for the entries along an axis."""
    size, tensors = run.sizes[name], tensors_among(run.leaves)
    if len(tensors) < max(size, 2):
        return False
    if any(tensor.shape[:1] != (size,) for tensor in tensors):
        return True
    # An entry's own result can have the batch's size by chance, as the scores of two classes do.
    return len({tensor.shape for tensor in tensors}) * size <= len(tensors)


def _with_fixed_batch(plan: Plan) -> Plan:
    axis = plan.axes[BATCH]
    context.notice(
        "The model returns a result of its own for each entry of the batch, and a file has a fixed "
        f"number of outputs. So the file takes a batch of exactly {axis.size}."
    )
    return plan.with_axis(BATCH, replace(axis, dynamic=False))


def _notice_ambiguous_list(run: FirstRun, plans: Sequence[Plan], runner: ModelRunner) -> None:
    """Give a notice if a list was taken for the arguments, and also works as one argument."""
    if not run.plan.arguments.is_flat:
        return
    for plan in plans:
        if plan.arguments.is_one_list:
            as_list = replace(run.plan, arguments=plan.arguments)
            if runner.try_run(as_list, runner.draw(as_list, given_sizes(as_list))) is not None:
                context.notice(
                    "The list was taken as the arguments of forward, one by one. If it is one "
                    "argument, put it in a tuple: ([...],)."
                )


def _notice_unusual_batch(plan: Plan, choices: InputChoices) -> None:
    if choices.static:
        return
    plan = with_names_and_axes(plan, InputChoices(choices.input_names))
    shapes = plan.declared_shapes()
    if BATCH not in plan.axes:
        context.notice(
            "The model took no axis of its inputs as a batch, so the file has none. It takes as "
            "many tensors as the example has, and --dynamic frees their axes."
        )
    elif inner := [
        f"axis {shape.index(BATCH)} of {name}"
        for name, shape in zip(plan.names, shapes, strict=True)
        if BATCH in shape[1:]
    ]:
        context.notice(f"The batch is {listing(inner)}.")
