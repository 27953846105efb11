"""The metadata that programs written for Ultralytics' own export read: Python's text of each value.

The date and the path of the training data are left out, so that the same command gives the same
bytes and the file holds nothing private.
"""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

from onnxport_ultralytics import framework

if TYPE_CHECKING:
    import onnx

    from onnxport_ultralytics.facts import Facts


def of(model: Any, facts: Facts) -> dict[str, str]:
    # The model may have been trained on Windows, and this kind of path splits at both slashes.
    name = PureWindowsPath(str(model.yaml.get("yaml_file", ""))).stem.replace("yolo", "YOLO")
    values = {
        "description": " ".join(filter(None, ["Ultralytics", name, "model"])),
        "author": "Ultralytics",
        "version": framework.import_ultralytics(),
        "license": "AGPL-3.0 License (https://ultralytics.com/license)",
        "docs": "https://docs.ultralytics.com",
        "stride": int(model.stride.max()),
        "task": facts.task,
        "head": type(model.model[-1]).__name__,
        "imgsz": list(facts.size),
        "names": dict(enumerate(facts.labels)),
        "channels": facts.channels,
        "end2end": facts.is_nms_free,
    }
    if facts.keypoints:
        values["kpt_shape"] = facts.keypoints
        if hasattr(model, "kpt_names"):
            values["kpt_names"] = model.kpt_names
    return {key: str(value) for key, value in values.items()}


def add_export_settings(file: onnx.ModelProto, facts: Facts) -> None:
    """Add `batch` and `args`, which describe the graph as it came out."""
    axes = file.graph.input[0].type.tensor_type.shape.dim
    batch = axes[0].dim_value or 1
    settings = {
        "batch": batch,
        "dynamic": any(axis.dim_param for axis in axes),
        "opset": next(entry.version for entry in file.opset_import if not entry.domain),
        "nms": False if facts.is_nms_free else None,
    }
    file.metadata_props.add(key="batch", value=str(batch))
    file.metadata_props.add(key="args", value=str(settings))
