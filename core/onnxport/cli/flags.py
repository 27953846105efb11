"""Turns an options class into typer parameters, and a command line into one that typer parses."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

import typer

from onnxport.options import Options, flag_of, style_of

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def flags_of(options: type[Options], name: str) -> list[str]:
    aliases = [flag.replace("_", "-") for flag, field in options.aliases.items() if field == name]
    return [*(["-o"] if name == "output" else []), flag_of(name), *aliases]


def parameters(options: type[Options], hidden: Sequence[str] = ()) -> list[inspect.Parameter]:
    """Typer only splits the line. Values stay text, or None, for pydantic to check."""
    names = sorted(options.model_fields, key=lambda name: name in Options.model_fields)
    return [_parameter(options, name, name in hidden) for name in names]


def _parameter(options: type[Options], name: str, hidden: bool) -> inspect.Parameter:
    field = options.model_fields[name]
    text = field.description or getattr(Options.model_fields.get(name), "description", "") or ""
    flags = flags_of(options, name)
    kind: Any = list[str] | None if get_origin(field.annotation) is list else str | None
    if field.is_required():
        text += " Required."
    elif field.default not in (None, False, [], "") and field.default_factory is None:
        text += f" Default: {'on' if field.default is True else field.default}."
    if style_of(options, name) == "positional":
        default = typer.Argument(None, help=text, metavar=name.upper())
    elif field.annotation is bool:
        kind = bool | None
        pairs = [f"{flag}/--no-{flag[2:]}" for flag in flags]
        default = typer.Option(None, *pairs, help=text, show_default=False, hidden=hidden)
    else:
        default = typer.Option(
            None, *flags, help=text, metavar=_metavar(options, name), hidden=hidden
        )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _metavar(options: type[Options], name: str) -> str:
    annotation = options.model_fields[name].annotation
    if get_origin(annotation) is Literal:
        return "|".join(map(str, get_args(annotation)))
    words = {"Path": "PATH", "int": "N", "float": "X"}
    word = next((word for kind, word in words.items() if kind in str(annotation)), "TEXT")
    return f"{word}..." if style_of(options, name) else word


def values_of(arguments: Sequence[str], flag: str) -> list[str]:
    """The values of one flag, read before the other flags are known."""
    words = [
        part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return [words[index + 1] for index, word in enumerate(words[:-1]) if word == flag]


def rewritten(arguments: Sequence[str], options: type[Options]) -> list[str]:
    """Spell out underscores, many-valued flags, the rest of the line and booleans with a value."""
    fields = {flag: name for name in options.model_fields for flag in flags_of(options, name)}
    pending, line = list(arguments), []
    while pending:
        word = pending.pop(0)
        if not word.startswith("--"):
            line.append(word)
            continue
        flag, equals, value = word.partition("=")
        flag, values = flag.replace("_", "-"), [value] if equals else []
        name = fields.get(flag)
        if name and options.model_fields[name].annotation is bool:
            if not values and pending and pending[0].lower() in _BOOLEANS:
                values = [pending.pop(0)]
            if not values or values[0].lower() in _BOOLEANS:
                line.append(
                    flag if not values or _BOOLEANS[values[0].lower()] else f"--no-{flag[2:]}"
                )
                continue
        elif name and (style := style_of(options, name)):
            # Even the rest of a line ends at a flag, so that a suggested flag can be appended.
            ending = r"--?[A-Za-z]" if style == "many" else r"--[A-Za-z]|-[oqv]$"
            while pending and not re.match(ending, pending[0]):
                values.append(pending.pop(0))
            if not values and style == "rest":
                continue
        line += [f"{flag}={value}" for value in values] or [flag]
    return line
