"""The optimizer passes, as the child process runs them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from onnxport.graph import store
from onnxport.graph.facts import NUMBER_ATTRIBUTES
from onnxport.optimizing import weights

_CLEAN_UPS = [
    "extract_constant_to_initializer",
    "eliminate_identity",
    "eliminate_nop_dropout",
    "fuse_bn_into_conv",
    "eliminate_deadend",
    "eliminate_unused_initializer",
]


def onnxsim(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxsim import simplify

    # Folding a Tile or an Expand can turn a few bytes into a huge constant.
    return simplify(model, tensor_size_threshold="8MB")[0]


def onnxoptimizer(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxoptimizer import optimize

    return optimize(model, _CLEAN_UPS)


def apply(
    function: Callable[[onnx.ModelProto], onnx.ModelProto], source: Path, destination: Path
) -> None:
    model = store.load(source, weights=False)
    aside = weights.set_aside(model, source.parent)
    _write_constants_as_tensors(model)
    model = function(model)
    weights.put_back(model, aside)
    store.save(model, destination)


def _write_constants_as_tensors(model: onnx.ModelProto) -> None:
    """Older releases of both optimizers fail on a Constant that holds plain numbers."""
    for node in store.nodes(model):
        if node.op_type != "Constant" or node.domain:
            continue
        for attribute in node.attribute:
            if dtype := NUMBER_ATTRIBUTES.get(attribute.name):
                array = np.array(onnx.helper.get_attribute_value(attribute), dtype)
                tensor = onnx.numpy_helper.from_array(array)
                attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))
