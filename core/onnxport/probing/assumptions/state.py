"""Finds the places through which a model's answer depends on an earlier call, for lifting.

What a call writes is state if a later call reads it on the way to an output. So the model is called
twice, and in the second call the writes are followed like values of the input. That is for writes
that derive from values, and for those that change on every call, as a counter does. Any other write
is a cache or a switch, and harmless if the second call gives what a fresh model gives.

One path may write what only another reads, so each path that writes is followed by each path. A
place that only such a second call writes is followed into a third.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.model.inference import seeded
from onnxport.building.model.location import Location
from onnxport.building.model.snapshot import Snapshot, held_by, is_helper
from onnxport.building.model.source_files import is_own_code
from onnxport.comparing.compare import Comparison
from onnxport.errors import Suggestion, VerificationError, listing
from onnxport.following.hooks import Substitutes, substituting
from onnxport.following.instrumenting import collecting_calls
from onnxport.following.numbers import NUMBERS, Followed, unwrapped
from onnxport.probing.assumptions.dataflow import Dataflow, Origin
from onnxport.probing.assumptions.errors import described
from onnxport.probing.assumptions.following import Following
from onnxport.probing.assumptions.leaks import mattering_decisions, mattering_numbers
from onnxport.probing.assumptions.leftovers import Leftovers
from onnxport.probing.assumptions.recorder import Call, Recorder, Setting, overridden
from onnxport.probing.assumptions.recording import STATE, Escape, Overrides, Recording
from onnxport.probing.budget import Priority
from onnxport.probing.prober import Probe, Prober

_SHIFTS = (1e4, -1e4)
_FIX = "A file has no memory. Take the state as an input and return it as an output."


class KeepsState(VerificationError):
    """No exporter could compute what this model does, unless its `places` are lifted."""

    places: Sequence[str] = ()


@dataclass(frozen=True)
class _Past:
    """Consecutive calls that leave something in the model."""

    calls: Sequence[tuple[Call, Setting | None]]
    written: Collection[str]
    followed: Collection[str]
    moving: Collection[str]
    """The places that may change again each time."""


class StateCheck:
    def __init__(self, recorder: Recorder, example: Call, comparison: Comparison) -> None:
        self._recorder, self._model = recorder, recorder.model
        self._example, self._comparison = example, comparison
        self._checked: set[Hashable] = set()
        self._pasts: list[_Past] = []
        self._paths: dict[Hashable, Call] = {}
        """One call for each path at the example's sizes, other than the example itself."""
        self._written: set[str] = set()
        self._fresh: dict[int, tuple[Call, Recording]] = {}

    def require_none_after(self, call: Call, recording: Recording) -> None:
        """Raise if a later call reads what this one wrote, or this one what an earlier wrote."""
        if recording.error:
            return
        self._written.update(recording.writes)
        is_other = call is not self._example
        is_alike = [a.shape for a in call.feed] == [a.shape for a in self._example.feed]
        writes = frozenset(recording.writes.items())
        path = recording.digests, frozenset(call.overrides), frozenset(recording.escapes), writes
        if is_other and is_alike and path not in self._paths:
            self._paths[path] = call
            for past in list(self._pasts):
                self._require_unread(past, call)
        # Numbers that differ with the size are judged by `require_no_size_kept`.
        is_by_values = is_alike and call.overrides.keys() <= recording.escapes.keys()
        left = (writes, recording.constants_written) if is_by_values else writes
        if writes and left not in self._checked:
            self._checked |= {left, writes}
            is_plain = not (call.overrides or call.steered or call.lifting)
            moving = self._moving(call) if is_plain else self._moving_on_a_path(call)
            followed = {
                name
                for name, from_values in recording.writes.items()
                if from_values or _is_among(name, moving)
            }
            past = _Past([(call, None)], recording.writes, followed, moving)
            self._add(past, [call] if is_other and not is_alike else [])

    def require_none_in_trace(self, recording: Recording) -> None:
        """Raise if a trace keeps values where no run did, as in a loop over rows that none has."""
        writes = recording.writes.items()
        if new := [name for name, is_value in writes if is_value and name not in self._written]:
            raise state_error(new)

    def _add(self, past: _Past, further: Sequence[Call] = ()) -> None:
        for call in (self._example, *self._paths.values(), *further):
            self._require_unread(past, call)
        self._pasts.append(past)

    def _require_unread(self, past: _Past, call: Call) -> None:
        names, moving, is_example = past.followed, past.moving, call is self._example
        runs: list[tuple[Call, Recording, Leftovers]] = []

        def next_call(overrides: Overrides, shift: float = 0) -> Recording:
            forced, leftovers = overridden(call, {**call.overrides, **overrides}), Leftovers()

            def setting(*run: Any) -> AbstractContextManager[None]:
                nonlocal leftovers
                leftovers = Leftovers()
                return self._followed(past, shift, leftovers, *run)

            recording = self._recorder.as_run(forced, past.calls, setting, True)
            runs.extend([] if shift else [(forced, recording, leftovers)])
            return recording

        def is_as_fresh(run: Recording) -> bool:
            if run.error:
                # The data need not fit a path that is forced on it.
                return not is_example
            return self._comparison.judge(fresh.results, run.results).passed

        if id(call) not in self._fresh:
            self._fresh[id(call)] = call, self._recorder.as_run(call, with_results=True)
        fresh, second = self._fresh[id(call)][1], next_call({})
        if (fresh.error or second.error) and not is_example:
            return
        read = [escape for escape in mattering_numbers(second) if escape.call == STATE]
        if not is_as_fresh(second):
            raise state_error([escape.location.module for escape in read] or sorted(past.written))
        kept = {(STATE, name) for name in names}

        def is_suspect(escape: Escape) -> bool:
            return bool(kept & escape.sources) or escape.key not in fresh.escapes

        if decisions := mattering_decisions(second, next_call, is_suspect):
            known = [name for name in names if any((STATE, name) in d.sources for d in decisions)]
            raise state_error(known or sorted(past.written), decisions[0])
        if read := [escape for escape in read if not _is_scratch(escape, *runs[0][1:])]:
            lost = next((escape for escape in read if escape.assumption), None)
            raise state_error([escape.location.module for escape in read], lost)
        # Nothing follows an array that changes in place, or whether a list is empty.
        if moving and not all(is_as_fresh(next_call({}, shift)) for shift in _SHIFTS):
            raise state_error(sorted(moving))
        for forced, run, _ in runs:
            if not run.error and (new := run.writes.keys() - self._written):
                self._written |= new
                calls = [*past.calls, (forced, partial(self._followed, past, 0, None))]
                self._add(_Past(calls, run.writes, {*names, *new}, {*moving, *new}))

    def _moving(self, call: Call) -> set[str]:
        """Return the places that a second call on the same input changes again."""
        model = self._model
        model.snapshot.restore()
        try:
            with suppress(Exception), seeded(model.seed):
                with collecting_calls() as codes:
                    model.program.run(call.feed)
                after_one_call = Snapshot(model.program.model)
                model.program.run(call.feed)
                if moving := {
                    *after_one_call.changed(),
                    *(w.name for w in model.snapshot.iterators),
                }:
                    # Only a hook sees the length of a growing list, or an iterator's next item.
                    attributes = {name.rpartition(".")[2] for name in moving}
                    self._recorder.instrumented.add(
                        code
                        for code in codes
                        if {"len", "next"} & set(code.co_names)
                        if is_own_code(code.co_filename) or attributes & set(code.co_names)
                    )
                return moving
            return set()
        finally:
            model.snapshot.restore()

    def _moving_on_a_path(self, call: Call) -> set[str]:
        """Return what such a call changes again, and its numbers, which may count how often."""
        found: set[str] = set()

        @contextmanager
        def numbers(*run: Any) -> Iterator[None]:
            yield
            writes = self._model.snapshot.writes()
            found.update(w.name for w in writes if type(w.value) is int or type(w.value) is float)

        @contextmanager
        def changes(*run: Any) -> Iterator[None]:
            after_one_call = Snapshot(self._model.program.model)
            yield
            found.update(after_one_call.changed())

        self._recorder.as_run(call, [(call, numbers)], changes)
        return found | self._moving(Call(call.feed))

    @contextmanager
    def _followed(
        self,
        past: _Past,
        shift: float,
        leftovers: Leftovers | None,
        recording: Recording,
        flow: Dataflow,
        following: Following,
    ) -> Iterator[None]:
        """Follow what the past has left in the model, with `shift` added to its tensors."""
        names, moving = past.followed, past.moving
        lengths = {}
        for write in self._model.snapshot.writes(also=lambda tensor: True):
            if write.name not in names:
                continue
            key = STATE, write.name
            sources = frozenset[Hashable]([key])
            held = held_by(write.value)
            tensors = [item for item in held if isinstance(item, torch.Tensor)]
            is_only_tensors = int(len(tensors) == len(held))
            place = Location("<model>", 0, module=write.name)
            recording.escapes[key] = Escape(key, place, STATE, is_only_tensors)
            origin = Origin(hash(key), 0, True, _is_among(write.name, moving), marks=sources)
            for tensor in tensors:
                if shift:
                    # It may be a view of a weight, so its memory is left alone.
                    other = tensor + shift if tensor.is_floating_point() else tensor == 0
                    tensor.data = other.to(tensor.dtype)
                elif leftovers is not None:
                    leftovers.watch(write.name, tensor)
                flow.set(tensor, origin)
            if shift and type(write.value) is np.ndarray and write.rebind is None:
                write.value[...] = write.value + shift
            elif shift < 0 and write.name in moving and isinstance(write.value, list | deque):
                write.value.clear()
            value = _with_numbers_followed(write.value, partial(following.value, sources=sources))
            if write.rebind and value is not write.value:
                write.rebind(value)
            if _is_among(write.name, moving):
                lengths[id(write.value)] = partial(following.value, sources=sources)
        with substituting(Substitutes(lengths)), leftovers or nullcontext():
            yield


