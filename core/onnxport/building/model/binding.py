"""Matches arguments to the parameters of a model's `forward`."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

from torch import nn

from onnxport._torch import capture, tracer
from onnxport.building.model.arguments import Arguments


def bind(model: nn.Module, arguments: Arguments, constants: Mapping[str, Any]) -> Arguments:
    """Match the arguments to `forward`: by name where it has that name, and the rest in order."""
    names = list(arguments.named)
    keywords = names if arguments.positional else _keywords(model, names, constants)
    positional, named = list(arguments.positional), dict(constants)
    for keyword, argument in zip(keywords, arguments.named.values(), strict=True):
        if keyword is None:
            positional.append(argument)
        else:
            named[keyword] = argument
    return Arguments(positional, named)


def _keywords(
    model: nn.Module, names: Sequence[str], constants: Mapping[str, Any]
) -> Sequence[str | None]:
    if (keywords := capture.keyword_names(model)) is not None:
        # An exported program must be called exactly as it was when it was captured.
        return [name if name in keywords else None for name in names]
    found = _signature(model).parameters.values()
    kinds = {parameter.kind for parameter in found}
    parameters = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    # With the first input named, a name that `forward` lacks is meant for **kwargs.
    has_extras = Parameter.VAR_KEYWORD in kinds and bool(parameters) and parameters[0] in names
    if has_extras or kinds == {Parameter.VAR_KEYWORD}:
        return names
    if not set(names) & set(parameters):
        return [None] * len(names)
    free = iter([name for name in parameters if name not in names and name not in constants])
    return [name if name in parameters else next(free, name) for name in names]


def can_bind(model: nn.Module, arguments: Arguments, constants: Mapping[str, Any]) -> bool:
    bound = bind(model, arguments, constants)
    try:
        _signature(model).bind(*bound.positional, **bound.named)
    except TypeError:
        return False
    return True


def parameter_names(model: nn.Module, by_position: bool) -> list[str]:
    """Return the parameters that can be given by position, or else those that can by name."""
    only = Parameter.POSITIONAL_ONLY if by_position else Parameter.KEYWORD_ONLY
    found = _signature(model).parameters.values()
    return [p.name for p in found if p.kind in (only, p.POSITIONAL_OR_KEYWORD)]


def annotations_of(function: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except Exception:  # They may name what only a type checker imports.
        return {}


def _signature(model: nn.Module) -> inspect.Signature:
    if not tracer.is_scripted(model):
        return inspect.signature(model.forward)
    names = tracer.scripted_parameter_names(model)
    return inspect.Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    )
