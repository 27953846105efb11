"""`--triton`: the layout of a Triton model repository, and a model's config."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxport.result import AxisInfo, Result, TensorInfo

_DEFAULT_MAX_BATCH = 8
_WITHOUT_TF32 = """\
# On a GPU the default is TF32, which is less exact than the file was verified with.
optimization { execution_accelerators { gpu_execution_accelerator: [
  { name: "cuda" parameters { key: "use_tf32" value: "0" } }
] } }"""


def model_path(repository: Path, name: str) -> Path:
    return repository / name / "1" / "model.onnx"


def later_versions(repository: Path, name: str) -> list[Path]:
    folders = [path for path in (repository / name).glob("*") if path.name.isdecimal()]
    return sorted((path for path in folders if int(path.name) > 1), key=lambda p: int(p.name))


def config_path(repository: Path, name: str) -> Path:
    return repository / name / "config.pbtxt"


def config(name: str, result: Result, inferred_shapes: Sequence[Sequence[object]]) -> str:
    """Return the text of a model's config.

    `inferred_shapes` are the output shapes that ONNX Runtime reports for the file. Triton's back
    end compares `dims` with those, and refuses -1 where the runtime has a number.
    """
    outputs = list(map(_with_inferred_sizes, result.outputs, inferred_shapes))
    batch = batch_axis(replace(result, outputs=outputs))
    limit = (batch.max or _DEFAULT_MAX_BATCH) if batch else 0
    lines = [f"name: {_quoted(name)}", 'platform: "onnxruntime_onnx"', f"max_batch_size: {limit}"]
    for section, tensors in (("input", result.inputs), ("output", outputs)):
        entries = ",\n".join(_tensor(info, is_batched=limit > 0) for info in tensors)
        lines.append(f"{section} [\n{entries}\n]")
    return "\n".join([*lines, _WITHOUT_TF32]) + "\n"


def _with_inferred_sizes(info: TensorInfo, inferred: Sequence[object]) -> TensorInfo:
    if len(inferred) != len(info.shape):
        return info
    dims = zip(info.shape, inferred, strict=True)
    return replace(info, shape=[size if isinstance(size, int) else dim for dim, size in dims])


def batch_axis(result: Result) -> AxisInfo | None:
    """Return the axis that Triton may batch along: all tensors start with it, and any size fits."""
    shapes = [info.shape for info in (*result.inputs, *result.outputs)]
    for axis in result.axes:
        leads = all(shape[:1] == [axis.name] and axis.name not in shape[1:] for shape in shapes)
        if leads and axis.name.startswith("batch") and axis.min == axis.multiple == 1:
            return axis
    return None


def _tensor(info: TensorInfo, is_batched: bool) -> str:
    kind = info.dtype.replace("bfloat", "bf").replace("float", "fp").upper()
    dims = [dim if isinstance(dim, int) else -1 for dim in info.shape[is_batched:]]
    lines = [f"name: {_quoted(info.name)}", f"data_type: TYPE_{kind}", f"dims: {dims or [1]}"]
    if is_batched and not dims:  # Triton forbids empty `dims`.
        lines.append("reshape: { shape: [] }")
    return "  {\n" + "".join(f"    {line}\n" for line in lines) + "  }"


def _quoted(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    encoded = text.encode(errors="surrogateescape")  # A file's name may not have been decoded.
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in encoded) + '"'
