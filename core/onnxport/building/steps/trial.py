"""Lets a plugin try steps on a raw input before it declares them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxport._runner import errors, pipeline, vocabulary
from onnxport.building.steps.assembly import as_json
from onnxport.errors import InputError
from onnxport.spec import Array


def apply_steps(steps: Sequence[Mapping[str, Any]], raw: Path | Array) -> Array:
    """Return the values that the runner makes of a file or an array with these steps.

    They start with the one that decodes, and end before the network. Compare the result with the
    framework's to learn whether they express its preparation. Raises `InputError` if the runner
    refuses a setting or the input.
    """
    try:
        parsed = vocabulary.parse([*(as_json(dict(step)) for step in steps), {"kind": "run"}])
        return pipeline.Pipeline(parsed).prepare(raw).values
    except errors.RunnerError as error:
        raise InputError(f"The steps cannot be applied. {error}") from error
