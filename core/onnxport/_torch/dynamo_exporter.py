"""What the `torch.export`-based ONNX exporter needs in order to work, and to work fast."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from onnxport._torch.lookup import optional

_REGISTRY = "torch.onnx._internal.exporter._registration:ONNXRegistry"


@contextmanager
def reusing_translations() -> Iterator[None]:
    """Inside, the table of translations is built once in a process, and not for each export.

    Building it takes about a second, and a run may export many times.
    """
    registry: Any = optional(_REGISTRY)
    if not hasattr(registry, "from_torchlib"):
        yield
        return
    with patch.object(registry, "from_torchlib", staticmethod(_cached(registry.from_torchlib))):
        yield


@contextmanager
def listing_operators_once() -> Iterator[None]:
    """Inside, torch asks its dispatcher for the composite operators only once.

    Otherwise it does so for each namespace and each table, which is a quarter of a small export.
    The model is captured by then, so all the operators that it calls are registered.
    """
    utils, name = optional("torch._export.utils:"), "_materialize_cpp_cia_ops"
    if not hasattr(utils, name):
        yield
        return
    with patch.object(utils, name, functools.cache(getattr(utils, name))):
        yield


@functools.cache
def _cached(build: Callable[..., Any]) -> Callable[..., Any]:
    return functools.cache(build)


@contextmanager
def counting_outputs() -> Iterator[None]:
    """Inside, each node gets as many outputs as its attributes call for.

    torch 2.6 gives a node one for each that the operator's schema lists. onnxscript relies on the
    later rule, so without this no batch norm, `chunk` or GLU can be translated.
    """
    building = optional("torch.onnx._internal.exporter._building:")
    construct: Any = getattr(building, "_construct_node", None)
    if construct is None or "num_outputs" in inspect.signature(construct).parameters:
        yield
        return

    def counted(signature: Any, inputs: Any, attributes: Mapping[str, Any], opset: Any) -> Any:
        outputs = signature.outputs
        if signature.name == "BatchNormalization" and not attributes.get("training_mode"):
            outputs = outputs[:1]
        elif signature.name == "Split" and isinstance(count := attributes.get("num_outputs"), int):
            outputs = [outputs[0]] * count
        return construct(replace(signature, outputs=outputs), inputs, attributes, opset)

    with patch.object(building, "_construct_node", counted):
        yield
