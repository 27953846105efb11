"""The errors that onnxport raises on purpose, and helpers that keep their messages short."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxport.result import LayerError, Result


@dataclass(frozen=True)
class Suggestion:
    """Options that may cure an error. They are shown only after a trial with them has succeeded."""

    wording: str
    """The start of a sentence that ends in the flags."""
    options: Mapping[str, Any]
    """By field. `dynamic` and `accept` add to the user's own, but beside `static`, `dynamic` has
    all the axes that stay free."""
    capture: str | None = None
    """The exporter and mode that are expected to work, so that the trial can skip the others."""
    is_measured_range: bool = False
    """The options narrow an axis to the sizes at which a wrong file was found to be right."""


class OnnxportError(Exception):
    """A failure with a known cause. `fix` says what to do about it."""

    exit_code = 1
    result: Result | None = None
    """What was known when the run stopped."""
    suggestions: Sequence[Suggestion] = ()
    """Untested cures, best first. The pipeline tries them, and adds one that works to `fix`."""

    def __init__(
        self, message: str, fix: str = "", *, suggestions: Iterable[Suggestion] = ()
    ) -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix
        self.suggestions = tuple(suggestions)

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}".rstrip()


class InputError(OnnxportError):
    """An option, a file or a plugin is not usable."""

    exit_code = 2


class ExportError(OnnxportError):
    """The model could not be turned into an ONNX graph."""


class VerificationError(OnnxportError):
    """The file could not be shown to compute what the model computes."""


class Mismatch(VerificationError):
    """The file and the model disagree on `inputs`."""

    def __init__(
        self,
        message: str,
        fix: str = "",
        *,
        suggestions: Iterable[Suggestion] = (),
        stage: str | None = None,
        safe_dynamic: Iterable[str] = (),
        inputs: dict[str, Any] | None = None,
        layers: Iterable[LayerError] = (),
    ) -> None:
        super().__init__(message, fix, suggestions=suggestions)
        self.stage = stage
        self.safe_dynamic = list(safe_dynamic)
        self.inputs = inputs or {}
        self.layers = list(layers)


def brief(error: BaseException, limit: int = 300) -> str:
    """Return one line from another library's exception, whose text can run to megabytes."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)[:20_000]).strip().splitlines()
    text = lines[0] if lines else ""
    if "TorchScript interpreter" in text:
        return lines[-1][:limit]
    if text.endswith(":") and len(lines) > 1:
        text += " " + lines[1].strip()
    text = text if len(text) <= limit else text[:limit] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def listing(names: Iterable[object], limit: int = 6) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]}? " if close else ""
