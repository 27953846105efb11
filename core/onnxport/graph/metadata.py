"""What a file says about itself. It holds no absolute path and no time."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from onnxport.options import Options
from onnxport.result import Result
from onnxport.version import __version__

KEY = "onnxport"
FORMAT_VERSION = 1
_LIBRARIES = ("torch", "onnx", "onnxscript", "onnxsim", "onnxoptimizer")
_DESTINATIONS = {"output", "report", "keep_failed", "triton", "clobber"}
_FOLDERS = re.compile(r"""(?:^|(?<=[\s=,:'"(\[]))(?:[A-Za-z]:|~)?[/\\](?!/)(?:[^/\\=,'"]+[/\\])*""")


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
    checkpoint: Path | None,
) -> bytes:
    """Bytes to append to a serialized model. Protobuf merges them in, so the rest is untouched."""
    told = result.to_dict()
    given = options.model_dump(include=options.model_fields_set - _DESTINATIONS)
    entry = {
        "format": FORMAT_VERSION,
        "status": status,
        "versions": {KEY: __version__, **{name: version(name) for name in _LIBRARIES}},
        "plugins": dict(plugins),
        "options": _without_folders(given),
        "weights": _weights(options, checkpoint),
        **{key: told[key] for key in ("inputs", "outputs", "axes", "exporter", "verification")},
    }
    extra = onnx.ModelProto()
    extra.metadata_props.add(key=KEY, value=json.dumps(entry, default=str))
    return extra.SerializeToString()


def recorded(model: onnx.ModelProto) -> dict[str, Any]:
    """The record in a file of ours, or nothing for any other."""
    try:
        entry = json.loads({item.key: item.value for item in model.metadata_props}.get(KEY, "{}"))
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}


def _weights(options: Options, checkpoint: Path | None) -> dict[str, Any]:
    if options.random_weights:
        return {"source": "random", "seed": options.seed}
    if checkpoint is None:
        return {"source": "model"}
    with checkpoint.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return {"source": "checkpoint", "name": checkpoint.name, "sha256": digest}


def _without_folders(value: Any) -> Any:
    if isinstance(value, Path):
        return value.name
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    # A slash after a bracket's end, as in [1,3]/[1,10], parts shapes and is left alone.
    return _FOLDERS.sub("", value) if isinstance(value, str) else value
