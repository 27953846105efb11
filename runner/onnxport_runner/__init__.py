"""Runs a file made by onnxport on raw images, videos and volumes, by the steps that it records.

The names in `__all__` are the whole public API. All imports inside this package are relative,
because onnxport carries a copy of it under another name.
"""

from .data import Data
from .errors import BadFile, BadModel, RunnerError
from .predictor import Predictor, load
from .step import Step

__all__ = ["BadFile", "BadModel", "Data", "Predictor", "RunnerError", "Step", "load"]
