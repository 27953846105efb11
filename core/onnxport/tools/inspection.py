"""`onnxport inspect`: the inputs, outputs and metadata of any ONNX file. It needs no torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from onnxport.graph import interface, metadata, opening, store
from onnxport.graph.metadata import Record
from onnxport.result import TensorInfo

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Inspection:
    path: Path
    size_bytes: int
    data_files: list[str]
    producer: str
    ir_version: int
    opsets: dict[str, int]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: dict[str, int]
    metadata: dict[str, str]
    record: Record | None
    code: str
    format: int = FORMAT_VERSION


def inspect(path: Path) -> Inspection:
    model = opening.open_file(path)
    record = metadata.recorded(model)
    inputs = metadata.inputs_of(model, record)
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in store.nodes(model))
    return Inspection(
        path,
        store.size_of(path, model),
        store.locations(model),
        f"{model.producer_name} {model.producer_version}".strip(),
        model.ir_version,
        {entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        inputs,
        interface.read(model.graph.output),
        dict(operators.most_common()),
        metadata.facts(model),
        record,
        _code(path, inputs, record.traced_sizes if record else {}),
    )


def _code(path: Path, inputs: list[TensorInfo], sizes: dict[str, int]) -> str:
    """Python that runs the file. Names are quoted with `ascii`, so they cannot inject code."""
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({str(path)!a})",
        "inputs = {",
        *(f"    {info.name!a}: {_example(info, sizes)}," for info in inputs),
        "}",
        "outputs = session.run(None, inputs)",
    ]
    return "\n".join(lines)


def _example(info: TensorInfo, sizes: dict[str, int]) -> str:
    if info.dtype in interface.NOT_TENSORS:
        return "..."
    # A dynamic axis has its traced size if that is recorded, or else 1 for the batch and 32.
    shape = tuple(
        dim if isinstance(dim, int) else sizes.get(dim, 32 if position else 1)
        for position, dim in enumerate(info.shape)
    )
    if info.dtype == "string":
        return f"np.full({shape}, 'text', object)"
    low, high = info.range or (1, 1)
    return f"np.full({shape}, {min(max(1, low), high):g}, {info.dtype!a})"