def _is_scratch(place: Escape, run: Recording, leftovers: Leftovers) -> bool:
    """Return whether a place only seems read, since dataflow follows whole tensors."""
    others = [e for e in run.escapes.values() if e.call != STATE and not e.only_reports]
    # Other values might choose other elements, and Python reads memory without any operator.
    is_unsure = run.passes_values_as_numbers or any(
        place.key in e.sources or not isinstance(e.value, bool | float) for e in others
    )
    is_only_tensors = place.value and not place.assumption
    return is_only_tensors and not is_unsure and leftovers.is_scratch(place.location.module)


def _is_among(name: str, others: Collection[str]) -> bool:
    """Return whether a place is one of the others, or holds one."""
    return any(f"{other}.".startswith(f"{name}.") for other in others)


def _with_numbers_followed(value: Any, follow: Callable[[Any], Any], depth: int = 6) -> Any:
    """Return the value with a stand-in for each number in it. Containers are changed in place."""
    inner = partial(_with_numbers_followed, follow=follow, depth=depth - 1)
    if isinstance(value, (*NUMBERS, Followed)):
        return value if isinstance(value, bool) else follow(unwrapped(value))
    if depth and type(value) is tuple:
        return tuple(map(inner, value))
    held = vars(value) if is_helper(value) and hasattr(value, "__dict__") else value
    if depth and isinstance(held, dict | list | deque):
        for key in list(held) if isinstance(held, dict) else range(len(held)):
            held[key] = inner(held[key])
    return value


