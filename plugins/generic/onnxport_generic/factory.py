"""Finds the class or factory that the user names, and calls it."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from types import ModuleType
from typing import Any

import torch
from torch import nn

import onnxport
from onnxport import InputError
from onnxport_generic.options import Options


@dataclass(frozen=True)
class Factory:
    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]

    def build(self) -> nn.Module:
        if isinstance(self.function, nn.Module):
            return self.function
        try:
            model = self.function(**self.arguments)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:300]
            texts = {key: v for key, v in self.arguments.items() if isinstance(v, str)}
            quoted = [key for key, text in texts.items() if text.replace(".", "").isdecimal()]
            raise InputError(
                f"Calling {self.name} failed: {type(error).__name__}: {reason}",
                f"{', '.join(quoted)} is given as text. Remove the quotes."
                if quoted
                else "Check its arguments: --arg KEY=VALUE, or --args-file.",
            ) from error
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} gave a {type(model).__name__}, not a torch.nn.Module.")
        return model

    def build_trained(self) -> tuple[nn.Module, set[int]]:
        """Build with a factory that loads its own weights. Also gives the ids of random ones.

        Random weights are those that differ when the model is built a second time.
        """
        rng_state = torch.get_rng_state()
        model = self.build()
        drew_nothing = torch.equal(rng_state, torch.get_rng_state())
        if drew_nothing and not isinstance(self.function, nn.Module):
            return model, set()
        first, second = _checksums(model), _checksums(self.build())
        random = [name for name in first if first[name] != second.get(name)]
        return model, {id(tensor) for name, tensor in model.named_parameters() if name in random}


def _checksums(model: nn.Module) -> dict[str, int]:
    return {
        name: zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data)
        for name, tensor in model.named_parameters()
        if not nn.parameter.is_lazy(tensor)
    }


def find(options: Options) -> tuple[ModuleType | None, Factory | None]:
    """The user's code, and the factory in it. Either may not have been named."""
    source, name = _source_and_name(options)
    if not source:
        return None, None
    module = onnxport.import_code(source)
    if not name:
        return module, None
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            close = get_close_matches(part, dir(found), n=1)
            raise InputError(
                f"{source} has no {name}.", f"Did you mean {close[0]}?" if close else ""
            )
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{name} in {source} is neither a class nor a function.")
    return module, Factory(name, found, onnxport.unquote_numbers(found, _arguments(options)))


def _source_and_name(options: Options) -> tuple[str, str]:
    if options.model_def_file:
        return str(options.model_def_file), options.model_class_name or ""
    text = options.model or options.model_class_name or ""
    if text.lower().endswith(".py"):
        return text, ""
    source, separator, name = text.rpartition(":" if ":" in text else ".")
    return (source, name) if separator else (text, "")


def _arguments(options: Options) -> dict[str, Any]:
    path = options.args_file
    from_file: Any = {}
    if path and path.suffix.lower() == ".py":
        from_file = getattr(onnxport.import_code(path), "param_dict", None)
        if not isinstance(from_file, dict):
            raise InputError(f"{path} defines no dict named param_dict.")
    elif path:
        from_file = onnxport.read_settings(path)
    return from_file | onnxport.parse_assignments(options.arg)
