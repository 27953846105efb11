"""What a file says about itself. It holds no absolute path and no time."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
from pydantic import TypeAdapter

from onnxport._support import context
from onnxport.graph import interface
from onnxport.options import Options
from onnxport.result import (
    AnswerCheck,
    Approximation,
    AxisInfo,
    ProbeKind,
    Result,
    TargetCheck,
    TensorInfo,
    Verification,
)
from onnxport.version import __version__

KEY = "onnxport"
FORMAT_VERSION = 1
_LIBRARIES = ("torch", "onnx", "onnxscript", "onnxsim", "onnxoptimizer")
_FROM_RESULT = (
    *("inputs", "outputs", "axes", "exporter"),
    *("verification", "approximation", "answers", "targets"),
)
_DESTINATIONS = {"output", "report", "keep_failed", "triton", "clobber", "save_recipe"}
_FOLDERS = re.compile(
    r"""(?:^|(?<=[\s=,:'"(\[]))"""
    r"""(?:(?:\.\.?/)+|(?:[A-Za-z]:|~)?[/\\](?!/)(?:[^/\\=,'"]+[/\\])*)"""
)


def describe(model: onnx.ModelProto, metadata: Mapping[str, Any]) -> None:
    """Add a plugin's facts for consumers: text as it is, anything else as JSON."""
    for key, value in metadata.items():
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        model.metadata_props.add(key=key, value=text)


def record(
    result: Result,
    status: str,
    options: Options,
    plugins: Mapping[str, str | None],
    weights: Mapping[str, Any],
) -> bytes:
    """Bytes to append to a serialized model. Protobuf merges them in, so the rest is untouched."""
    reported = result.to_dict()
    for timed in (*reported["targets"], *(reported["approximation"] or {}).get("trials", ())):
        del timed["speed"]
    given = options.model_dump(include=options.model_fields_set - _DESTINATIONS)
    entry = {
        "format": FORMAT_VERSION,
        "status": status,
        "versions": {KEY: __version__, **{name: version(name) for name in _LIBRARIES}},
        "plugins": dict(plugins),
        "options": _without_folders(given),
        "weights": dict(weights),
        **{key: reported[key] for key in _FROM_RESULT},
    }
    extra = onnx.ModelProto()
    extra.metadata_props.add(key=KEY, value=json.dumps(entry, default=str))
    return extra.SerializeToString()


def facts(model: onnx.ModelProto) -> dict[str, str]:
    return {item.key: item.value for item in model.metadata_props if item.key != KEY}


@dataclass(frozen=True)
class Record:
    """The record in a file of ours, read back. Anyone can edit it, so its types are checked."""

    format: int
    status: str
    versions: dict[str, str]
    plugins: dict[str, str | None]
    options: dict[str, Any]
    weights: dict[str, Any]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    axes: list[AxisInfo]
    exporter: str | None
    verification: Verification | None
    approximation: Approximation | None = None
    answers: AnswerCheck | None = None
    targets: list[TargetCheck] = field(default_factory=list)

    @property
    def traced_sizes(self) -> dict[str, int]:
        probes = self.verification.probes if self.verification else []
        return probes[0].sizes if probes else {}


def recorded(model: onnx.ModelProto) -> Record | None:
    texts = [item.value for item in model.metadata_props if item.key == KEY]
    if not texts:
        return None
    try:
        return _with_probe_kinds(TypeAdapter(Record).validate_json(texts[-1]))
    except ValueError:
        context.notice("The file's onnxport record is damaged, or of a later format.")
        return None


def _with_probe_kinds(record: Record) -> Record:
    """The records of onnxport 0.1.0 have no `kind`, and mark a sample by its label alone."""
    if record.verification is None:
        return record
    probes = [
        replace(probe, kind=ProbeKind.SAMPLE) if probe.label.startswith("sample ") else probe
        for probe in record.verification.probes
    ]
    is_old = all(probe.kind is ProbeKind.VALUES for probe in record.verification.probes)
    return (
        replace(record, verification=replace(record.verification, probes=probes))
        if is_old
        else record
    )


def inputs_of(model: onnx.ModelProto, record: Record | None) -> list[TensorInfo]:
    """As the graph declares them, with the value ranges that only the record has."""
    ranges = {info.name: info.range for info in record.inputs} if record else {}
    return [replace(info, range=ranges.get(info.name)) for info in interface.inputs_of(model)]


def _without_folders(value: Any) -> Any:
    if isinstance(value, Path):
        return value.name
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    # A slash after a bracket's end, as in [1,3]/[1,10], separates two shapes and is left alone.
    return _FOLDERS.sub("", value) if isinstance(value, str) else value
