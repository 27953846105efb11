"""Lets the user of a file override some settings of its steps, by keyword or by flag."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from .errors import BadModel
from .step import HELP, Step, flag
from .steps import KINDS


def adjusted(steps: Sequence[Step], given: Mapping[str, Any]) -> list[Step]:
    """Return the steps with these settings. A value of None leaves a setting as it is."""
    given = {name: _plain(value) for name, value in given.items() if value is not None}
    known = [name for step in steps for name in _adjustable(type(step))]
    for name in given:
        if name not in known:
            near = "".join(f" Did you mean {flag(n)}?" for n in get_close_matches(name, known, 1))
            takes = f"It takes {', '.join(map(flag, known))}." if known else "Drop it."
            raise BadModel(f"{flag(name)} has no effect on this model.{near or f' {takes}'}")
    return [_with(step, given) for step in steps]


def _plain(value: Any) -> Any:
    """Return a tuple as a list, and NumPy's numbers and arrays as Python's."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _with(step: Step, given: Mapping[str, Any]) -> Step:
    own = {name: given[name] for name in _adjustable(type(step)) if name in given}
    try:
        return step.adjusted(own) if own else step
    except ValueError as error:
        flags = " or ".join(map(flag, own))
        raise BadModel(f"Change {flags}: with it, the step {step.kind} {error}.") from error


def add_flags(parser: argparse.ArgumentParser) -> list[str]:
    """Add a flag for each adjustable setting of the runner's own steps, and return their names."""
    group, added = parser.add_argument_group("settings, in place of the file's own"), list[str]()
    for kind in KINDS.values():
        if names := {n: text for n, text in _adjustable(kind).items() if n not in added}:
            annotations = get_type_hints(kind)
            for name, text in names.items():
                group.add_argument(flag(name), help=text, **_syntax(annotations[name]))
            added += names
    return added


def _adjustable(kind: type[Step]) -> dict[str, str]:
    return {field.name: field.metadata[HELP] for field in fields(kind) if HELP in field.metadata}


def _syntax(annotation: Any) -> dict[str, Any]:
    types = list(_types_in(annotation))
    if dict in types:
        return {"type": _from_json, "metavar": "JSON"}
    if bool in types:
        return {"action": argparse.BooleanOptionalAction}
    kind = next((kind for kind in (float, int) if kind in types), str)
    metavar = {float: "X", int: "N", str: "TEXT"}[kind]
    if list in types and kind in get_args(annotation) and get_origin(annotation) is not list:
        return {"type": kind, "metavar": metavar, "action": _OneOrList}
    return {"type": kind, "metavar": metavar, "action": "append" if list in types else "store"}


class _OneOrList(argparse.Action):
    """Stores the value of a flag that is given once, and a list if it is repeated."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if (before := getattr(namespace, self.dest)) is not None:
            value = [*before, value] if isinstance(before, list) else [before, value]
        setattr(namespace, self.dest, value)


def _types_in(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for inner in get_args(annotation):
        yield from _types_in(inner)


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError('it is not JSON like {"name": "value"}') from error
