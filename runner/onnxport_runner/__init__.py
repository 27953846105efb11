"""Runs a file made by onnxport on raw inputs, such as images or texts, by its own steps.

The names in `__all__` are the whole public API. All imports inside this package are relative,
because onnxport carries a copy of it under another name.
"""

import os

from .chat import Chat
from .data import Data
from .errors import BadFile, BadModel, RunnerError
from .predictor import Predictor, load
from .step import Step
from .stream import Stream
from .text_stream import TextStream

# ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BadFile",
    "BadModel",
    "Chat",
    "Data",
    "Predictor",
    "RunnerError",
    "Step",
    "Stream",
    "TextStream",
    "load",
]
