"""`--triton`: the file and its config in a Triton model repository."""

from __future__ import annotations

from pathlib import Path

from onnxport._support.files import writing
from onnxport.graph.publishing import publish
from onnxport.result import Result, TensorInfo

_DEFAULT_MAX_BATCH = 8


def model_path(repository: Path, output: Path) -> Path:
    return repository / output.stem / "1" / "model.onnx"


def write(repository: Path, source: Path, record: bytes, result: Result) -> None:
    """`source` has the name of the run's output, which names the model."""
    path, text = model_path(repository, source), config(source.stem, result)
    publish(source, path, record)
    with writing.replacing(path.parents[1] / "config.pbtxt") as stream:
        stream.write(text.encode())


def config(name: str, result: Result) -> str:
    limit = _max_batch_size(result)
    lines = [f"name: {_quoted(name)}", 'platform: "onnxruntime_onnx"', f"max_batch_size: {limit}"]
    for section, tensors in (("input", result.inputs), ("output", result.outputs)):
        entries = ",\n".join(_tensor(info, is_batched=limit > 0) for info in tensors)
        lines.append(f"{section} [\n{entries}\n]")
    return "\n".join(lines) + "\n"


def _max_batch_size(result: Result) -> int:
    """Triton may choose the batch only if every tensor starts with it, and any size is right."""
    shapes = [info.shape for info in (*result.inputs, *result.outputs)]
    for axis in result.axes:
        leads = all(shape[:1] == [axis.name] and axis.name not in shape[1:] for shape in shapes)
        if leads and axis.name.startswith("batch") and axis.min == axis.multiple == 1:
            return axis.max or _DEFAULT_MAX_BATCH
    return 0


def _tensor(info: TensorInfo, is_batched: bool) -> str:
    kind = info.dtype.replace("bfloat", "bf").replace("float", "fp").upper()
    dims = [dim if isinstance(dim, int) else -1 for dim in info.shape[is_batched:]]
    lines = [f"name: {_quoted(info.name)}", f"data_type: TYPE_{kind}", f"dims: {dims or [1]}"]
    if is_batched and not dims:  # `dims` may not be empty
        lines.append("reshape: { shape: [] }")
    return "  {\n" + "".join(f"    {line}\n" for line in lines) + "  }"


def _quoted(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'
