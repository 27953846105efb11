"""Holds an end-to-end file to the runner's steps around its verified network.

An answer is a blunt test of resizing, so the resized images are compared by themselves, from a
copy that shows them. Where they are one level off, the steps go on from the file's own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxport._runner import adjusting, data, errors, network, pipeline
from onnxport._runner.batching import ROUNDING
from onnxport._runner.steps.detection import Boxes
from onnxport._runner.steps.end_to_end import RunDetector
from onnxport._runner.steps.images import Resizing
from onnxport._support import context
from onnxport.answers import boxes
from onnxport.answers.distance import Ties, differences
from onnxport.answers.generated import picture
from onnxport.end_to_end import wrapping
from onnxport.end_to_end.lowering import resized_name
from onnxport.errors import VerificationError
from onnxport.graph import store
from onnxport.graph.packing import ModelFile
from onnxport.result import WholeCheck
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.spec import Array

_GENERATED = (
    *((5, 97, 131), (2, 240, 157), (3, 64, 64), (4, 17, 23), (1, 1, 1)),
    *((1, 3, 200), (1, 150, 2), (1, 501, 768), (1, 1083, 1921)),
)
"""Batch, height and width. They shrink, grow and pad each way, and some round at an exact half."""
_MOST_SAMPLES = 4
_LOW_CANDIDATES = 60
_FAINT_NOISE = (1e-9, 1e-7, 1e-5)

Settings = Mapping[str, Any]


class WrongAsAWhole(VerificationError):
    """The network is right, and the file around it is not."""


class MixesRows(WrongAsAWhole):
    """The network's outputs for an image depend on the others in its batch."""


@dataclass(frozen=True)
class Case:
    label: str
    images: Array


def cases_for(
    steps: pipeline.Pipeline, files: Mapping[Path, str], typical: Sequence[int]
) -> list[Case]:
    """Return batches of samples and of generated images. `typical` is a size of the network."""
    cases, decoder = list[Case](), steps.steps[0]
    for number in np.unique(
        np.linspace(0, len(files) - 1, min(_MOST_SAMPLES, len(files)), dtype=int)
    ):
        file, label = list(files.items())[number]
        decoder.apply(decoded := data.Data(file))
        image = decoded.values[0]
        others = [] if cases else [image * 0, image[::-1, ::-1]]
        cases.append(Case(label, np.stack([image, *others])))
    channels = 1 if decoder.to_dict()["color"] == "grey" else 3
    for count, height, width in (*_GENERATED, (2, *typical)):
        images = np.stack([picture(height, width, seed)[..., :channels] for seed in range(count)])
        images[1:2] = 255 * (count % 2) if count > 2 else images[1:2]
        cases.append(Case(f"generated images of {height} x {width}", images))
    return [*cases, Case("a blank image", np.zeros((1, *typical, channels), np.uint8))]


@dataclass(eq=False)
class _Trial:
    """A case that the network takes, with the runner's state for each image after the network."""

    case: Case
    states: list[data.Data]


