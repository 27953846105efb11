"""Runs the stages again with a model's state lifted, once they have found that it keeps some."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport.building.model.inference import seeded
from onnxport.building.model.state import Stray
from onnxport.building.prepared import PreparedModel
from onnxport.errors import OnnxportError, listing
from onnxport.pipeline.run_setup import Conclusion, RunSetup
from onnxport.pipeline.sampling import Samples
from onnxport.probing.assumptions.state import KeepsState, state_error
from onnxport.probing.baseline import example_as_samples
from onnxport.probing.state.lifting import lift, with_state
from onnxport.probing.state.watching import UnliftableState

_MOST_ROUNDS = 8


def with_state_lifted(
    stages: Callable[[PreparedModel, Samples], Conclusion],
    model: PreparedModel,
    samples: Samples,
    arrays: ArrayStore,
    setup: RunSetup,
) -> Conclusion:
    """Return how the stages end on the model, with as much of its state lifted as they find.

    Lifting one place may show another that feeds it, or a form that only a rare branch leaves.
    """
    if not setup.options.verify:
        _notice_frozen_state(model)
    # The record lists the caveats that the stages can see.
    known, names = context.Notes(caveats=context.caveats()), list[str]()
    strays: list[Stray] = []
    lifted, extended, lifting_notes = model, samples, context.Notes()
    for _ in range(_MOST_ROUNDS):
        with context.set_aside() as notes:
            context.adopt(known)
            try:
                conclusion = stages(lifted, extended)
            except OnnxportError as error:
                conclusion = Conclusion.failed(setup.host.adapter.name, error)
        error_found, state = conclusion.error, lifted.program.signature.state
        found = error_found.places if isinstance(error_found, KeepsState) else ()
        if new := [name for name in found if name not in names]:
            names, strays = [*names, *new], []
        elif state and state.strays:
            strays += state.strays
        elif state and state.shared & state.overwritten:
            why = "it writes in place into a tensor that it holds twice. Store a clone()"
            raise state_error(names, why=why)
        else:
            context.adopt(lifting_notes, notes)
            if state and error_found:
                error_found.message += f"\nThe model keeps state, in {listing(names)}."
            return conclusion
        try:
            with context.set_aside() as lifting_notes:
                lifted = lift(model, names, strays, samples.given, setup.options.opset)
        except UnliftableState as why:
            raise state_error(names, why=str(why)) from why
        generated = [*samples.generated, *example_as_samples(model)]
        groups = samples.given, samples.held_out, generated
        given, held_out, generated = (with_state(group, lifted, arrays) for group in groups)
        extended = Samples(given, held_out, generated, samples.data)
    raise state_error(names, why="each probing shows more of it")


def _notice_frozen_state(model: PreparedModel) -> None:
    """Name what a call changes, since without the analysis nothing tells state from a cache."""
    try:
        with suppress(Exception), seeded(model.seed):
            model.run(model.example_inputs())
        changed = model.snapshot.changed()
    finally:
        model.snapshot.restore()
    if changed:
        context.notice(
            f"A call changes {listing(changed)}. If that is state, the file has it frozen: "
            "--no-verify does not look for state."
        )
