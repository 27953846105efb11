"""`--triton`: the layout of a Triton model repository, and a model's config."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxport.result import AxisInfo, Result, StateInfo, TensorInfo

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
    of_state = {name for pair in result.state for name in (pair.input, pair.output)}
    for section, tensors in (("input", result.inputs), ("output", outputs)):
        entries = (_tensor(info, limit > 0) for info in tensors if info.name not in of_state)
        lines.append(f"{section} [\n" + ",\n".join(entries) + "\n]")
    if result.state:
        inputs = {info.name: info for info in result.inputs}
        entries = (_state(p, inputs[p.input], n, limit > 0) for n, p in enumerate(result.state))
        lines.append("sequence_batching {\n  oldest { max_candidate_sequences: 64 }")
        lines.append("  state [\n" + ",\n".join(entries) + "\n  ]\n}")
    return "\n".join([*lines, _WITHOUT_TF32]) + "\n"


def initial_state_files(repository: Path, name: str, result: Result) -> dict[Path, bytes]:
    """Return the contents of the files from which Triton starts each state that is not zeros."""
    folder = repository / name / "initial_state"
    pairs = enumerate(result.state)
    return {folder / _state_file(n): base64.b64decode(pair.data) for n, pair in pairs if pair.data}


def _state_file(number: int) -> str:
    return f"onnxport_state_{number}"


def _state(pair: StateInfo, info: TensorInfo, number: int, is_batched: bool) -> str:
    """Return an entry of Triton's implicit state. A stream has a batch of 1 there."""
    first = [1 if isinstance(dim, str) else dim for dim in pair.shape[is_batched:]]
    source = f'data_file: "{_state_file(number)}"' if pair.data else "zero_data: true"
    lines = [
        f"input_name: {_quoted(pair.input)}",
        f"output_name: {_quoted(pair.output)}",
        f"data_type: {_type(info)}",
        f"dims: {_dims(info, is_batched)}",
        f'initial_state {{ name: "start" data_type: {_type(info)} dims: {first} {source} }}',
    ]
    return "    {\n" + "".join(f"      {line}\n" for line in lines) + "    }"


def _with_inferred_sizes(info: TensorInfo, inferred: Sequence[object]) -> TensorInfo:
    if len(inferred) != len(info.shape):
        return info
    dims = zip(info.shape, inferred, strict=True)
    return replace(info, shape=[size if isinstance(size, int) else dim for dim, size in dims])


def batch_axis(result: Result) -> AxisInfo | None:
    """Return the axis that Triton may batch along: all tensors start with it, and any size fits."""
    starts = {pair.input: pair.shape for pair in result.state}
    shapes = [starts.get(info.name, info.shape) for info in (*result.inputs, *result.outputs)]
    # Triton joins the states of several streams, so those must have fixed further axes.
    further = [info.shape[1:] for info in result.inputs if info.name in starts]
    if not all(dims and all(isinstance(dim, int) for dim in dims) for dims in further):
        return None
    for axis in result.axes:
        leads = all(shape[:1] == [axis.name] and axis.name not in shape[1:] for shape in shapes)
        if leads and axis.name.startswith("batch") and axis.min == axis.multiple == 1:
            return axis
    return None


def _tensor(info: TensorInfo, is_batched: bool) -> str:
    dims = _dims(info, is_batched)
    lines = [f"name: {_quoted(info.name)}", f"data_type: {_type(info)}", f"dims: {dims or [1]}"]
    if is_batched and not dims:  # Triton forbids empty `dims`.
        lines.append("reshape: { shape: [] }")
    return "  {\n" + "".join(f"    {line}\n" for line in lines) + "  }"


def _type(info: TensorInfo) -> str:
    return "TYPE_" + info.dtype.replace("bfloat", "bf").replace("float", "fp").upper()


def _dims(info: TensorInfo, is_batched: bool) -> list[int]:
    return [dim if isinstance(dim, int) else -1 for dim in info.shape[is_batched:]]


def _quoted(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    encoded = text.encode(errors="surrogateescape")  # A file's name may not have been decoded.
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in encoded) + '"'
