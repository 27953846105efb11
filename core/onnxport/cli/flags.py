"""Turns an options class into typer parameters, and a command line into one that typer parses."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, get_origin

import typer

from onnxport.options import Options, flag_of, style_of

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def flags_of(options: type[Options], name: str) -> list[str]:
    """Return every spelling of a field's flag."""
    short = ["-o"] if name == "output" else []
    aliases = [flag.replace("_", "-") for flag, field in options.aliases.items() if field == name]
    return [*short, flag_of(name), *aliases]


def parameters(options: type[Options]) -> list[inspect.Parameter]:
    """Return a typer parameter for each field. Values stay text, for pydantic to validate."""
    return [_parameter(options, name) for name in options.model_fields]


def _parameter(options: type[Options], name: str) -> inspect.Parameter:
    annotation, flags = options.model_fields[name].annotation, flags_of(options, name)
    kind: Any = list[str] | None if get_origin(annotation) is list else str | None
    if style_of(options, name) == "positional":
        default = typer.Argument(None, metavar=name.upper())
    elif annotation is bool:
        kind = bool | None
        default = typer.Option(None, *(f"{flag}/{negated(flag)}" for flag in flags))
    else:
        default = typer.Option(None, *flags)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def negated(flag: str) -> str:
    return f"--no-{flag[2:]}"


def values_of(arguments: Sequence[str], flag: str) -> list[str]:
    """Return the values of one flag, read before the other flags are known."""
    words = []
    for word in arguments:
        words += word.split("=", 1) if word.startswith("--") else [word]
    return [value for word, value in pairwise(words) if word == flag]


def rewritten(arguments: Sequence[str], options: type[Options]) -> list[str]:
    """Rewrite the forms that argparse scripts accept and typer does not.

    `--batch_size` becomes `--batch-size`, `--shape 1 3` becomes `--shape=1 --shape=3`, and
    `--multigpu False` becomes `--no-multigpu`.
    """
    fields = {flag: name for name in options.model_fields for flag in flags_of(options, name)}
    pending, line = list(arguments), []
    while pending:
        word = pending.pop(0)
        if not word.startswith("--"):
            line.append(word)
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        values = [value] if equals else []
        name = fields.get(flag)
        if name and options.model_fields[name].annotation is bool:
            if not values and pending and pending[0].lower() in _BOOLEANS:
                values = [pending.pop(0)]
            if values and values[0].lower() in _BOOLEANS:
                line.append(flag if _BOOLEANS[values[0].lower()] else negated(flag))
                continue
        elif name and (style := style_of(options, name)):
            # Even the rest of a line ends at a flag, so that a suggested flag can be appended.
            next_flag = r"--?[A-Za-z]" if style == "many" else r"--[A-Za-z]|-[oqv]$"
            while pending and not re.match(next_flag, pending[0]):
                values.append(pending.pop(0))
            if not values and style == "rest":
                continue
        line += [f"{flag}={value}" for value in values] or [flag]
    return line
