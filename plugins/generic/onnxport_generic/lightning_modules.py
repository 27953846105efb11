"""Builds a LightningModule from its checkpoint, as `load_from_checkpoint` does."""

from __future__ import annotations

import inspect
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

import onnxport
from onnxport_generic.factory import Factory

_OF_THE_CLI = ("_instantiator", "_class_path")
"""LightningCLI's entries, which name code to import. A checkpoint does not get to do that."""
_NAMING_CODE = ("_target_", "class_path")
"""With these keys, Hydra and LightningCLI call what a config names."""
_RESTORED = ("builtins", "numpy", "torch")


def can_restore(factory: Factory, saved: Any) -> bool:
    is_class = isinstance(factory.function, type)
    is_lightning = is_class and hasattr(factory.function, "CHECKPOINT_HYPER_PARAMS_KEY")
    return is_lightning and isinstance(saved, Mapping) and "state_dict" in saved


def restore(factory: Factory, saved: Mapping[str, Any], is_trusted: bool) -> nn.Module:
    """Build the module, ready for its weights. The user's arguments win over the checkpoint's."""
    stored = _stored_arguments(factory, saved)
    # The class's default might be another activation, which the same weights would fit.
    if not is_trusted and (unread := [name for name in stored if _takes_code(stored[name])]):
        raise onnxport.InputError(
            f"The checkpoint's {', '.join(unread)} cannot be read without running code.",
            "Give it with --arg KEY=VALUE or --args-file. If you trust the file, pass "
            "--trust-pickle.",
        )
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
    named = [name for name, found in parameters.items() if not _is_variadic(found)]
    stored = saved.get("hyper_parameters", {})
    if (whole := saved.get("hparams_name")) in named:
        stored = {whole: stored}
    elif isinstance(stored, Namespace):
        stored = vars(stored)
    elif not isinstance(stored, Mapping):
        stored = dict.fromkeys(named, stored)  # Any of them may be in it.
    takes_any = any(found.kind is found.VAR_KEYWORD for found in parameters.values())
    return {
        name: value
        for name, value in stored.items()
        if (takes_any or name in named) and name not in (*_OF_THE_CLI, *factory.arguments)
    }


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def _takes_code(value: Any) -> bool:
    """Tell whether a value is more than plain data, or names code for its reader to call."""
    if isinstance(value, Mapping):
        if any(key in value for key in _NAMING_CODE):
            return True
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return any(_takes_code(item) for item in value)
    # The safe loader has put a stand-in in the place of any other object.
    owner = value if isinstance(value, type) else type(value)
    return owner.__module__.partition(".")[0] not in _RESTORED and not isinstance(value, nn.Module)
