"""Imports a codec or a geometry library when a step first needs it."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

from .errors import BadModel, brief

_PACKAGES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "jinja2": "jinja2",
    "nibabel": "nibabel",
    "pyclipper": "pyclipper",
    "scipy": "scipy",
    "soundfile": "soundfile",
    "tokenizers": "tokenizers",
}


@cache
def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        package = _PACKAGES[name.partition(".")[0]]
        raise BadModel(
            f"This file's steps need {package} ({brief(error)}). Run: pip install {package}"
        ) from error
