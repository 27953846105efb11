"""Opens an ONNX file in ONNX Runtime, with what its record says about it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import BadModel, brief
from .network import AxisRange, Network, Tensor

_DTYPES = {"float": "float32", "double": "float64"}
_CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class OpenedFile:
    network: Network
    metadata: dict[str, str]
    status: str | None
    """Such as "verified", by the file's own record."""


def open_file(path: Path, providers: Sequence[str], threads: int, batch: int) -> OpenedFile:
    import onnxruntime

    if not path.is_file():
        raise BadModel(f"There is no file {path}.")
    available = onnxruntime.get_available_providers()
    for provider in set(providers) - set(available):
        raise BadModel(f"There is no provider {provider}. Choose from {', '.join(available)}.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    try:
        session = onnxruntime.InferenceSession(str(path), options, list(providers) or [_CPU])
    except Exception as error:
        raise BadModel(f"ONNX Runtime cannot load {path}: {brief(error)}") from error
    metadata = dict(session.get_modelmeta().custom_metadata_map)
    status, ranges = _read_record(metadata.get("onnxport"))
    inputs, outputs = _tensors(session.get_inputs()), _tensors(session.get_outputs())
    names = [tensor.name for tensor in inputs]

    def infer(feed: Sequence[Any]) -> Any:
        return session.run(None, dict(zip(names, feed, strict=True)))

    return OpenedFile(Network(inputs, outputs, infer, ranges, batch), metadata, status)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    dtypes = [value.type.removeprefix("tensor(").removesuffix(")") for value in values]
    return [
        Tensor(value.name, _DTYPES.get(dtype, dtype), value.shape)
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def _read_record(text: str | None) -> tuple[str | None, dict[str, AxisRange]]:
    if text is None:
        return None, {}
    try:
        record = json.loads(text)
        if record["format"] != 1:
            raise BadModel(
                f"The file's record has format {ascii(record['format'])[:20]}, and this runner "
                "reads format 1. Upgrade onnxport-runner."
            )
        return str(record["status"]), {
            axis["name"]: AxisRange(
                int(axis["min"]), axis["max"] and int(axis["max"]), max(int(axis["multiple"]), 1)
            )
            for axis in record["axes"]
        }
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise BadModel(f"The file's record is damaged: {brief(error)}. Export it again.") from error
