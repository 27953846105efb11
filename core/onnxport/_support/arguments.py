"""Parses the KEY=VALUE arguments that users give for a model's class."""

from __future__ import annotations

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onnxport.errors import InputError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[Tt]rue|[Ff]alse", re.ASCII)


def parse_assignments(pairs: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is a Python or JSON literal, or else text."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{pair!r} is not KEY=VALUE.", "Write it like num_classes=10.")
        values[key.strip()] = _literal(text.strip())
    return values


def _literal(text: str) -> Any:
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def unquote_numbers(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `"10"` into `10` for each parameter whose annotation or default is numeric."""
    try:
        parameters = dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        parameters = {}
    return {
        name: _unquoted(value) if name in parameters and _is_numeric(parameters[name]) else value
        for name, value in arguments.items()
    }


def _is_numeric(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is not parameter.empty:
        words = set(re.findall(r"\w+", str(parameter.annotation)))
        return bool(words & {"int", "float", "bool"}) and "str" not in words
    default = parameter.default
    first = next(iter(default), None) if isinstance(default, list | tuple) else default
    return isinstance(first, int | float)


def _unquoted(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unquoted, value))
    is_number = isinstance(value, str) and _NUMBER.fullmatch(value.strip())
    return _literal(value.strip()) if is_number else value
