"""Prints what `onnxport inspect` found."""

from __future__ import annotations

import json
import textwrap
from dataclasses import asdict
from pathlib import Path

from onnxport._runner import vocabulary
from onnxport._support import context
from onnxport.graph.metadata import INNER, Record
from onnxport.graph.privacy import WITHHELD
from onnxport.report import text
from onnxport.tools.inspection import Inspection, files_of, inspect

_LONGEST = 200


def show_file(path: Path, as_json: bool) -> None:
    """Print a file, or each part of a folder."""
    with context.recording(context.RunContext()) as run:
        files = files_of(path) if path.is_dir() else {"": path}
        parts = {name: inspect(file) for name, file in files.items()}
    *earlier, last = parts.values()
    if as_json:
        found = (
            {"parts": {n: asdict(part) for n, part in parts.items()}} if earlier else asdict(last)
        )
        print(json.dumps(found | {"notices": run.notices}, indent=2, default=str))
        return
    for part in earlier:
        _show(part, [])
        print()
    _show(last, run.notices)


def _show(found: Inspection, notices: list[str]) -> None:
    print(text.one_line(str(found.path)))
    for label, words in [*_rows(found), *(("note", notice) for notice in notices)]:
        print(f"  {text.one_line(label):10}{text.one_line(words)}")
    if found.runner_code:
        code = textwrap.indent(found.runner_code, "    ")
        print(f"\nTo answer raw files, as onnxport-predict does:\n\n{code}")
    print(f"\nTo run it:\n\n{textwrap.indent(found.code, '    ')}")


def _rows(found: Inspection) -> list[tuple[str, str]]:
    opsets = ", ".join(f"{domain} {number}" for domain, number in found.opsets.items())
    rows = [*text.tensor_rows("input", found.inputs), *text.optional_rows(found.optional_inputs)]
    rows += text.tensor_rows("output", found.outputs)
    rows += text.state_rows(found.record.state if found.record else [])
    rows.append(("opset", f"{opsets.removeprefix('ai.onnx ')}; IR version {found.ir_version}"))
    rows.append(("size", ", with ".join([text.size_text(found.size_bytes), *found.data_files[:3]])))
    rows.append(("operators", ", ".join(f"{n} {name}" for name, n in found.operators.items())))
    rows += [(f"step {number}", words) for number, words in enumerate(found.steps, 1)]
    rows += [("inside", words) for words in found.steps_inside]
    for key, value in found.metadata.items():
        if key.removeprefix(INNER) == vocabulary.METADATA_KEY and found.steps:
            continue
        shown = value if len(value) <= _LONGEST else f"{value[:_LONGEST]}... (--json has it all)"
        rows.append(("metadata", f"{key}: {shown}"))
    if found.record:
        return rows + _record_rows(found.record, found.is_changed)
    return [*rows, ("made by", f"{found.producer or 'an unnamed tool'}, with no record of a check")]


def _record_rows(record: Record, is_changed: bool) -> list[tuple[str, str]]:
    made = {**record.versions, **{f"plugin {name}": v or "" for name, v in record.plugins.items()}}
    rows = [
        ("made by", ", ".join(f"{name} {version}".strip() for name, version in made.items())),
        ("options", ", ".join(f"{name}={value}" for name, value in _shown(record.options))),
        ("weights", ", ".join(f"{k} {v}" for k, v in _shown(record.weights) if k != "checkpoints")),
        *(("read", words) for words in _checkpoint_texts(record.weights.get("checkpoints"))),
    ]
    rows = [(label, words) for label, words in rows if words]
    if is_changed:
        # The checks in the record were made on another graph, so they are not shown.
        why = "the graph or the weights are not those of its record. Run onnxport verify"
        return [*rows, ("status", f"{record.status}: {why}")]
    blind = "" if record.digest else ", which cannot show a later change"
    rows.append(("status", f"{record.status}, by its own record{blind}"))
    whole = record.end_to_end
    rows += text.end_to_end_rows(whole, record.axes) if whole else []
    if record.verification:
        axes = whole.network_axes if whole else record.axes
        rows += text.verification_rows(record.verification, axes, record.approximation)
    if record.answers:
        rows.append(("answers", text.answers_text(record.answers, record.approximation)))
    return rows + text.target_rows(record.targets, record.approximation)


def _checkpoint_texts(checkpoints: object) -> list[str]:
    """Describe each checkpoint. Anyone can edit a record, so the value may be of any type."""
    entries = checkpoints if isinstance(checkpoints, list) else []
    return [
        ", ".join(f"{key} {value}" for key, value in _shown(entry))
        for entry in entries
        if isinstance(entry, dict)
    ]


def _shown(entries: dict[str, object]) -> list[tuple[str, object]]:
    return [(key, value) for key, value in entries.items() if WITHHELD not in str(value)]
