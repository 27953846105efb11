"""`editing.with_only_outputs` for a model in protobuf."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from onnxport.graph import editing


# ADAPTOR
def with_only_outputs(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    return editing.to_proto(editing.with_only_outputs(editing.from_proto(model), names))
