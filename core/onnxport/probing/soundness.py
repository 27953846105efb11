"""Makes sure that a comparison with this model means something, and could fail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from onnxport._support import context
from onnxport._support.arrays import LazyList
from onnxport.building.model.inference import seeded
from onnxport.building.model.program import to_tensor
from onnxport.comparing.scale import Scale, distance, measure_scale
from onnxport.errors import InputError, Suggestion, VerificationError, listing
from onnxport.probing.assumptions.dataflow import Origin
from onnxport.probing.assumptions.recording import Recording
from onnxport.probing.prober import Probe, Prober
from onnxport.result import ProbeKind
from onnxport.spec import Array, Feed

_MAX_DRAWS = 8
_DRAWS_PER_INPUT = 4
_MOST_INPUTS_TRIED_SINGLY = 8
_SAMPLES_HELP = "Give real inputs with --samples, or the range of their values."


class IgnoresInput(VerificationError):
    """No probe moved any output."""

    sought: frozenset[float] = frozenset()
    """The floats that the model looks for in its inputs."""


def add_first_probes(prober: Prober) -> tuple[Probe, Probe]:
    """Add two probes with random values at the example's size."""
    accepted = []
    for _ in range(_MAX_DRAWS):
        if probe := prober.add_random(prober.base):
            accepted.append(probe)
        if len(accepted) == 2:
            return accepted[0], accepted[1]
    raise InputError(
        f"The model rejects most values of its inputs: {prober.why_rejected(prober.base)}",
        "Give the range of the values that it takes.",
    )


def unused_inputs(prober: Prober, first: Probe) -> list[str]:
    """Return the inputs whose change has no effect. A change that has one stays as a probe."""
    # The state is known to be read, though perhaps only on a later call or on some paths.
    count = len(first.feed) - len(prober.model.state)
    names = prober.model.plan.names[:count] if count > 1 else ()
    # A cache makes dozens of inputs, so they share their draws.
    other = cache(lambda _: prober.draw(prober.base))
    # With a sampler no such probe would stay, so a run for each input would only show its effect.
    is_costly = len(names) > _MOST_INPUTS_TRIED_SINGLY and prober.model.plan.described.sampler
    used = _inputs_with_a_gradient(prober, first) if is_costly else set()
    unused = [
        name
        for index, name in enumerate(names)
        if index not in used and not _has_effect(prober, first, index, other)
    ]
    if unused:
        context.notice(f"No probe showed any effect of the input {listing(unused)}.")
    return unused


def _inputs_with_a_gradient(prober: Prober, probe: Probe) -> set[int]:
    """Return the positions of the inputs that one backward pass shows to have an effect."""
    model, tensors = prober.model, list(map(to_tensor, probe.feed))
    floats = {i: t.requires_grad_() for i, t in enumerate(tensors) if t.is_floating_point()}
    model.snapshot.restore()
    try:
        with suppress(Exception), torch.enable_grad(), seeded(model.seed):
            # A plain sum would hide an input behind a softmax, whose outputs always add up to 1.
            outputs = [output for output in model.program(*tensors) if output.requires_grad]
            weights = list(map(torch.randn_like, outputs))
            found = torch.autograd.grad(outputs, list(floats.values()), weights, allow_unused=True)
            gradients = zip(floats, found, strict=True)
            return {i for i, grad in gradients if grad is not None and (grad.abs() > 0).any()}
        return set()
    finally:
        model.snapshot.restore()


def _has_effect(prober: Prober, first: Probe, index: int, other: Callable[[int], Feed]) -> bool:
    plan = prober.model.plan
    for attempt in range(_DRAWS_PER_INPUT):
        feed = list(first.feed)
        feed[index] = other(attempt)[index]
        label = f"other {plan.names[index]}"
        probe = prober.make(ProbeKind.VALUES, label, prober.base, tuple(feed))
        if probe and not all(map(_identical, probe.expected, first.expected)):
            # A sampler keeps the inputs consistent with each other, and this mix may not be.
            if not plan.described.sampler:
                prober.keep(probe)
            return True
    return False


def _identical(left: Array, right: Array) -> bool:
    return left.shape == right.shape and not distance(left, right).any()


