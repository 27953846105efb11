"""Opens an ONNX file in ONNX Runtime, with what its record says about it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .digest import digest_of
from .errors import BadFile, BadModel, brief
from .network import AxisRange, Network, Tensor
from .providers import CPU, ProviderError, full_name, start_session
from .state import read_pairs

_DTYPES = {"float": "float32", "double": "float64"}
_RECENT_OPERATORS = "GroupQueryAttention|MatMulNBits|GatherBlockQuantized"
CHANGED = "changed since it was verified"


@dataclass(frozen=True)
class OpenedFile:
    network: Network
    metadata: dict[str, str]
    status: str | None
    """Such as "verified", by the file's own record, or `CHANGED`."""


def open_file(path: Path, providers: Sequence[str], threads: int, batch: int) -> OpenedFile:
    import onnxruntime

    if not path.is_file():
        raise BadModel(f"There is no file {path}.")
    providers = list(map(full_name, providers)) or [CPU]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Threads that spin between calls would take the cores from the steps.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Hashing releases Python's lock, so it takes no time of its own beside the loading.
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(digest_of, path)
        try:
            session = start_session(str(path), options, providers)
        except ProviderError:
            raise
        except Exception as error:
            if "invalid model" in str(error) and (used := re.search(_RECENT_OPERATORS, str(error))):
                raise BadModel(
                    f"ONNX Runtime {onnxruntime.__version__} is too old for the {used[0]} of "
                    f"{path}. Upgrade it to 1.23 or later."
                ) from error
            raise BadModel(f"ONNX Runtime cannot load {path}: {brief(error)}") from error
    metadata = dict(session.get_modelmeta().custom_metadata_map)
    inputs, outputs = _tensors(session.get_inputs()), _tensors(session.get_outputs())
    names = [tensor.name for tensor in inputs]
    optional = [value.name for value in session.get_overridable_initializers()]

    def infer(feed: Sequence[Any]) -> Any:
        fed = names + optional[: max(len(feed) - len(names), 0)]
        return session.run(None, dict(zip(fed, feed, strict=True)))

    threads = threads or os.cpu_count() or 1
    network = Network(inputs, outputs, infer, batch=batch, threads=threads, session=session)
    status, network = _read_record(metadata.get("onnxport"), digest, network)
    return OpenedFile(network, metadata, status)


def changed_status(recorded: str) -> str:
    """Return the status of a file whose graph or weights are not those of its record."""
    return CHANGED if recorded in ("verified", "approximation") else recorded


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    dtypes = [value.type.removeprefix("tensor(").removesuffix(")") for value in values]
    return [
        Tensor(value.name, _DTYPES.get(dtype, dtype), value.shape)
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def _read_record(
    text: str | None, digest: Future[str], network: Network
) -> tuple[str | None, Network]:
    """Return the file's status, and the network with the ranges and the state that it records."""
    if text is None:
        return None, network
    try:
        record = json.loads(text)
        if record["format"] != 1:
            raise BadModel(
                f"The file's record has format {ascii(record['format'])[:20]}, and this runner "
                "reads format 1. Upgrade onnxport-runner."
            )
        status = str(record["status"])
        if record.get("digest") and (digest.exception() or digest.result() != record["digest"]):
            status = changed_status(status)
        ranges = {
            axis["name"]: AxisRange(
                int(axis["min"]), axis["max"] and int(axis["max"]), max(int(axis["multiple"]), 1)
            )
            for axis in record["axes"]
        }
        state = read_pairs(record.get("state", ()), network)
        return status, replace(network, ranges=ranges, state=state)
    except (BadFile, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise BadModel(f"The file's record is damaged: {brief(error)}. Export it again.") from error
