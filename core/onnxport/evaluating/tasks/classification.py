"""Accuracy and macro F1, for any model that answers with a class."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxport._runner import data, errors, network, pipeline, step
from onnxport._runner.steps.answers import Classify
from onnxport._runner.steps.zero_shot import Hypothesize
from onnxport.errors import InputError
from onnxport.evaluating import arrays, classes, examples
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.spec import Array

_TOP, _MANY_CLASSES = 5, 20
_NO_CLASS = -1
_SCORES_TO_TELL = 64


class Choice(NamedTuple):
    truth: int
    answer: int
    is_in_top: bool


def read(path: Path, steps: pipeline.Pipeline | None, metadata: Mapping[str, Any]) -> Task[Any]:
    found = examples.examples_in(path, steps)
    are_folders = path.is_dir() and not examples.table_in(path)
    own = json.loads(file.read_text()) if (file := classes.names_beside(path)).is_file() else []
    return Classification(found, steps, classes.names_in(metadata), are_folders, own)


class Classification(Task[Choice]):
    metrics: Sequence[Metric] = (Metric("accuracy"), Metric("macro_f1"))

    def __init__(
        self,
        found: Sequence[Example],
        steps: pipeline.Pipeline | None,
        names: Sequence[str],
        are_folders: bool,
        own_names: Sequence[str] = (),
    ) -> None:
        """`names` are the model's for its classes, and `own_names` the data's for its indices."""
        self.examples, self._are_folders, self._own_names = found, are_folders, own_names
        self._labels = {_label_of(example) for example in found}
        count = len(self._labels)
        self.description = (
            f"{examples.counted(found, steps)} in {count:,} class{'es' * (count > 1)}"
        )
        last = steps.steps[-1] if steps else None
        self._last = last if isinstance(last, Classify) else Classify()
        self._names = list(self._last.labels or names)
        self._indices: dict[str, int] = {}
        self._notes: list[str] = []
        self._known: dict[Choice, Choice] = {}
        if steps and self._is_zero_shot(steps):
            self._names = sorted(self._labels)
            self.settings = {"candidate_labels": self._names}
            self._notes.append("Zero-shot: the data's labels are the candidates.")
        if len(self._names) > 1:
            self._match(len(self._names))

    def _is_zero_shot(self, steps: pipeline.Pipeline) -> bool:
        """Tell whether a model of entailment is given single texts with labels in words."""
        return (
            any(isinstance(one, Hypothesize) for one in steps.steps)
            and isinstance(self.examples[0].source, str)
            and len(self._labels) > 1
            and all(any(map(str.isalpha, label)) for label in self._labels)
            and not {*map(classes.folded, self._labels)} <= {*map(classes.folded, self._names)}
        )

    def _match(self, count: int) -> None:
        """Map the labels to classes. Without names, their number is known with the first answer."""
        if count == 1:
            self._names, count = self._yes_and_no(), 2
        are_numbers = not isinstance(self.examples[0].truth, str)
        self._indices = classes.through_names(self._labels, self._own_names, self._names, count)
        if not self._indices:
            self._indices, note = classes.matched(
                self._labels, self._names, count, self._are_folders, are_numbers
            )
            self._notes += filter(None, [note])
        if count >= _MANY_CLASSES:
            self.metrics = (Metric("accuracy"), Metric("top5_accuracy"), Metric("macro_f1"))

    def _yes_and_no(self) -> list[str]:
        """Return the two classes of a model with one score, which may name the second."""
        if len(self._labels) > 2:
            raise InputError(
                f"The model gives one score, which tells two classes apart, and the data has "
                f"{len(self._labels):,} labels: {classes.shown(sorted(self._labels))}.",
                "For more classes, export a score for each. A regression has no metric here.",
            )
        yes = [classes.folded(name) for name in self._names]
        others = [label for label in self._labels if classes.folded(label) not in yes]
        return [others[0], *self._names] if yes and len(others) == 1 < len(self._labels) else []

    def steps_for(self, steps: pipeline.Pipeline | None, calls: network.Network) -> list[step.Step]:
        are_arrays = steps is None or examples.are_arrays(self.examples)
        own = arrays.for_arrays(steps, calls) if are_arrays else super().steps_for(steps, calls)
        kept = [one for one in own if one.role != "answer"]
        threshold = self._last.threshold
        if len(kept) == len(own):
            run = pipeline.Pipeline(kept).inference
            if len(calls.outputs) > 1 and not getattr(run, "output", None):
                name = calls.outputs[0].name
                self._notes.append(f"The first output, {name}, is taken for the classes' scores.")
        if threshold is None and len(self._names) <= 2:
            threshold = self._threshold_of_one_score(kept, calls)
        return [*kept, _Counting(top=_TOP, threshold=threshold)]

    def _threshold_of_one_score(
        self, steps: list[step.Step], calls: network.Network
    ) -> float | None:
        """Return from which value on it means yes, or None if the model gives several scores."""
        picks = np.unique(np.linspace(0, len(self.examples) - 1, _SCORES_TO_TELL).astype(int))
        some, scores = (self.examples[n] for n in picks.tolist()), list[float]()
        for answer in self.answers(pipeline.Pipeline([*steps, _Counting()]), calls, some):
            if not isinstance(answer, errors.BadFile):
                if answer["classes"] > 1:
                    return None
                scores.append(answer["score"])
        if not scores:
            return None
        # In int8, a probability may come out a step beyond its ends.
        is_probability = min(scores) >= -0.01 and max(scores) <= 1.01
        kind, threshold = ("probability", 0.5) if is_probability else ("logit", 0.0)
        self._notes.append(
            f"One score is taken for a {kind}, which means yes from {threshold:g} on."
        )
        return threshold

    def outcome(self, example: Example, answer: data.Answer | None) -> Choice:
        if answer and not self._names and sum(size > 1 for size in answer["shape"]) > 1:
            raise InputError(
                f"The model gives the shape {list(answer['shape'])}, which is not a score for each "
                "class, and has no step that makes an answer of it.",
                "Export it with steps that end in a mask or boxes: onnxport.Model(steps=...).",
            )
        count = answer.get("classes", len(self._names)) if answer else None
        if count and not self._indices:
            self._match(count)
        elif count and len(self._names) not in (0, max(count, 2)):
            raise InputError(
                f"The model gives {count} scores, and has {len(self._names)} labels.",
                "Give --labels one name for each class.",
            )
        truth = self._indices.get(_label_of(example), _NO_CLASS)
        if answer is None:
            choice = Choice(truth, _NO_CLASS, False)
        elif count == 1:
            choice = Choice(truth, int(answer["index"] is not None), True)
        else:
            index = _NO_CLASS if answer["index"] is None else answer["index"]
            choice = Choice(truth, index, any(t["index"] == truth for t in answer["top"][:_TOP]))
        # Equal outcomes are one object, so each costs a list 8 bytes.
        return self._known.setdefault(choice, choice)

    def hits(self, outcomes: Sequence[Choice]) -> dict[str, Array]:
        truth, answer, is_in_top = _columns(outcomes)
        found = {"accuracy": (truth == answer) & (truth >= 0), "top5_accuracy": is_in_top > 0}
        return {metric.name: found[metric.name] for metric in self.metrics[:-1]}

    def figures(self, outcomes: Sequence[Choice], counts: Array) -> dict[str, float]:
        truth, answer, _ = _columns(outcomes)
        hits, total = self.hits(outcomes), counts.sum() or np.nan
        size = max(truth.max(initial=0), answer.max(initial=0)) + 2
        true, said, right = (
            np.bincount(column + 1, weights, size)[1:]
            for column, weights in (
                (truth, counts),
                (answer, counts),
                (truth, counts * hits["accuracy"]),
            )
        )
        # Only the data's classes count, so that a stray answer does not add a class that scores 0.
        scores = 2 * right[true > 0] / (true + said)[true > 0]
        found = {name: float(counts @ hit / total) for name, hit in hits.items()}
        return found | {"macro_f1": float(scores.mean()) if scores.size else np.nan}

    def by_class(self, outcomes: Sequence[Choice]) -> dict[str, tuple[float, int]]:
        truth, answer, _ = _columns(outcomes)
        true, right = (np.bincount(truth + 1, weights)[1:] for weights in (None, truth == answer))
        return {
            self._name_of(index): (float(right[index] / true[index]), int(true[index]))
            for index in np.flatnonzero(true).tolist()
        }

    def notes(self, outcomes: Sequence[Choice]) -> list[str]:
        return [*dict.fromkeys(self._notes), *filter(None, [self.doubt(outcomes)])]

    def doubt(self, outcomes: Sequence[Choice]) -> str:
        return self._other_order(outcomes) or self._guessing(outcomes)

    def _guessing(self, outcomes: Sequence[Choice]) -> str:
        """Warn if Cohen's kappa is under 0.1, which also holds where one class is most of all."""
        truth, answer, _ = _columns(outcomes)
        size = max(truth.max(initial=0), answer.max(initial=0)) + 2
        true, said = (np.bincount(column + 1, minlength=size)[1:] for column in (truth, answer))
        by_luck = true @ said / max(len(truth), 1)
        room = len(truth) - by_luck
        if room < 30 or self.hits(outcomes)["accuracy"].sum() - by_luck >= 0.1 * room:
            return ""
        return (
            "The model does little better than guessing. Check that the labels mean its classes, "
            "and that the inputs are prepared as in training."
        )

    def _other_order(self, outcomes: Sequence[Choice]) -> str:
        """Warn if the model tells the classes apart well, but under other labels."""
        truth, answer, _ = _columns(outcomes)
        pairs, counts = np.unique(np.stack([truth, answer], 1), axis=0, return_counts=True)
        taken: dict[int, int] = {}
        gain = -int((truth == answer).sum())
        for n in np.argsort(-counts, kind="stable").tolist():
            label, said = pairs[n].tolist()
            if counts[n] >= 3 and said >= 0 and label not in taken and said not in taken.values():
                taken[label], gain = said, gain + counts[n]
        if gain < max(0.3 * len(truth), 2 * len(truth) ** 0.5):
            return ""
        label, said = next(pair for pair in taken.items() if pair[0] != pair[1])
        return (
            f"The labels may be in another order than the model's classes: it mostly answers "
            f"{self._name_of(said)} for {self._name_of(label)}. If so, give --labels."
        )

    def _name_of(self, index: int) -> str:
        if index == _NO_CLASS:
            return "no class"
        if not self._names:
            return next((name for name, n in self._indices.items() if n == index), str(index))
        name = self._names[index]
        return f"{name} ({index})" if self._names.count(name) > 1 else name

    def in_words(self, outcome: Choice) -> str:
        return self._name_of(outcome.answer)

    def truth_in_words(self, example: Example) -> str:
        return self._name_of(self._indices[_label_of(example)])

    def quality(self, outcome: Choice) -> float:
        return float(outcome.answer == outcome.truth != _NO_CLASS)


@remembering
def _columns(outcomes: Sequence[Choice]) -> Array:
    return np.fromiter(outcomes, np.dtype((np.int32, 3)), len(outcomes)).T


def _label_of(example: Example) -> str:
    if isinstance(example.truth, list | dict) or not (label := classes.as_label(example.truth)):
        raise InputError(f"{example.name} does not have one label.", "Give it one, or remove it.")
    return label


@dataclass(frozen=True, kw_only=True)
class _Counting(Classify):
    """Answers with the best classes, and with the number of all."""

    def apply(self, data: data.Data) -> None:
        super().apply(data)
        data.marks.update(classes=data.values.size, shape=data.values.shape)
