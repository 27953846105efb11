"""Puts the model together from its code, its checkpoint, or both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

import onnxport
from onnxport import Axis, Input, InputError
from onnxport_generic import factory, lightning_modules
from onnxport_generic.factory import Factory
from onnxport_generic.options import Options


@dataclass(frozen=True)
class Loaded:
    module: nn.Module
    inputs: dict[str, Input]
    """Empty, unless the file describes them."""
    untrained: list[str]
    """The parameters that are still random."""
    code: list[ModuleType]
    """The user's code, if any was named."""
    factory: Factory | None


def load_model(options: Options) -> Loaded:
    code, model_factory = factory.find(options)
    model: nn.Module
    inputs: dict[str, Input] = {}
    random: set[int] = set()
    if options.weights is None and model_factory is None:
        raise InputError(
            "No model was named.",
            "Pass --model net.py:Net with its --weights, or a whole saved model as --weights.",
        )
    # An archive runs its code only if it is used as the model, and not if it supplies the weights.
    saved: Any = options.weights and onnxport.read_checkpoint(options, code=[code] if code else [])
    if isinstance(saved, torch.export.ExportedProgram) and model_factory is None:
        model, inputs = saved.module(), _saved_inputs(saved)
    elif (whole := _whole_model(saved)) is not None and _can_use_as_is(whole, model_factory):
        model = whole
    elif model_factory is None:
        raise InputError(
            f"{options.weights} holds weights, but not the model that they belong to.",
            "Name its class or factory: --model net.py:Net",
        )
    elif options.weights or options.random_weights:
        is_lightning = lightning_modules.can_restore(model_factory, saved)
        model = (
            lightning_modules.restore(model_factory, saved, options.trust_pickle)
            if is_lightning
            else model_factory.build()
        )
        onnxport.load_weights(model, options, saved)
    else:
        model, random = model_factory.build_trained()
    model = _submodule(model, options.submodule)
    untrained = [name for name, tensor in model.named_parameters() if id(tensor) in random]
    return Loaded(model, inputs, untrained, [code] if code else [], model_factory)


def _whole_model(saved: Any) -> nn.Module | None:
    found = saved.get("model") if isinstance(saved, Mapping) else saved
    return found if isinstance(found, nn.Module) else None


def _can_use_as_is(whole: nn.Module, model_factory: Factory | None) -> bool:
    """A pickled model knows the arguments that it was built with, so it is used as it is."""
    if model_factory is None:
        return True
    inner = whole.module if isinstance(whole, nn.DataParallel) else whole
    return type(inner) is model_factory.function and not model_factory.arguments


def _submodule(model: nn.Module, name: str | None) -> nn.Module:
    # Not `get_submodule`, which a TorchScript module does not support.
    modules = dict(model.named_modules(remove_duplicate=False))
    if (found := modules.get(name or "")) is None:
        children = ", ".join(child for child, _ in model.named_children())
        raise InputError(f"The model has no part named {name}.", f"It has: {children}.")
    return found


def _saved_inputs(program: torch.export.ExportedProgram) -> dict[str, Input]:
    axes: dict[Any, Axis] = {}

    def axis(size: Any, name: str) -> int | Axis:
        if isinstance(size, int):
            return size
        symbol = size.node.expr
        limits = program.range_constraints.get(symbol)
        # torch.export assumes sizes of 2 or more, and gives an unbounded axis a huge maximum.
        low = int(limits.lower) if limits is not None and limits.lower > 2 else 1
        high = int(limits.upper) if limits is not None and limits.upper < 2**31 else None
        return axes.setdefault(symbol, Axis(name, size.node.hint or 2, min=low, max=high))

    inputs = {}
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.name in program.graph_signature.user_inputs and isinstance(value, torch.Tensor):
            shape = [
                axis(size, f"{node.name}_{index}" if index or axes else "batch")
                for index, size in enumerate(value.shape)
            ]
            inputs[node.name] = Input(shape, str(value.dtype))
    return inputs
