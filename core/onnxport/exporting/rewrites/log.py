"""Keeps track of what was rewritten, and of the rewrites that failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxport._torch.capture import surviving_errors
from onnxport.errors import brief


class RewriteLog:
    """Keeps track of what was rewritten, and of the rewrites that failed."""

    def __init__(self) -> None:
        self.used: list[str] = []
        self.failures: dict[str, str] = {}
        """By the description of a rewrite, why it failed."""

    def attempt(
        self, description: str, rewritten: Callable[[], Any], original: Callable[[], Any]
    ) -> Any:
        """Call `rewritten`, and fall back to `original` if that raises or is `NotImplemented`."""
        try:
            with surviving_errors():
                result, failure = rewritten(), None
        except Exception as error:
            result, failure = NotImplemented, brief(error, 120)
        if result is not NotImplemented:
            self.used.append(description)
            return result
        result = original()
        # This is not reached if torch refuses the call too, which is no fault of the rewrite.
        if failure is not None:
            self.failures.setdefault(description, failure)
        return result
