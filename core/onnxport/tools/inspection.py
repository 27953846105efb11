"""`onnxport inspect`: the inputs, outputs and metadata of any ONNX file. It needs no torch."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxport._runner import errors, parts, pipeline, session, vocabulary
from onnxport._support import context
from onnxport.errors import InputError
from onnxport.graph import interface, metadata, opening, store
from onnxport.graph.metadata import Record
from onnxport.result import StateInfo, TensorInfo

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
    steps: list[str] = field(default_factory=list)
    """The steps in words. The metadata has them as data."""
    runner_code: str | None = None
    """Python that runs a raw file, if the steps allow that."""
    is_changed: bool = False
    """Whether the graph or the weights are no longer those that the record is about."""
    optional_inputs: dict[str, float] = field(default_factory=dict)
    steps_inside: list[str] = field(default_factory=list)
    """In words, the steps that the graph of an end-to-end file takes by itself."""


def files_of(folder: Path) -> dict[str, Path]:
    """Return the file of each part that the runner takes from a folder, and name the others."""
    try:
        files, listed = parts.files_in(folder), parts.read_list(folder)
    except errors.BadModel as error:
        raise InputError(str(error)) from error
    paths = [folder / path for paths in listed.precisions.values() for path in paths]
    if others := [str(path) for path in paths if path.is_file() and path not in files.values()]:
        context.notice(f"The folder also holds {', '.join(others)}.")
    return files


def inspect(path: Path) -> Inspection:
    model = opening.open_file(path)
    record = metadata.recorded(model)
    if is_changed := record is not None and not record.is_about(path):
        assert record is not None
        record = replace(record, status=session.changed_status(record.status))
    inputs = metadata.inputs_of(model, record)
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in store.nodes(model))
    entries = _step_entries(metadata.facts(model).get(vocabulary.METADATA_KEY))
    inside = _step_entries(metadata.facts(model).get(metadata.INNER + vocabulary.METADATA_KEY))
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
        _code(path, inputs, record),
        steps=[_in_words(entry, number) for number, entry in enumerate(entries, 1)],
        runner_code=_runner_code(path, entries),
        is_changed=is_changed,
        optional_inputs=interface.optional_inputs_of(model),
        steps_inside=[_in_words(entry, number) for number, entry in enumerate(inside[1:], 2)],
    )


def _step_entries(text: str | None) -> list[object]:
    try:
        return vocabulary.entries_of(text) if text else []
    except errors.BadModel as error:
        context.notice(str(error))
        return []


def _in_words(entry: object, number: int) -> str:
    try:
        step = vocabulary.parse_step(entry, number)
    except errors.BadModel as error:
        return f"{error} It reads {json.dumps(entry)}"
    stands_for = f" (for {step.source})" if step.source else ""
    return f"{step.kind}{stands_for}. {step.describe()}"


def _runner_code(path: Path, entries: list[object]) -> str | None:
    try:
        steps = pipeline.Pipeline(vocabulary.parse(entries))
    except errors.BadModel:
        return None
    if not steps.can_prepare:
        return None
    example = f"example{next(iter(steps.suffixes), '')}"
    lines = [
        "import sys",
        "",
        "import onnxport_runner",
        "",
        f"predict = onnxport_runner.load({str(path)!a})",
        f"for file in sys.argv[1:]:  # such as {example}",
        "    print(predict(file))",
    ]
    return "\n".join(lines)


def _code(path: Path, inputs: list[TensorInfo], record: Record | None) -> str:
    """Return Python that runs the file. Names are quoted, so that they cannot inject code."""
    sizes = record.traced_sizes if record else {}
    state = {pair.input: pair for pair in record.state} if record else {}
    given = [info for info in inputs if info.name not in state]
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({str(path)!a})",
        "inputs = {",
        *(f"    {info.name!a}: {_example(info, sizes)}," for info in given),
        "}",
    ]
    if not state:
        return "\n".join([*lines, "outputs = session.run(None, inputs)"])
    if any(pair.data for pair in state.values()):
        lines[:0] = ["import base64", "import json", ""]
        lines += [
            "record = json.loads(session.get_modelmeta().custom_metadata_map['onnxport'])",
            "start = {pair['input']: base64.b64decode(pair['data']) for pair in record['state']}",
        ]
    starts = (
        (info.name, _initial(state[info.name], info)) for info in inputs if info.name in state
    )
    lines += [
        "state = {",
        *(f"    {name!a}: {start}," for name, start in starts),
        "}",
        "names = [output.name for output in session.get_outputs()]",
        "for _ in range(3):  # once for each chunk, with that chunk in `inputs`",
        "    outputs = dict(zip(names, session.run(None, inputs | state)))",
        *(f"    state[{name!a}] = outputs[{pair.output!a}]" for name, pair in state.items()),
    ]
    return "\n".join(lines)


def _initial(pair: StateInfo, info: TensorInfo) -> str:
    shape = tuple(1 if isinstance(dim, str) else dim for dim in pair.shape)
    if not pair.data:
        return f"np.zeros({shape}, {info.dtype!a})"
    return f"np.frombuffer(start[{pair.input!a}], {info.dtype!a}).reshape({shape})"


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
