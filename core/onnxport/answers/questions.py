"""Writes questions with their contexts, for a check of the answers."""

from __future__ import annotations

import json
from pathlib import Path

from onnxport._runner import pipeline
from onnxport._runner.steps.questions import TokenizeWindows

_FACTS = "The old bridge over the Vltava in Prague was finished in 1402. Marie's café isn't far."


def write_questions(steps: pipeline.Pipeline, folder: Path) -> None:
    """Write pairs if the steps answer questions: a plain one, an odd one, and a long one."""
    step = next((step for step in steps.steps if isinstance(step, TokenizeWindows)), None)
    if step is None:
        return
    added = [token.content for _, token in sorted(step.loaded.get_added_tokens_decoder().items())]
    long = " ".join(f"Room {n} has {n * 37 % 101} chairs." for n in range(step.max_length))
    offsets = step.loaded.encode(long, add_special_tokens=False).offsets
    pairs = {
        "question": ["Which river is in Prague?", _FACTS],
        "odd-question": ["Who is it?", f"  Ünï\u0301 \t猫🙂 ﬁ ' s\n{' b'.join(added[-2:])} c"],
        # The context fills one window and a half, so the last is a short one.
        "long-question": ["Which room has 37?", long[: offsets[step.max_length * 3 // 2][1]]],
    }
    for name, pair in pairs.items():
        (folder / f"{name}.jsonl").write_text(json.dumps(pair))
