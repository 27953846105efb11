"""The errors that the runner raises on purpose."""

from __future__ import annotations


class RunnerError(Exception):
    """A failure with a known cause."""


class BadModel(RunnerError):
    """The ONNX file cannot be run on any input."""


class BadFile(RunnerError):
    """One input cannot be answered. Others still can."""


class DoesNotFit(BadFile):
    """The steps give a size that the network does not take."""


def brief(error: BaseException) -> str:
    """One line from another library's exception."""
    return " ".join(str(error)[:300].split()) or type(error).__name__
