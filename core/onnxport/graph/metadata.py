"""Writes and reads what a file says about itself. It holds nothing private, and no time."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
from pydantic import TypeAdapter

from onnxport._runner import digest, errors, pipeline, vocabulary
from onnxport._support import context
from onnxport.errors import InputError
from onnxport.graph import interface, privacy
from onnxport.result import (
    AnswerCheck,
    Approximation,
    AxisInfo,
    EndToEnd,
    ProbeKind,
    Result,
    StateInfo,
    TargetCheck,
    TensorInfo,
    Verification,
)
from onnxport.version import __version__

KEY = "onnxport"
FORMAT_VERSION = 1
INNER = "network/"
"""In an end-to-end file, the names of the network's tensors and metadata start with this."""
INTERFACE_KEY = "onnxport_network"
"""In an end-to-end file, the network's inputs and outputs."""
_LIBRARIES = ("torch", "onnx", "onnxscript", "onnxsim", "onnxoptimizer")
_FROM_RESULT = (
    *("weights", "inputs", "outputs", "axes", "exporter"),
    *("verification", "approximation", "answers", "targets", "state", "end_to_end"),
)
_USUAL_IMAGE = {"batch": 1, "image_height": 480, "image_width": 640}
_DESTINATIONS = {"output", "report", "keep_failed", "triton", "clobber", "save_recipe"}


def describe(model: onnx.ModelProto, metadata: Mapping[str, Any]) -> None:
    """Add a plugin's facts for consumers: text as it is, anything else as JSON."""
    for key, value in metadata.items():
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        model.metadata_props.add(key=key, value=text)


def record(file: Path, result: Result, status: str, plugins: Mapping[str, str | None]) -> bytes:
    """Return the record as bytes to append to the file. Protobuf merges them in as it reads."""
    reported = result.to_dict()
    for timed in (*reported["targets"], *(reported["approximation"] or {}).get("trials", ())):
        del timed["speed"]
    for target in reported["targets"]:
        if target["verdict"] == "failed":  # Its reason quotes a sample's name or a runtime's error.
            target["reason"] = privacy.WITHHELD
    entry = {
        "format": FORMAT_VERSION,
        "status": status,
        "digest": digest.digest_of(file),
        "versions": _versions(),
        "plugins": dict(plugins),
        "options": {k: v for k, v in reported["options"].items() if k not in _DESTINATIONS},
        **{key: reported[key] for key in _FROM_RESULT},
    }
    extra = onnx.ModelProto()
    extra.metadata_props.add(key=KEY, value=json.dumps(privacy.public(entry)))
    return extra.SerializeToString()


@cache
def _versions() -> dict[str, str]:
    return {KEY: __version__, **{name: version(name) for name in _LIBRARIES}}


def facts(model: onnx.ModelProto) -> dict[str, str]:
    return {item.key: item.value for item in model.metadata_props if item.key != KEY}


def recorded_steps(model: onnx.ModelProto) -> pipeline.Pipeline | None:
    """Return the file's own steps, which may not be those that its plugin would write today."""
    if (text := facts(model).get(vocabulary.METADATA_KEY)) is None:
        return None
    try:
        return pipeline.Pipeline(vocabulary.parse(vocabulary.entries_of(text)))
    except errors.BadModel as error:
        raise InputError(str(error)) from error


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
    digest: str | None = None
    """Of the graph and the weights that the record is about."""
    state: list[StateInfo] = field(default_factory=list)
    end_to_end: EndToEnd | None = None

    def is_about(self, file: Path) -> bool:
        """Tell whether the file is unchanged, as far as the record can tell."""
        try:
            return self.digest is None or self.digest == digest.digest_of(file)
        except (ValueError, OSError):
            return False

    @property
    def traced_sizes(self) -> dict[str, int]:
        if self.end_to_end:
            return dict(_USUAL_IMAGE)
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
    """Fill in the kinds of probes, which the records of onnxport 0.1.0 tell by label alone."""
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
    """Return the graph's inputs, with the value ranges that only the record has."""
    ranges = {info.name: info.range for info in record.inputs} if record else {}
    return [replace(info, range=ranges.get(info.name)) for info in interface.inputs_of(model)]
