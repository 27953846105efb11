"""Tests advice before it is given.

An error never names a flag as its cure in its own text. It carries `Suggestion`s, and each is tried
here by running the stages again with those options, as the user would. Even the model is built
again, because a plugin may build it differently for other options.

A trial that fails may suggest something itself, as when a second line has to be accepted behind the
first. That is added, and the two are tried together. The first advice that works is the one shown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxport._support import context
from onnxport.building.inputs.syntax import parse_dynamic
from onnxport.errors import Mismatch, OnnxportError, Suggestion, brief
from onnxport.options import Options, flag_of

Trial = Callable[[Options, Suggestion], OnnxportError | None]
"""Runs all stages but the writing, and returns their error."""
Advice = Sequence[Suggestion]
"""Suggestions that are followed together. A later one builds on those before it."""

_MAX_TRIALS = 4
_MAX_COMBINED = 3


def add_tested_advice(error: OnnxportError, options: Options, trial: Trial) -> None:
    """Replace the error's suggestions with the wording of one that works, if any does."""
    waiting: list[Advice] = [[suggestion] for suggestion in error.suggestions]
    error.suggestions = ()
    tried: list[dict[str, Any]] = [{}]
    while waiting and len(tried) <= _MAX_TRIALS:
        advice = waiting.pop(0)
        if (changes := _changes(advice, options)) in tried:
            continue
        if len(tried) == 1:
            context.refusal(error)
        tried.append(changes)
        context.progress("Testing a possible cure")
        failure = _failure_with(changes, options, advice[-1], trial)
        if failure is None:
            # The advice goes last, since it ends in flags that are meant to be copied.
            error.fix = f"{error.fix}\n{_wording(advice, changes, options)}".strip()
            if isinstance(error, Mismatch):
                error.safe_dynamic = _ranges(advice, changes)
            return
        context.setback(f"That was no cure: {failure.message}")
        further = [more for more in failure.suggestions if _may_follow(advice, more)]
        waiting[:0] = [[*advice, more] for more in further[:1]]


def _failure_with(
    changes: dict[str, Any], options: Options, last: Suggestion, trial: Trial
) -> OnnxportError | None:
    # A context of its own keeps the trial's notices and steps out of the run.
    with context.recording(context.RunContext()):
        try:
            values = {**options._given, **changes, "report": None, "keep_failed": None}
            return trial(type(options)._parse(values), last)
        except OnnxportError as error:
            return error
        except Exception as error:  # Whatever happens in a trial, the run's own error is reported.
            return OnnxportError(brief(error))


def _may_follow(advice: Advice, more: Suggestion) -> bool:
    """Return whether a further suggestion may be added to advice that failed.

    A range that was measured as right and then fails is not narrowed again. Its wrong sizes are
    scattered, and narrowing would only go on until the probes miss them.
    """
    narrows_again = more.is_measured_range and any(step.is_measured_range for step in advice)
    return len(advice) < _MAX_COMBINED and not narrows_again


def _changes(advice: Advice, options: Options) -> dict[str, Any]:
    """Return the new value of each option that changes.

    A list is given whole, with the user's own items, since a flag replaces the list of a recipe.
    """
    values: dict[str, Any] = {}
    for suggestion in advice:
        for name, value in suggestion.options.items():
            before = values.get(name, getattr(options, name))
            if name == "dynamic":
                value = _dynamic(before, value, fixes_the_rest="static" in suggestion.options)
            elif name == "accept":
                value = list(dict.fromkeys([*before, *value]))
            values[name] = value
    return {name: value for name, value in values.items() if _is_change(name, value, options)}


def _is_change(name: str, value: Any, options: Options) -> bool:
    # Asking for the default opset is a change too, since it is then no longer raised.
    is_unset_opset = name == "opset" and name not in options.model_fields_set
    return is_unset_opset or value != getattr(options, name)


def _dynamic(before: Sequence[str], new: Sequence[str], fixes_the_rest: bool) -> list[str]:
    """Merge values of `--dynamic`. `--static` spares their axes, so drop those it is to fix."""
    wanted = {str(_axis_name(text)): text for text in new}
    kept = []
    for text in before:
        name = next((name for name in wanted if _frees(text, name)), None)
        if name is None:
            is_kept = not fixes_the_rest
        else:
            # A new range replaces an old one, but not the flag that gives the axis its name.
            is_kept = wanted[name] == name or parse_dynamic(text).axis != name
        if is_kept:
            kept.append(text)
    already_free = {name for name in wanted if any(_frees(text, name) for text in kept)}
    return kept + [text for text in new if text not in already_free and text not in kept]


def _axis_name(text: str) -> str | int:
    """Return the name of the axis that a `--dynamic` value is about, or else its position."""
    given = parse_dynamic(text)
    return given.name or given.axis


def _frees(text: str, name: str) -> bool:
    axis = _axis_name(text)
    if isinstance(axis, str):
        return name == axis
    # An axis that was freed without a name is named after its position.
    return name == "batch" if axis == 0 else name.endswith(f"_{axis}")


def _wording(advice: Advice, changes: dict[str, Any], options: Options) -> str:
    lines: list[str] = []
    unworded = dict(changes)
    # Where two suggestions set the same option, the later one has the last word.
    for suggestion in reversed(advice):
        own = {name: unworded.pop(name) for name in suggestion.options if name in unworded}
        if flags := _flags(own):
            lines.insert(0, f"{suggestion.wording} {flags}")
    if len(lines) > 1:
        lines.insert(0, "It takes all of the following.")
    if dropped := _dropped(changes, options):
        lines.insert(0, f"Leave out {dropped}")
    return "\n".join(lines)


def _dropped(changes: dict[str, Any], options: Options) -> str:
    """Return the user's own flags that would undo the advice, because repeated flags add up."""
    dynamic = changes.get("dynamic", options.dynamic)
    still_free = set(map(_axis_name, dynamic))
    freeing = [text for text in options.dynamic if _axis_name(text) not in still_free]
    return _flags({"dynamic": freeing, "outputs": options.outputs if "outputs" in changes else []})


def _flags(values: dict[str, Any]) -> str:
    words = []
    for name, value in values.items():
        if value is True:
            words.append(flag_of(name))
        elif name == "outputs":
            words += [f"--outputs {','.join(value)}"] if value else []
        else:
            items = value if isinstance(value, list) else [value]
            words += [f"{flag_of(name)} {item}" for item in items]
    return " ".join(words)


def _ranges(advice: Advice, changes: dict[str, Any]) -> list[str]:
    """Return the `--dynamic` values of the advice that limit an axis."""
    suggested = [text for step in advice for text in step.options.get("dynamic", ())]
    return [
        text
        for text in changes.get("dynamic", ())
        if text in suggested and parse_dynamic(text).limits
    ]