@dataclass
class WholeFileCheck:
    whole: ModelFile
    inner: Path
    """The verified network."""
    steps: pipeline.Pipeline
    calls: network.Network
    in_turns: bool
    noise: float
    """How far the network's outputs were seen to be from the model's."""
    cases: Sequence[Case]

    @cached_property
    def _graph(self) -> onnx.ModelProto:
        return self.whole.graph()

    def run(self, runtime: Runtime, target: str = "") -> WholeCheck:
        """Raise `WrongAsAWhole` unless the file gives the steps' answers in this runtime.

        Run it without a `target` first. That leaves only the `cases` that the network takes.
        """
        context.progress(f"Checking the end-to-end file in {runtime.description}")
        prepared, levels = self._resized_images(runtime, target)
        with active(runtime, self.inner):
            calls = self.steps.inference.adapted(replace(self.calls, infer=runtime.infer))
            pairs = zip(self.cases, prepared, strict=True)
            outcomes = [self._trial(case, states, calls) for case, states in pairs]
        if not (trials := list(filter(None, outcomes))):
            raise WrongAsAWhole("the network takes none of the images that it is checked on")
        if target and None in outcomes:
            raise WrongAsAWhole(f"the network fails on {self.cases[outcomes.index(None)].label}")
        variants = [(t, s) for n, t in enumerate(trials) for s in self._other_settings(t, n)]
        with _loaded(runtime, self.whole.path):
            found = sum(self._compare(runtime, trial, {}) for trial in trials)
            if not target:
                found += sum(self._compare(runtime, *variant) for variant in variants)
                for case, outcome in zip(self.cases, outcomes, strict=True):
                    if outcome is None:
                        _require_refusal(runtime, case)
                self.cases = [trial.case for trial in trials]
        if target and variants:
            # Most runtimes take an optional input for a constant.
            with _loaded(runtime, self._saved(wrapping.requiring_all_inputs(self._graph))):
                found += sum(self._compare(runtime, *variant) for variant in variants)
        images = sum(len(trial.states) for trial in trials)
        return WholeCheck(runtime.description, images, found if variants else None, levels, target)

    def require_loading(self, runtime: Runtime) -> None:
        """Check that the file loads, on a target that cannot run it here."""
        with _loaded(runtime, self.whole.path):
            pass

    def _saved(self, model: onnx.ModelProto) -> Path:
        return store.save(model, self.whole.graph_path.with_name("end_to_end_copy.onnx"))

    def _resized_images(self, runtime: Runtime, target: str) -> tuple[list[list[data.Data]], int]:
        """Prepare each image from the file's own resizing. Return how far that is off, too."""
        positions = [n for n, step in enumerate(self.steps.steps) if isinstance(step, Resizing)]
        outputs: list[Sequence[Array]] = [[] for _ in self.cases]
        if names := list(map(resized_name, positions)):
            # A target may compile the start of a graph otherwise if the rest is gone.
            with _loaded(runtime, self._saved(wrapping.showing(self._graph, names, not target))):
                outputs = [_infer(runtime, c, [c.images])[: len(names)] for c in self.cases]
        prepared, levels = [], [0]
        for case, arrays in zip(self.cases, outputs, strict=True):
            own = dict(zip(positions, arrays, strict=True))
            prepared.append([self._prepared(case, n, own, levels) for n in range(len(case.images))])
        return prepared, max(levels)

    def _prepared(
        self, case: Case, number: int, own: Mapping[int, Array], levels: list[int]
    ) -> data.Data:
        def watch(position: int, state: data.Data) -> None:
            if position not in own:
                return
            got = own[position][number * len(state.values) :][: len(state.values)]
            where = f"on {case.label}, its {self.steps.name_of(position)}"
            if got.shape != state.values.shape:
                shapes = f"{list(got.shape[1:])}, not {list(state.values.shape[1:])}"
                raise WrongAsAWhole(f"{where} gives the shape {shapes}")
            levels.append(int(np.abs(got.astype(np.int16) - state.values).max()))
            if levels[-1] > 1:
                raise WrongAsAWhole(f"{where} is off by up to {levels[-1]} grey levels")
            state.values = got

        image = case.images[number]
        return self.steps.prepare(image if image.shape[2] == 3 else image[..., 0], watch)

    def _trial(self, case: Case, states: list[data.Data], calls: network.Network) -> _Trial | None:
        """Run the network on the rows that the file gives it. None if it takes no such size."""
        rows = [state.values for state in states]
        try:
            if self.in_turns:
                results = [calls([own]) for own in rows]
            else:
                calls.require_fit([batch := np.concatenate(rows)])
                outputs = calls.infer([network.cast(batch, calls.inputs[0])])
                results = [_of_image(outputs, n, len(rows)) for n in range(len(rows))]
                if len(rows) > 1 and not all(map(_is_close, results[0], calls(rows[:1]))):
                    raise MixesRows("the network's answer to an image depends on its batch")
        except (errors.DoesNotFit, InferenceFailed):
            return None
        for state, outputs in zip(states, results, strict=True):
            names = [tensor.name for tensor in calls.outputs]
            state.outputs = dict(zip(names, outputs, strict=True))
            state.values = outputs[self.steps.inference.output]
        return _Trial(case, states)

    def _other_settings(self, trial: _Trial, number: int) -> list[Settings]:
        """Choose a threshold that leaves many boxes, those of only some images, or none."""
        *before, last = self.steps.steps
        if not isinstance(last, Boxes):
            return []
        plain = replace(last, threshold=0, iou=None, max_boxes=_LOW_CANDIDATES, masks_output=None)
        steps = pipeline.Pipeline([*before, plain])
        each = [
            [b["score"] for b in steps.finish(replace(s))["boxes"]] or [0] for s in trial.states
        ]
        scores = max(each, key=min)
        low = _in_widest_gap(scores[len(scores) // 2 :]) if len(scores) == _LOW_CANDIDATES else 0.0
        many = (
            {"iou": 0.3, "max_boxes": _LOW_CANDIDATES},
            {"iou": 0.85, "max_boxes": 7},
            {"iou": 1.0, "max_boxes": _LOW_CANDIDATES},
        )
        settings: list[Settings] = [{"threshold": min(low, 1.0), **many[number % len(many)]}]
        if number < 2:
            best = _in_widest_gap([max(own) for own in each]) if len(each) > 1 else 1.0
            settings.append({"threshold": min(best, 1.0), "max_boxes": _LOW_CANDIDATES})
        return settings

    def _compare(self, runtime: Runtime, trial: _Trial, settings: Settings) -> int:
        """Compare the answers to one batch, and return how many boxes they have."""
        steps = pipeline.Pipeline(adjusting.adjusted(self.steps.steps, settings))
        outer, case, count = wrapping.outer_steps(steps), trial.case, len(trial.states)
        feed, found = [case.images], 0
        if settings and isinstance(outer.inference, RunDetector):
            feed += outer.inference.inputs_by_name().values()
        outputs, names = _infer(runtime, case, feed), [v.name for v in self._graph.graph.output]
        for number, state in enumerate(trial.states):
            own = dict(zip(names, _of_image(outputs, number, count), strict=True))
            try:
                wanted = steps.finish(finished := replace(state))
                if "boxes" in wanted:
                    got = outer.finish(data.Data(None, outputs=own))
                    ties = Ties(steps, state, self.noise)
                    problem = _out_of_order(own) or self._unlike_boxes(got, wanted, ties)
                else:
                    problem = _unlike_arrays(own, wanted.get("outputs"), finished.values)
            except errors.BadFile as error:
                problem = str(error)
            if problem:
                given = f" with {dict(settings)}" if settings else ""
                where = f"{case.label} (image {number + 1} of {count}){given}"
                raise WrongAsAWhole(f"on {where}, {problem}")
            found += len(wanted.get("boxes", ()))
        return found

    def _unlike_boxes(self, got: data.Answer, wanted: data.Answer, ties: Ties) -> str:
        if not differences(got, wanted):
            return ""
        # The network's own noise would drown the low scores, and hide which of them are tied.
        for noise in (*(n for n in _FAINT_NOISE if n < self.noise), self.noise):
            # The steps' answer goes first, as the one that the noise moves.
            if not replace(ties, noise=noise).unexplained(wanted, got):
                return ""
        return boxes.in_words(got["boxes"], wanted["boxes"], boxes.Closeness(), "the runner")


def _out_of_order(own: Mapping[str, Array]) -> str:
    """Check what the answer does not show: the order of the rows, and the padding after them."""
    (count,) = own["counts"]
    if (np.diff(own["scores"][0, :count]) > 0).any():
        return "its best boxes are not first"
    filled = (name for name in own if name != "counts" and own[name][0, count:].any())
    return next((f"its {name} have more than zeros after the detections" for name in filled), "")


def _unlike_arrays(
    own: Mapping[str, Array], outputs: Mapping[str, Array] | None, row: Array
) -> str:
    """Compare with the network's `outputs`, or else with the `row` that the answer is made of."""
    wanted = outputs or dict.fromkeys(own, row.reshape(1, -1))
    wrong = (name for name in wanted if name not in own or not _is_close(own[name], wanted[name]))
    return next((f"its {name} are not those of the steps" for name in wrong), "")


@contextmanager
def _loaded(runtime: Runtime, path: Path) -> Iterator[None]:
    try:
        with active(runtime, path):
            yield
    except CannotLoad as error:
        raise WrongAsAWhole(f"it does not load: {error.message}") from error


def _infer(runtime: Runtime, case: Case, feed: Sequence[Array]) -> list[Array]:
    try:
        return runtime.infer(feed)
    except InferenceFailed as error:
        raise WrongAsAWhole(f"it fails on {case.label}: {error}") from error


def _require_refusal(runtime: Runtime, case: Case) -> None:
    try:
        runtime.infer([case.images])
    except InferenceFailed:
        return
    raise WrongAsAWhole(f"it answers {case.label}, for which the network is not verified")


def _of_image(outputs: Sequence[Array], number: int, count: int) -> list[Array]:
    if any(not output.ndim or len(output) % count for output in outputs):
        raise MixesRows("an output has no row for each image")
    return [np.split(output, count)[number] for output in outputs]


def _is_close(one: Array, other: Array) -> bool:
    limit = ROUNDING * float(np.abs(other[np.isfinite(other)]).max(initial=0))
    return one.shape == other.shape and np.allclose(one, other, 0, limit, equal_nan=True)


def _in_widest_gap(scores: Sequence[float]) -> float:
    ordered = np.sort(scores)
    widest = int(np.diff(ordered).argmax())
    return float(ordered[widest : widest + 2].mean())
