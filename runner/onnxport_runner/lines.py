"""An answer as one line, for people or as JSON."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import numpy as np

from .data import Answer, Array

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""They move the cursor, or reorder a line."""


def json_line(file: str, answer: Answer) -> str:
    """Write an answer as JSON.

    A mask is too large for a line, so its shape and the size of each label stand for it. That of a
    detection is written as its runs.
    """
    if "mask" in answer:
        mask = answer["mask"]
        answer = answer | {"mask": {"shape": mask.shape, "counts": _counts(mask)}}
    if "boxes" in answer:
        boxes = [b | {"mask": _runs(b["mask"])} if "mask" in b else b for b in answer["boxes"]]
        answer = answer | {"boxes": boxes}
    return json.dumps(_plain({"file": file, **answer}))


def summary(answer: Answer) -> str:
    if "label" in answer or "text" in answer:
        words = answer.get("label", answer.get("text"))
        score = f" ({answer['score']:.3f})" if "score" in answer else ""
        return f"{'no label' if words is None else words}{score}"
    if "answer" in answer:
        return f"{answer['answer'] or 'no answer'} ({answer['score']:.3f})"
    if "entities" in answer:
        return ", ".join(f"{e['word']} ({e['label']})" for e in answer["entities"]) or "no entities"
    if "boxes" in answer:
        return ", ".join(f"{b['label']} ({b['score']:.3f})" for b in answer["boxes"]) or "no boxes"
    if "polygons" in answer:
        return f"{len(answer['polygons'])} regions"
    if "mask" in answer:
        counts = [f"{n} of label {label}" for label, n in _counts(answer["mask"]).items()]
        return ", ".join([f"mask {list(answer['mask'].shape)}", *counts])
    return ", ".join(
        f"{name} {list(value.shape) if isinstance(value, np.ndarray) else value}"
        for name, value in answer.get("outputs", answer).items()
        if name not in ("notes", "truncated", "frame", "time")
    )


def printable(text: str) -> str:
    """Names and labels come from files, and must not move the cursor or fake a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def readable(text: str) -> str:
    """Escape what could steer a terminal, but keep the lines and tabs of a generated text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def segment_lines(answer: Answer) -> list[str]:
    return [
        f"[{_clock(segment['start'])} --> {_clock(segment['end'])}] {segment['text'].strip()}"
        for segment in answer["segments"]
    ]


def _clock(seconds: float) -> str:
    return f"{seconds // 60:02.0f}:{seconds % 60:05.2f}"


def _counts(mask: Array) -> dict[str, int]:
    counts = np.bincount(mask.ravel(order="K")) if mask.dtype == np.uint8 else ()
    return {str(label): int(count) for label, count in enumerate(counts) if count}


def _runs(mask: Array) -> Answer:
    """Encode a mask as COCO does: the lengths of its runs, down each column, starting outside."""
    used = np.flatnonzero(mask.any(0))
    first, last = (used[0], used[-1]) if used.size else (0, -1)
    values = mask[:, first : last + 1].ravel(order="F")
    changes = np.flatnonzero(np.diff(values, prepend=False, append=False)) + first * len(mask)
    ends = np.union1d(changes, [mask.size])
    return {"size": mask.shape, "counts": np.diff(ends, prepend=0)}


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so those become null."""
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if is_finite else _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
