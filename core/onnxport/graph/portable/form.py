"""A rule for a model in protobuf."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxport.graph import editing
from onnxport.graph.rules import Rule, apply_rules


# ADAPTOR
@dataclass(frozen=True)
class Form:
    rule: Rule

    @property
    def description(self) -> str:
        return self.rule.description

    def is_for(self, node: onnx.NodeProto) -> bool:
        return self.rule.is_for(node)

    def applied_to(self, model: onnx.ModelProto, folder: Path) -> onnx.ModelProto | None:
        converted = editing.from_proto(model, folder)
        return editing.to_proto(converted) if apply_rules(converted, [self.rule]) else None
