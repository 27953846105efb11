"""Turns a model that keeps state into one that takes it as inputs and returns it as outputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from onnxport._runner import state as carrying
from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport._torch.dispatch import address
from onnxport.building.inputs.plan import BATCH, Plan
from onnxport.building.inputs.samples import Sample
from onnxport.building.model.places import ABSENT
from onnxport.building.model.program import Program, state_leaves, to_array, to_tensor
from onnxport.building.model.state import Form, State, Stray
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import distance, magnitude
from onnxport.errors import listing
from onnxport.probing.assumptions.dataflow import Origin
from onnxport.probing.assumptions.recorder import Call, Recorder
from onnxport.probing.state.forms import Forms, unique
from onnxport.probing.state.steps import Steps
from onnxport.probing.state.watching import UnliftableState, Watcher
from onnxport.spec import Array, Axis, Feed, Input

_STATISTICS = re.compile(r"(^|[._])(running|moving|mean|var|variance|std|stats?|rms)($|[._])")
_SAME = 1e-5


def lift(
    model: PreparedModel,
    names: Collection[str],
    strays: Sequence[Stray],
    samples: Sequence[Sample],
    opset: int,
) -> PreparedModel:
    """Return the model with the places of these `names` lifted. Raises `UnliftableState`.

    `strays` are what it left in those places on paths that only an earlier probing took.
    """
    context.progress("Watching the model's state")
    model.snapshot.restore()
    outer = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    places = {(name, n): p for name in outer for n, p in enumerate(model.snapshot.places(name))}
    if not places:
        raise UnliftableState("no attribute holds it. Keep it in a tensor that is an attribute")
    first_call = Recorder(model, opset).as_run(Call(model.example_inputs()))
    if lost := model.snapshot.written_parameters & first_call.writes.keys() & set(names):
        # The calls before the analysis have changed it, so its first values are gone.
        raise UnliftableState(
            f"each call writes into the parameter {listing(lost)}. Make it a buffer"
        )
    watcher = Watcher(model, [(name, p) for (name, _), p in places.items()], first_call.cost)
    watcher.watch(samples)
    sightings = [*watcher.sightings, *(watcher.sighting(s.values, s.sizes) for s in strays)]
    is_used = [any(s.values[i] is not ABSENT for s in sightings) for i in range(len(places))]
    used = [key for key, is_so in zip(places, is_used, strict=True) if is_so]
    labels = [_label(key, used) for key in places]
    held = [model.plan.axes[name] for name in watcher.held_axes]
    forms = Forms(labels, watcher.fresh, sightings, held, model.plan.axes)

    def lifted(chosen: Sequence[Form], is_emptied: bool) -> PreparedModel:
        where = _places_of(model.plan, watcher.held_axes)
        weights = set(map(address, model.snapshot.tensors))
        slots = [each.slot for each in forms.inputs]
        state = State(list(places), list(places.values()), chosen, slots, where, weights)
        return replace(_with_state(model, state, forms, is_emptied), sequences=watcher.sequences)

    exact = lifted(forms.all, is_emptied=False)
    if statistics := [name for name in outer if _STATISTICS.search(name)]:
        context.notice(
            f"These statistics still update in eval mode, and so are state: {listing(statistics)}. "
            "If they should be fixed, update them only while self.training is true."
        )
    if len(forms.all) == 2 and forms.inputs and not (strays or first_call.escapes):
        # Most models take None for zeros, or for an empty cache. Their files need no If.
        plain = lifted(forms.all[1:], is_emptied=True)
        recording = Recorder(plain, opset).as_run(Call(plain.example_inputs()))
        lines = {c.assumption.location for c in recording.conditions.values()}
        has_other_paths = any(escape.is_truth for escape in recording.escapes.values()) or any(
            condition.assumption.location not in lines
            for condition in first_call.conditions.values()
        )
        if not (recording.error or has_other_paths) and _start_alike(exact, plain):
            return plain
    return exact


def with_state(samples: Sequence[Sample], model: PreparedModel, store: ArrayStore) -> list[Sample]:
    """Add to each sample the state that those before it leave."""
    carrier, extended = model.carrier(lambda feed: _run(model, feed)), []
    shapes = model.plan.declared_shapes()
    batch = next((name for name in model.plan.axes if name.startswith(BATCH)), "")
    axes = [shape.index(batch) if batch in shape else None for shape in shapes]
    for sample in samples:
        state, given = carrier.state, tuple(sample.feed)
        try:
            carrier.network.infer(given)
        except Exception:  # It has another batch size, or the model's cache is full.
            carrier.reset()
            state = None
        start = [
            np.broadcast_to(array, [sample.sizes.get(dim, dim) for dim in pair.shape]).copy()  # type: ignore[arg-type]
            for pair, array in zip(model.state, carrier.initial(), strict=True)
        ]
        feed = (*given, *(state or start))
        pairs = (zip(s, array.shape, strict=True) for s, array in zip(shapes, feed, strict=True))
        sizes = {dim: size for pair in pairs for dim, size in pair if isinstance(dim, str)}
        batch_axes = [*sample.batch_axes, *axes[len(given) :]]
        extended.append(replace(sample, feed=store.keep(feed), sizes=sizes, batch_axes=batch_axes))
    return extended


def _label(key: tuple[str, int], used: Sequence[tuple[str, int]]) -> str:
    name = ".".join(part.lstrip("_") or part for part in key[0].split("."))
    alike = [other for other in used if other[0] == key[0]]
    return f"{name}.{alike.index(key)}" if len(alike) > 1 and key in alike else name


def _places_of(plan: Plan, axes: Sequence[str]) -> dict[str, tuple[int, int]]:
    shapes = list(enumerate(plan.declared_shapes()))
    return {name: next((i, s.index(name)) for i, s in shapes if name in s) for name in axes}


def _with_state(
    model: PreparedModel, state: State, forms: Forms, is_emptied: bool
) -> PreparedModel:
    plan, signature = model.plan, model.program.signature
    entries = [(s.name, s.spec, *forms.initial(s, is_emptied)) for s in forms.inputs]
    if len(state.forms) > 1:
        phase = Input([1], "int64", range=(0, len(state.forms) - 1))
        entries.append(("phase", phase, [1], np.zeros(1, np.int64)))
    taken, specs, pairs = {*plan.names, *plan.described.inputs, *model.output_names}, {}, []
    for name, spec, shape, values in entries:
        names = unique(f"state.{name}", taken), unique(f"next.{name}", taken)
        taken.update(names)
        specs[names[0]] = spec
        pairs.append(carrying.StatePair(*names, shape, carrying.encoded(values)))

    described = replace(plan.described, inputs={**plan.described.inputs, **specs})
    if sampler := described.sampler:
        own = list(plan.described.inputs)
        described = replace(described, sampler=lambda d, rng: sampler({n: d[n] for n in own}, rng))
    plan = replace(plan, described=described, names=(*plan.names, *specs))
    for pair, spec in zip(pairs, specs.values(), strict=True):
        for dim, size in zip(spec.shape, pair.shape, strict=True):
            if isinstance(dim, Axis) and size == 0:
                plan = plan.with_axis(dim.name, replace(dim, min=0))
    count = len(signature.output_keys)
    signature = replace(
        signature,
        outputs={**signature.outputs, **{count + n: pair.output for n, pair in enumerate(pairs)}},
        output_keys=[*signature.output_keys, *(leaf.keys for leaf in state_leaves(pairs))],
        state=state,
    )
    sizes = {name: axis.size for name, axis in plan.axes.items()} | model.sizes
    program = Program(model.program.model, signature)
    return replace(model, program=program, plan=plan, sizes=sizes, state=pairs, stateful=model)


def _run(model: PreparedModel, feed: Feed) -> list[Array]:
    try:
        return model.run(feed)
    finally:
        model.snapshot.restore()


def _start_alike(exact: PreparedModel, plain: PreparedModel) -> bool:
    """Tell whether two forms of a model compute the same outputs and state on a first call.

    Equal results do not show that: the larger of zero and a peak is nearly always the peak.
    """

    def first_call(model: PreparedModel, feed: Feed) -> list[Array]:
        carrier = model.carrier(lambda feed: _run(model, feed))
        return [*carrier.network.infer(feed), *(carrier.state or ())]

    for feed in _first_feeds(exact):
        try:
            wanted = first_call(exact, feed)
        except Exception:
            continue
        try:
            found = first_call(plain, feed)
        except Exception:
            return False
        if not all(map(_is_same, wanted, found)) or _steps(exact, feed) != _steps(plain, feed):
            return False
    return True


def _steps(model: PreparedModel, feed: Feed) -> list[Hashable]:
    """Return what a first call does to its inputs."""
    flow = Steps(model.program)

    def infer(arrays: Feed) -> list[Array]:
        tensors = list(map(to_tensor, arrays))
        for tensor in tensors[: len(feed)]:
            flow.set(tensor, Origin(from_values=True))
        with torch.no_grad(), flow:
            outputs = model.program(*tensors)
        return list(map(to_array, outputs))

    try:
        model.carrier(infer).network.infer(feed)
    finally:
        model.snapshot.restore()
    return flow.steps


def _first_feeds(model: PreparedModel) -> Iterator[Feed]:
    assert model.stateful
    yield from (sequence.feeds[0] for sequence in model.sequences)
    yield from (model.stateful.draw(model.sizes, 0, gain) for gain in (0.0, 1e-4, 1e4))


def _is_same(wanted: Array, found: Array) -> bool:
    is_alike = wanted.shape == found.shape
    return is_alike and distance(wanted, found).max(initial=0) <= _SAME * magnitude(wanted)
