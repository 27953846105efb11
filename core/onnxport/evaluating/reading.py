"""Chooses the task that a model's steps answer, and reads the data for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxport._runner import pipeline
from onnxport.errors import InputError
from onnxport.evaluating.task import Task

Reader = Callable[[Path, pipeline.Pipeline, Mapping[str, Any]], Task[Any]]
"""Takes the data, the steps, and the file's metadata, such as its `labels`."""

READERS: dict[str, Reader] = {}
"""By the kind of the last step."""


def read_task(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    if not path.exists():
        raise InputError(f"The data at {path} do not exist.", "Check the path.")
    return READERS[steps.steps[-1].kind](path, steps, metadata)
