"""Reads and writes the list of steps that a file records."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from . import settings
from .errors import BadModel, brief
from .step import Step
from .steps import KINDS

METADATA_KEY = "onnxport_steps"
FORMAT_VERSION = 1
ENTRY_POINTS = "onnxport_runner.steps"
_MAX_STEPS = 256


def to_text(steps: Sequence[Step]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "steps": [step.to_dict() for step in steps]})


def entries_of(text: str) -> list[Any]:
    try:
        document = json.loads(text)
        version, entries = document["format"], document.get("steps")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadModel(f"The file's steps are damaged: {brief(error)}. Export it again.") from error
    if version != FORMAT_VERSION:
        raise BadModel(
            f"The file's steps have format {ascii(version)[:20]}, and this runner reads format "
            f"{FORMAT_VERSION}. Upgrade onnxport-runner."
        )
    if not isinstance(entries, list) or len(entries) > _MAX_STEPS:
        raise BadModel(f"The file's steps are no list of up to {_MAX_STEPS}. Export it again.")
    return entries


def parse(entries: Sequence[Any]) -> list[Step]:
    return [parse_step(entry, number) for number, entry in enumerate(entries, 1)]


def parse_step(entry: Any, number: int) -> Step:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("kind"), str):
        raise BadModel(f"Step {number} has no kind.")
    given = dict(entry)
    name = given.pop("kind")
    kind = KINDS.get(name) or _installed_kind(name, number)
    try:
        return settings.build(kind, given)
    except ValueError as error:
        raise BadModel(f"Step {number} ({name}) {error}.") from error


def _installed_kind(name: str, number: int) -> Any:
    """A file can only name a kind. Its code comes from a package that the user has installed."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINTS, name=name):
        try:
            return entry_point.load()
        except Exception as error:
            raise BadModel(
                f"Step {number} ({name}) cannot be loaded from {entry_point.value}: {brief(error)}"
            ) from error
    raise BadModel(
        f"Step {number} has the unknown kind {ascii(name)[:80]}. Install the package that "
        "provides it, or upgrade onnxport-runner."
    )
