"""Builds a LightningModule from its checkpoint, as `load_from_checkpoint` does."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

import onnxport
from onnxport_generic.factory import Factory
from onnxport_generic.presets import is_from

_OF_THE_CLI = ("_instantiator", "_class_path")
"""LightningCLI's entries, which name code to import. A checkpoint does not get to do that."""


def can_restore(factory: Factory, saved: Any) -> bool:
    is_class = isinstance(factory.function, type)
    is_lightning = is_class and hasattr(factory.function, "CHECKPOINT_HYPER_PARAMS_KEY")
    return is_lightning and isinstance(saved, Mapping) and "state_dict" in saved


def restore(factory: Factory, saved: Mapping[str, Any]) -> nn.Module:
    """Build the module, ready for its weights. The user's arguments win over the checkpoint's."""
    stored = _stored_arguments(factory, saved)
    if stored:
        onnxport.notice(f"Read from the checkpoint's hyper_parameters: {', '.join(stored)}.")
    model: Any = replace(factory, arguments=stored | factory.arguments).build()
    try:
        model.configure_model()
        model.on_load_checkpoint(saved)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise onnxport.InputError(
            f"{factory.name} failed as it took in its checkpoint: {type(error).__name__}: {reason}",
            "Load it in a function of your own, and give that as --model.",
        ) from error
    return model


def _stored_arguments(factory: Factory, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters that the class takes, and that the user has not given."""
    parameters = inspect.signature(factory.function).parameters
    stored = saved.get("hyper_parameters", {})
    is_of_the_cli = isinstance(stored, Mapping) and "_instantiator" in stored
    whole = str(saved.get("hparams_name"))
    if whole in parameters and not _is_variadic(parameters[whole]):
        stored = {whole: stored}
    elif not isinstance(stored, Mapping):
        if factory.arguments:
            return {}
        raise _cannot_be_read(["hyper_parameters"])
    takes_any = any(found.kind is found.VAR_KEYWORD for found in parameters.values())
    taken = {
        name: value
        for name, value in stored.items()
        if (takes_any or name in parameters) and name not in (*_OF_THE_CLI, *factory.arguments)
    }
    if unread := [name for name, value in taken.items() if _is_unread(value, is_of_the_cli)]:
        # The class's default might be another activation, which the same weights would fit.
        raise _cannot_be_read(unread)
    return taken


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def _is_unread(value: Any, is_of_the_cli: bool) -> bool:
    """Tell whether a value holds an object that only running the checkpoint's code would make."""
    if isinstance(value, Mapping):
        if is_of_the_cli and "class_path" in value:
            return True
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_is_unread(item, is_of_the_cli) for item in value)
    return is_from("onnxport", value)  # The safe loader's stand-in.


def _cannot_be_read(names: list[str]) -> onnxport.InputError:
    return onnxport.InputError(
        f"The checkpoint's {', '.join(names)} cannot be read without running code.",
        "Give it with --arg KEY=VALUE or --args-file. If you trust the file, pass --trust-pickle.",
    )
