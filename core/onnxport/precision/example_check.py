"""Scores an approximation on the user's example, apart from all other inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnxport._support import context
from onnxport.building.inputs.example import ENOUGH_ROWS, example_feed, is_placeholder
from onnxport.building.inputs.samples import as_samples
from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.errors import InputError
from onnxport.precision.channels import OutputLayout, Part
from onnxport.precision.comparable import comparable
from onnxport.precision.requirements import FEWEST_EMBEDDINGS, REQUIRED, Basis, Requirement
from onnxport.probing.probes import Probe, ProbeSet
from onnxport.result import Score
from onnxport.runtimes.answers import Answers

NAME = "the example"
_LOWEST_R2 = 0.9
"""One input can keep its class by luck, so its values must be near as well."""


@dataclass(frozen=True)
class ExampleCheck:
    probes: Sequence[Probe] = ()
    """The example as it was given, or in parts if the file takes no batch of its size."""
    is_varied: bool = False
    """Whether it has enough real rows for an r2 against its own variance."""

    def score(
        self, wanted: Sequence[Requirement], layouts: Sequence[OutputLayout], answers: Answers
    ) -> Score:
        """Return the example's weakest score under these requirements on the held-out samples."""
        scores: list[Score] = []
        for each in wanted:
            _, pairs = comparable(self.probes, answers, each.output)
            if len(pairs) < len(self.probes):
                return Score(each.name, each.measure, 0.0, each.required, NAME)
            scores += self._scores(each, layouts[each.output], pairs)
        return min(scores, key=lambda score: score.margin)

    def _scores(
        self, wanted: Requirement, layout: OutputLayout, pairs: Sequence[Pair]
    ) -> Iterator[Score]:
        def score(measure: str, value: float, required: float, where: str = "") -> Score:
            part = f"{NAME}, {where}" if where else NAME
            return Score(wanted.name, measure, max(value, 0.0), required, part)

        if wanted.basis is Basis.NEIGHBOURS:
            if self.is_varied and measures.count_vectors(pairs) >= FEWEST_EMBEDDINGS:
                yield score("neighbours", measures.kept_neighbours(pairs), wanted.required)
            return
        errors = layout.errors(pairs)
        if wanted.part is Part.WHOLE_NUMBERS:
            changed = errors.worst(wanted.part)
            yield score("equal", 1 - changed.error, wanted.required, changed.where)
        if wanted.part or wanted.basis is not Basis.OUTPUT:
            return

        found = None if wanted.measure == "r2" else measures.agreement(wanted.measure, pairs)
        if found is not None and pairs[0].expected.dtype.kind in "iub":
            yield score(wanted.measure, found, wanted.required)
            return
        # A few rows have no variance to speak of, so that of the held-out samples is their scale.
        worst = errors.at_any_size()
        r2, where = 1 - worst.error, worst.where
        if self.is_varied or not errors.sums:
            r2, where = min((r2, where), (1 - measures.unexplained_variance(pairs), ""))
        if found is None:
            yield score("r2", r2, wanted.required, where)
        elif found < wanted.required and r2 >= (close := max(REQUIRED["r2"], wanted.required)):
            # The values are right, so the answer that changed was a near tie.
            yield score("r2", r2, close, where)
        else:
            yield score(wanted.measure, found, wanted.required)
            yield score("r2", r2, min(_LOWEST_R2, wanted.required), where)


def example_check(verified: ProbeSet, is_calibrated: bool) -> ExampleCheck:
    """Run the model on the example, if there is one. `is_calibrated` stands for static int8."""
    model = verified.model
    if (feed := example_feed(model.plan, model.seed)) is None:
        return ExampleCheck()
    is_real = not is_placeholder(model.plan)
    if is_calibrated and not is_real:
        context.caveat(
            "The example is noise or a constant, and static int8 takes its ranges from the "
            "samples, so the gate left it out."
        )
        return ExampleCheck()
    # The user may have narrowed an axis so that the example no longer fits.
    with suppress(InputError):
        made, samples = ProbeSet(model, verified.store), list(as_samples(NAME, feed, model.plan))
        for sample in samples:
            made.add_sample(sample)
        rows = {row for sample in samples for row in sample.row_hashes()}
        return ExampleCheck(made.probes, is_real and len(rows) >= ENOUGH_ROWS)
    context.caveat("The example does not fit the file's inputs, so the gate left it out.")
    return ExampleCheck()
