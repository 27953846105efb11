"""One model of a zoo, and what became of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxport.pipeline.recipe import Recipe, Values

GOOD = ("verified", "approximation", "unverified")


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    plugin: str
    with_plugins: list[str]
    options: dict[str, Any]
    sources: list[Path]
    """The zoo and recipe files that define it."""
    state: Path
    """The file that records a success, so that the next batch can skip the job."""

    @property
    def recipe(self) -> Recipe:
        layers = [Values(self.options, self.folder)]
        return Recipe(self.folder, self.plugin, self.with_plugins, layers)


@dataclass(frozen=True)
class Limits:
    seconds: float | None = None
    memory_bytes: float | None = None


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    """One of `GOOD`, or failed, crashed, timed out, out of memory, or not run."""
    message: str = ""
    seconds: float = 0.0
    result: dict[str, Any] | None = None
    unchanged: bool = False

    @property
    def is_good(self) -> bool:
        return self.status in GOOD
