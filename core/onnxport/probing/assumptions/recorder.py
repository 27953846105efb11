"""Records runs of one model: as its user runs it, and as an exporter does."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch

from onnxport._torch.dispatch import address, is_control_flow, unobserved, written_tensors
from onnxport._torch.tracer import Tracer, untraced
from onnxport.building.model.inference import seeded
from onnxport.building.model.location import module_names
from onnxport.building.model.program import Program, to_array, to_tensor
from onnxport.building.model.snapshot import Snapshot, held_by
from onnxport.building.model.source_files import is_user_code
from onnxport.building.prepared import PreparedModel
from onnxport.exporting.rewrites.standard import StandardRewrites
from onnxport.exporting.steering.program import SteeredProgram, SteeredRun
from onnxport.following.instrumenting import Instrumented
from onnxport.following.numbers import Followed
from onnxport.probing.assumptions.dataflow import Dataflow, Origin
from onnxport.probing.assumptions.following import Following
from onnxport.probing.assumptions.observer import Observer
from onnxport.probing.assumptions.recording import Overrides, Recording
from onnxport.spec import Feed

Setting = Callable[[Recording, Dataflow, Following], AbstractContextManager[Any]]
"""Is entered around one run, and may change what the model finds in it."""


@dataclass(frozen=True)
class Call:
    """One call of the model, with the decisions that are taken for it."""

    feed: Feed
    overrides: Overrides = field(default_factory=dict)
    steered: SteeredRun | None = None
    skipped_loop: tuple[str, int] | None = None
    """The file and line of a loop over a size, which a trace is to run zero times."""
    lifting: Callable[[Program], Program] | None = None
    """Gives the program with its loops and branches lifted."""


class Recorder:
    def __init__(self, model: PreparedModel, opset: int) -> None:
        self.model, self._opset = model, opset
        self.instrumented = Instrumented()
        self.follows_sizes = bool(model.sizes)
        """False if there are no free axes, or if the model fails on the stand-in of a size."""
        self._unfollowed: frozenset[Hashable] = frozenset()

    def as_run(
        self,
        call: Call,
        after: Sequence[tuple[Call, Setting | None]] = (),
        setting: Setting | None = None,
        with_results: bool = False,
    ) -> Recording:
        """Record the model that the user has, on its first call or on the one `after` others."""

        def run() -> tuple[Recording, Following]:
            model, tracer = self.model, Tracer()
            model.snapshot.restore()
            try:
                for earlier, its_setting in after:
                    self._record(model.program, earlier, tracer, True, its_setting)
                return self._record(model.program, call, tracer, True, setting, with_results)
            finally:
                model.snapshot.restore()

        return self._without_losses(run, call)

    def as_exported(self, call: Call, tracer: Tracer) -> Recording:
        """Record the patched model with its rewrites, on the paths that it takes in an export."""

        def run() -> tuple[Recording, Following]:
            rewrites = StandardRewrites(self.model.plan, self._opset, tracer.sizes_are_tensors)
            with self.model.patched(rewrites.active) as program:
                return self._record(program, call, tracer, is_as_run=False)

        return self._without_losses(run, call)

    def _without_losses(
        self, run: Callable[[], tuple[Recording, Following]], call: Call
    ) -> Recording:
        """Run until hooks keep no further number followed, and no stand-in makes the model fail."""
        while True:
            recording, following = run()
            is_rejected = isinstance(recording.error, TypeError | AttributeError | ValueError)
            is_rejected &= not (call.overrides or call.skipped_loop)
            if is_rejected and recording.error:
                frames = traceback.walk_tb(recording.error.__traceback__)
                codes = [frame.f_code for frame, _ in frames]
                following.losing += [code for code in codes if is_user_code(code.co_filename)][-1:]
            if not self.instrumented.add(following.losing):
                break
        # A function in C may take no stand-in. The latest values are the likeliest to be its own.
        before = self._unfollowed
        values = [key for key, escape in recording.escapes.items() if not escape.is_truth]
        arrays = [key for key in values if recording.escapes[key].call == "numpy"]
        for keys in dict.fromkeys(map(frozenset, (arrays, values))) if is_rejected else ():
            self._unfollowed = before | keys
            if self._unfollowed != before and not (again := run()[0]).error:
                return again
        self._unfollowed = before
        return recording

    def _record(
        self,
        program: Program,
        call: Call,
        tracer: Tracer,
        is_as_run: bool,
        setting: Setting | None = None,
        with_results: bool = False,
    ) -> tuple[Recording, Following]:
        program = call.lifting(program) if call.lifting else program
        program = SteeredProgram(program, call.steered) if call.steered else program
        recording, flow = Recording(), _KeepingWeights(program, self.model.snapshot)
        following = Following(recording, module_names(program.model), call.overrides, is_as_run)
        follows_sizes = is_as_run and self.follows_sizes
        observer = Observer(recording, flow, following, tracer, follows_sizes, self._unfollowed)
        observer.skipped_loop = call.skipped_loop

        @contextmanager
        def observing() -> Iterator[None]:
            with observer, flow:
                yield

        def forward(*tensors: torch.Tensor) -> None:
            for index, tensor in enumerate(tensors):
                digest = hash(("input", index))
                flow.set(tensor, Origin(digest, digest, from_values=True))
            outputs = program.inside(observing)(*tensors)
            with untraced():
                recording.digests = tuple(map(flow.digest, outputs))
                recording.outputs = list(map(flow.origin, outputs))
                # A setting that watches operators sees from the clone that an output is read.
                recording.results = [to_array(o.clone()) for o in outputs] if with_results else []

        try:
            with (
                torch.no_grad(),
                seeded(0),
                warnings.catch_warnings(action="ignore"),
                self.instrumented.active(),
                setting(recording, flow, following) if setting else nullcontext(),
            ):
                tracer.trace(forward, tuple(map(to_tensor, call.feed)), list(program.parameters()))
        except Exception as error:
            # The frames would keep all the model's intermediate tensors alive.
            with suppress(RuntimeError):
                traceback.clear_frames(error.__traceback__)
            recording.error = error
        following.is_closed = True
        recording.cost, recording.value_operators = flow.cost, flow.value_operators
        recording.varying_results = flow.varying_results
        if is_as_run or call.lifting:
            self._note_writes(recording, flow)
        if not (is_as_run or call.steered or recording.lost) and tracer.sizes_are_tensors:
            # An export without steering runs no hooks, so they could not change this recording.
            following.losing.clear()
        return recording, following

    def _note_writes(self, recording: Recording, flow: _KeepingWeights) -> None:
        def is_from_values(item: Any) -> bool:
            if isinstance(item, Followed):
                return bool(getattr(item.trail, "sources", True))
            return isinstance(item, torch.Tensor) and flow.is_from_values(item)

        writes = recording.writes
        for write in self.model.snapshot.writes(also=flow.was_given_values):
            from_values = any(map(is_from_values, held_by(write.value)))
            writes[write.name] = from_values or writes.get(write.name, False)
            if _is_constant(write.value):
                recording.constants_written |= {(write.name, write.value)}


class _KeepingWeights(Dataflow):
    """Has a parameter copied before it is first written, as a forced branch may do."""

    def __init__(self, program: Program, snapshot: Snapshot) -> None:
        super().__init__(program)
        self._snapshot = snapshot
        self._written: set[int] = set()

    def was_given_values(self, tensor: torch.Tensor) -> bool:
        """A table that a value only indexes counts as from values too, and was not written."""
        return address(tensor) in self._written and self.is_from_values(tensor)

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in () if is_control_flow(func) else written_tensors(func, args, kwargs):
            with untraced(), unobserved():
                self._written.add(address(tensor))
                self._snapshot.keep_parameter(tensor)
        return super().operator(func, args, kwargs)


def _is_constant(value: Any) -> bool:
    """A text counts if it may name a mode. Others are messages, which differ on every call."""
    is_mode = issubclass(type(value), Enum) or (type(value) is str and value.isidentifier())
    return is_mode or type(value) in (bool, int, float, type(None))


def overridden(call: Call, overrides: Overrides) -> Call:
    return replace(call, overrides=overrides)