def state_error(names: Collection[str], read: Escape | None = None, why: str = "") -> KeepsState:
    lines = [
        "The model keeps state between calls: its outputs depend on earlier calls."
        + (f" A call changes: {listing(dict.fromkeys(names))}." if names else "")
    ]
    lines += [described(read)] if read else []
    lines += [f"That cannot become inputs and outputs: {why}."] if why else []
    error = KeepsState("\n".join(lines), _FIX)
    error.places = () if why else list(dict.fromkeys(names))
    return error


def require_no_size_kept(prober: Prober, comparison: Comparison, kept: Collection[str]) -> None:
    """Refuse a model whose answer depends on the size of its first input.

    `kept` are the places that a call changes.
    """
    model = prober.model
    is_same = cache(partial(_is_same_after_the_example, prober, comparison))
    held = state.held_axes if (state := model.program.signature.state) else {}
    for name, size in model.sizes.items() if kept else ():
        if name in held:
            continue
        along = {
            probe.sizes[name]: probe
            for probe in prober.usual
            if probe.sizes | {name: size} == model.sizes
            if probe.sizes[name] <= 2 * size or prober.affords(probe.sizes, Priority.LIKELY)
        }
        # A cache that only grows is made anew for a larger size, and kept for a smaller one.
        for is_upper_end in (True, False):
            inwards = [along[n] for n in sorted(along, reverse=is_upper_end)]
            if is_same(inwards[0]):
                continue
            last = next((probe for probe in inwards if is_same(probe)), prober.first).sizes[name]
            axis = prober.axes[name]
            narrowed = format_dynamic(
                replace(axis, max=last) if is_upper_end else replace(axis, min=last)
            )
            others = [other for other in model.sizes if other != name]
            within = [Suggestion("Or pass", {"dynamic": [narrowed]})] if last != size else []
            raise KeepsState(
                f"The model keeps state between calls: at {name}={inwards[0].sizes[name]} its "
                f"outputs depend on the size of its first input. A call changes: {listing(kept)}.",
                "A file has no memory. Work that out anew on each call.",
                suggestions=[*within, Suggestion("Or pass", {"static": True, "dynamic": others})],
            )


def _is_same_after_the_example(prober: Prober, comparison: Comparison, probe: Probe) -> bool:
    model = prober.model
    try:
        prober.run(prober.first.feed)
        with seeded(model.seed):
            again = model.run(probe.feed)
    except Exception:  # What it kept does not fit this size, so it gives no answer to compare.
        return True
    finally:
        model.snapshot.restore()
    return comparison.judge(probe.expected, again).passed