def output_scales(prober: Prober, recording: Recording | None = None) -> list[Scale]:
    """Measure how much each output varies, and refuse a model on whose outputs any file would pass.

    Without a `recording` of the model, values may decide anything about each output.
    """
    model = prober.model
    origins = [Origin(from_values=True, data_dependent_shape=True)] * len(model.output_names)
    if recording and not recording.escapes:
        origins = recording.outputs
    scales = measure_scales(prober.usual)
    for _ in range(_MAX_DRAWS):
        if not any(scale.constant for scale in scales):
            break
        prober.add_random(model.sizes)
        scales = measure_scales(prober.usual)
    names = model.output_names
    if empty := _never_filled(names, prober.usual, origins):
        others = [name for name in names if name not in empty]
        raise VerificationError(
            f"The model's output {listing(empty)} is empty on every probe, which proves nothing.",
            "Give inputs on which it finds something with --samples.",
            suggestions=[Suggestion("Or leave it out with", {"outputs": others})] if others else [],
        )
    if all(scale.constant for scale in scales):
        if all(np.isnan(output.astype(np.float64)).all() for output in prober.first.expected):
            raise VerificationError(
                "The model returns only NaN.", f"Check its weights. {_SAMPLES_HELP}"
            )
        reads_values = any(origin.from_values for origin in origins)
        if not reads_values and _follows_sizes(prober):
            context.notice("The outputs depend on the sizes of the inputs alone.")
            return scales
        error = IgnoresInput(
            "The model ignores its input: every probe gave the same outputs, so no comparison "
            "could fail.",
            f"Check the model and its weights. {_SAMPLES_HELP}",
        )
        error.sought = frozenset(recording.compared_floats) if recording else frozenset()
        raise error
    own = names[: len(names) - len(model.state)]
    if constant := [name for name, scale in zip(own, scales, strict=False) if scale.constant]:
        context.notice(f"The output {listing(constant)} was the same on every probe.")
    return scales


def notice_axes_without_findings(prober: Prober) -> None:
    """Say where an output was empty, since two empty lists agree whatever a file would find."""
    model, probes = prober.model, prober.usual
    for index, output in enumerate(model.output_names):
        filled = [probe.sizes for probe in probes if 0 not in probe.output_shapes[index]]
        for axis in model.sizes:
            if len({sizes[axis] for sizes in filled}) == 1 < len({p.sizes[axis] for p in probes}):
                context.caveat(
                    f"The output {output} was empty except at {axis}={filled[0][axis]}, so its "
                    "values were checked at no other size. Give --samples of other sizes."
                )


def _never_filled(names: list[str], probes: list[Probe], origins: list[Origin]) -> list[str]:
    """Return the outputs that are empty on every probe, though other values might fill them.

    No values fill the rest of a split that takes every channel, so that is compared as it is,
    unless the model returns nothing else.
    """
    shapes = zip(*(probe.output_shapes for probe in probes), strict=True)
    empty = {
        name: origin
        for name, seen, origin in zip(names, shapes, origins, strict=True)
        if all(0 in shape for shape in seen)
    }
    are_all = len(empty) == len(names)
    return [name for name, origin in empty.items() if are_all or origin.data_dependent_shape]


def _follows_sizes(prober: Prober) -> bool:
    """Return whether more than the batch decides the outputs, as it does a grid of anchors."""
    first = prober.first
    batch = [name for name in prober.axes if name not in prober.non_batch_axes]

    def is_explained(probe: Probe) -> bool:
        """A size that changes is that of the batch, before and after."""
        repeated = {(first.sizes[name], probe.sizes[name]) for name in batch}
        shapes = zip(first.output_shapes, probe.output_shapes, strict=True)
        pairs = (pair for own in shapes for pair in zip(*own, strict=False))
        return all(one == other or (one, other) in repeated for one, other in pairs)

    return not all(map(is_explained, prober.usual))


def measure_scales(probes: Sequence[Probe]) -> list[Scale]:
    by_size: dict[frozenset[tuple[str, int]], list[Probe]] = defaultdict(list)
    for probe in probes:
        by_size[frozenset(probe.sizes.items())].append(probe)
    return [_scale(list(by_size.values()), index) for index in range(len(probes[0].expected))]


def _scale(groups: list[list[Probe]], index: int) -> Scale:
    """Measure an output at the example's size, or at another if it varies only there."""
    outputs = (LazyList(group, lambda probe: probe.expected[index]) for group in groups)
    scales = map(measure_scale, outputs)
    first = next(scales)
    return (
        next((scale for scale in scales if not scale.constant), first) if first.constant else first
    )
