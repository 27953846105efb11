"""Fills in what a result says about a file."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto

from onnxport.graph import interface, store
from onnxport.probing.baseline import Evidence
from onnxport.probing.shapes import axis_infos
from onnxport.result import Result
from onnxport.verifying.check import Check


def describe_file(
    result: Result, model: ModelProto, evidence: Evidence, check: Check | None
) -> None:
    fed = check.fed if check and check.fed is not None else range(len(evidence.inputs))
    result.inputs = [
        replace(info, range=evidence.inputs[index].range)
        for info, index in zip(interface.inputs_of(model), fed, strict=False)
    ]
    result.outputs = interface.read(model.graph.output)
    result.opset, result.nodes_after = store.opset_of(model), len(store.nodes(model))
    result.verification = check.summary() if check else None
    passed = [probe for probe, verdict in check.verdicts.items() if verdict.passed] if check else []
    result.axes = [
        replace(axis, verified=sorted({probe.sizes[axis.name] for probe in passed}))
        for axis in axis_infos(evidence.survey)
    ]
