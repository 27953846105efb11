"""Holds the settings of a step to the annotations of its class. Anyone can edit a file."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

_WORDS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


@dataclass(frozen=True)
class Between:
    low: float
    high: float


def build(kind: Any, settings: Mapping[str, Any]) -> Any:
    """Raises ValueError with the end of a sentence about the step."""
    annotations, declared = _annotations(kind), fields(kind)
    for name in sorted(settings.keys() - {field.name for field in declared}):
        raise ValueError(f"has the unknown setting {name!a}")
    for field in declared:
        if field.name in settings:
            _require(field.name, settings[field.name], annotations[field.name])
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"lacks the setting {field.name}")
    return kind(**settings)


def replaced(step: Any, settings: Mapping[str, Any]) -> Any:
    """Return the step with other settings. Raises ValueError as `build` does."""
    annotations = _annotations(step.__class__)
    for name, value in settings.items():
        _require(name, value, annotations[name])
    return replace(step, **settings)


@cache
def _annotations(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _require(name: str, value: Any, annotation: Any) -> None:
    if wanted := _unmet(value, annotation):
        raise ValueError(f"has {name} {ascii(value)[:60]}, where it takes {wanted}")


def _unmet(value: Any, annotation: Any) -> str | None:
    """What the value should have been, or None if it is that."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner, limits = arguments
        if wanted := _unmet(value, inner):
            return wanted
        return None if limits.low <= value <= limits.high else f"{limits.low:g} to {limits.high:g}"
    if origin is Literal:
        return None if value in arguments else f"one of {', '.join(map(str, arguments))}"
    if origin in (Union, UnionType):
        each = [_unmet(value, argument) for argument in arguments]
        return " or ".join(map(str, each)) if all(each) else None
    if origin is list and isinstance(value, list):
        return next(filter(None, (_unmet(item, arguments[0]) for item in value)), None)
    if origin is dict and isinstance(value, dict):
        return next(filter(None, (_unmet(item, arguments[1]) for item in value.values())), None)
    expected = origin or annotation
    if expected is float:
        fits = type(value) in (int, float) and abs(value) <= sys.float_info.max
    else:
        fits = expected not in _WORDS or type(value) is expected
    return None if fits else _WORDS[expected]
