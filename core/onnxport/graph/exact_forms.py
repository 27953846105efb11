"""Replaces the nodes that ONNX Runtime computes too loosely for where they stand."""

from __future__ import annotations

import onnx

from onnxport.graph.elu import with_exact_elus
from onnxport.graph.nan_extremes import with_nan_in_extremes
from onnxport.graph.sigmoid import with_exact_sigmoids

_PASSES = {
    "spelled out a sigmoid whose logarithm is taken": with_exact_sigmoids,
    "spelled out an ELU that tiny inputs reach": with_exact_elus,
    "passed NaN through a maximum that is tested for it": with_nan_in_extremes,
}


def with_exact_forms(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """The model, and in words what was changed."""
    descriptions = []
    for description, made_exact in _PASSES.items():
        if exact := made_exact(model):
            model = exact
            descriptions.append(description)
    return model, descriptions
