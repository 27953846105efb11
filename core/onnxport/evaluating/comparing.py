"""Lets several models answer the same examples in turns, and compares each with the first."""

from __future__ import annotations

import heapq
import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxport._runner import errors, network, pipeline
from onnxport._runner.drawing import drawn_answer
from onnxport._runner.state import on_first_calls
from onnxport._support import context
from onnxport.errors import InputError
from onnxport.evaluating import classes, measuring, reading
from onnxport.evaluating.evaluation import Change, ClassChange, Evaluation, FileScore
from onnxport.evaluating.models import Model
from onnxport.evaluating.task import Example, Metric, Task
from onnxport.spec import Array

_SECONDS_PER_TURN = 0.25
_LONGEST_TURN = 256
_FAILURES_TO_STOP = 32
_FAR_BEHIND = 0.15
_CLASSES_SHOWN, _CHANGES_SHOWN = 10, 24
_PICTURE_SIDE, _LONGEST_TEXT = 360, 300
_DRAWN = {"boxes", "mask", "polygons"}


def compare(models: Sequence[Model], data: Path) -> Evaluation:
    """Measure each on the data. Its notices go to the run's context."""
    context.progress("Reading the data")
    tasks = _tasks(models, data)
    entries = [_Entry(*pair) for pair in zip(models, tasks, strict=True)]
    _take_turns(entries)
    context.progress("Computing the intervals")
    first = tasks[0]
    is_drawn = measuring.drawn_among(first, range(len(first.examples)))
    names = [m.name for m in first.metrics if all(m in task.metrics for task in tasks)]
    figures = [measuring.Resampled(entry.task, is_drawn, entry.outcomes) for entry in entries]
    scores = [entry.score(own, names) for entry, own in zip(entries, figures, strict=True)]
    for n, entry in enumerate(entries[1:], 1):
        differences = figures[n].less(figures[0])
        scores[n] = replace(
            _with_changes(scores[n], entries[0], entry),
            differences={name: found.value for name, found in differences.items()},
            difference_intervals={name: (d.low, d.high) for name, d in differences.items()},
        )
    _notice_misfits(models, scores, first.metrics[0])
    notes = [entry.notes() for entry in entries]
    for entry, own in zip(entries, notes, strict=True):
        for note in own:
            is_shared = all(note in others for others in notes)
            context.notice(note if is_shared else f"{entry.model.name}: {note}")
    return Evaluation(str(data), first.description, len(first.examples), names[0], scores)


def _notice_misfits(models: Sequence[Model], scores: Sequence[FileScore], metric: Metric) -> None:
    """Warn of a file that is far behind the one whose steps it takes: shapes do not tell all."""
    values = {score.name: score.metrics[metric.name] for score in scores}
    for one in (one for one in models if one.lender and metric.span):
        loss = (values[one.lender] - values[one.name]) * (-1 if metric.lower_is_better else 1)
        if loss > _FAR_BEHIND * metric.span:
            context.notice(
                f"{one.name} is far behind {one.lender}. Check that it expects its inputs "
                "prepared in the same way, and has its classes in the same order."
            )


def _tasks(models: Sequence[Model], data: Path) -> list[Task[Any]]:
    """Read the data once for each set of steps and labels, since those say what a label means."""
    keys = [(one.steps and one.steps.steps, classes.names_in(one.metadata)) for one in models]
    tasks: list[Task[Any]] = []
    for n, one in enumerate(models):
        if (alike := keys.index(keys[n])) < n:
            tasks.append(tasks[alike])
            continue
        try:
            tasks.append(task := reading.read_task(data, one.steps, one.metadata))
        except InputError as error:
            error.message = f"For {one.name}: {error.message}" if n else error.message
            raise
        own, first = (task.examples, tasks[0].examples)
        if n and (
            task.metrics[0] != tasks[0].metrics[0]
            or len(own) != len(first)
            or any(a.name != b.name for a, b in zip(own, first, strict=True))
        ):
            raise InputError(
                f"{models[0].name} is scored by {tasks[0].metrics[0].name} on "
                f"{tasks[0].description}, and {one.name} by {task.metrics[0].name} on "
                f"{task.description}.",
                "Evaluate each by itself.",
            )
    return tasks


