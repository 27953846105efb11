"""`EXACT_STATISTICS` for a model in protobuf."""

from __future__ import annotations

import onnx

from onnxport.graph import editing
from onnxport.graph.exact_forms import EXACT_STATISTICS
from onnxport.graph.rules import apply_rules


# ADAPTOR
def with_exact_statistics(model: onnx.ModelProto) -> onnx.ModelProto | None:
    converted = editing.from_proto(model)
    return editing.to_proto(converted) if apply_rules(converted, [EXACT_STATISTICS]) else None