class _Entry:
    """One model's way through the examples."""

    def __init__(self, model: Model, task: Task[Any]) -> None:
        self.model, self.task, self.outcomes = model, task, list[Any]()
        self._turns, self._failures, self._cut, self._first_failure = 0, 0, 0, ""
        self._timed, self._total_seconds, self._network_seconds = 0, 0.0, 0.0
        self._calls = on_first_calls(replace(model.calls, infer=self._infer))
        self._steps = pipeline.Pipeline(task.steps_for(model.steps, self._calls))
        # One stream serves all turns, since the runner tests the first batch of each stream.
        self._answers = task.answers(self._steps, self._calls, iter(task.examples))

    def _infer(self, feed: Sequence[Array]) -> Sequence[Array]:
        started = time.perf_counter()
        try:
            return self.model.calls.infer(feed)
        finally:
            self._network_seconds += (ended := time.perf_counter()) - started
            if self.model.reset:
                self.model.reset()
                self._total_seconds -= time.perf_counter() - ended

    def answer(self, start: int, end: int) -> None:
        self._turns += 1
        if self._turns == 2:  # The first has warmed the runtime up.
            self._timed, self._total_seconds, self._network_seconds = 0, 0.0, 0.0
        for example in (self.task.examples[n] for n in range(start, end)):
            started = time.perf_counter()
            answer = next(self._answers)
            self._total_seconds += time.perf_counter() - started
            self.outcomes.append(measuring.outcome_of(self.task, example, answer))
            if isinstance(answer, errors.BadFile):
                self._failures += 1
                self._first_failure = self._first_failure or f"{example.name}: {answer}"
            else:
                self._cut += bool(answer.get("truncated"))
        self._timed += end - start
        if self._failures == end >= min(_FAILURES_TO_STOP, len(self.task.examples)):
            raise InputError(f"{self.model.name} answers no input. {self._first_failure}")

    def score(self, figures: measuring.Resampled, names: Sequence[str]) -> FileScore:
        found = figures.estimates()
        # Generation calls the session itself, and is little but the network.
        generates = self._steps.inference.kind == "generate"
        seconds = self._total_seconds if generates else self._network_seconds, self._total_seconds
        return FileScore(
            self.model.name,
            {name: found[name].value for name in names},
            {name: (found[name].low, found[name].high) for name in names},
            self.model.size_bytes,
            1000 * seconds[0] / self._timed,
            1000 * seconds[1] / self._timed,
            self._failures,
        )

    def notes(self) -> list[str]:
        count = f"of the {len(self.outcomes):,} inputs"
        failed = f"{self._failures:,} {count} got no answer and count as wrong, such as "
        cut = f"{self._cut:,} {count} were cut to the length that the model takes."
        own = [failed + self._first_failure] * bool(self._failures) + [cut] * bool(self._cut)
        return [*self.task.notes(self.outcomes), *own]

    def picture(self, example: Example) -> bytes | None:
        """Draw the input with any boxes or mask, as found at the file's own settings."""
        steps = self.model.steps
        if not steps or steps.takes_text:
            return None
        try:
            data = steps.prepare(example.source)
            if steps.steps[-1].kind not in ("classify", "embedding", "detokenize", "decode_text"):
                steps.infer(data, self._calls)
                data.answer = {k: v for k, v in steps.finish(data).items() if k in _DRAWN}
            with steps.blaming(0):
                image = drawn_answer(steps, data)
        except errors.RunnerError:
            return None
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        image.convert("RGB").save(saved := io.BytesIO(), "JPEG", quality=85)
        return saved.getvalue()


def _take_turns(entries: Sequence[_Entry]) -> None:
    """Give each a few examples at a time, so that a busy moment does not fall on one of them."""
    count, start, groups = len(entries[0].task.examples), 0, 1
    group = max(max(entry.task.group_size, _batch_of(entry.model.calls)) for entry in entries)
    while start < count:
        context.progress(context.Advance.of("Evaluating", start, count))
        end, started = min(start + groups * group, count), time.perf_counter()
        for entry in entries:
            entry.answer(start, end)
        is_short = time.perf_counter() - started < _SECONDS_PER_TURN * len(entries) / 2
        start, groups = end, min(2 * groups, _LONGEST_TURN) if is_short else groups


def _batch_of(calls: network.Network) -> int:
    """Return the size of a fixed batch, which only as many examples fill."""
    shape = calls.inputs[0].shape
    return calls.filled(1) if shape and calls.outputs[0].shape[:1] == shape[:1] else 1


def _with_changes(score: FileScore, first: _Entry, own: _Entry) -> FileScore:
    before, after = first.task.by_class(first.outcomes), own.task.by_class(own.outcomes)
    lost = [
        ClassChange(name, count, value, after[name][0])
        for name, (value, count) in before.items()
        if name in after and after[name][0] < value
    ]
    lost.sort(key=lambda one: (one.value - one.first, -one.examples))
    counts = {True: 0, False: 0}

    def changed() -> Iterator[tuple[float, int]]:
        for n, (old, new) in enumerate(zip(first.outcomes, own.outcomes, strict=True)):
            gain = own.task.quality(new) - first.task.quality(old)
            if abs(gain) > 1e-4:  # Less is the rounding of float32.
                counts[gain > 0] += 1
            if abs(gain) > 1e-4 or first.task.in_words(old) != own.task.in_words(new):
                yield gain, n

    changes = [_change(n, first, own) for _, n in heapq.nsmallest(_CHANGES_SHOWN, changed())]
    return replace(
        score,
        better=counts[True],
        worse=counts[False],
        classes=lost[:_CLASSES_SHOWN],
        changes=changes,
    )


def _change(position: int, first: _Entry, own: _Entry) -> Change:
    example = first.task.examples[position]
    texts = example.source if isinstance(example.source, tuple) else (example.source,)
    return Change(
        example.name,
        first.task.truth_in_words(example),
        first.task.in_words(first.outcomes[position]),
        own.task.in_words(own.outcomes[position]),
        " | ".join(text[:_LONGEST_TEXT] for text in texts if isinstance(text, str)),
        list(dict.fromkeys(filter(None, (first.picture(example), own.picture(example))))),
    )
