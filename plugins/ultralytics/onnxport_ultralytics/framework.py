"""Imports Ultralytics so that it downloads, installs, reports and saves nothing."""

from __future__ import annotations

import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from onnxport import InputError

_SWITCHES = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def import_ultralytics() -> str:
    """Import Ultralytics, unless the program has, and return its version."""
    if "ultralytics" not in sys.modules:
        if importlib.util.find_spec("ultralytics") is None:
            raise InputError("Ultralytics is not installed.", "Run: pip install ultralytics")
        with (
            _keeping_other_libraries(),
            tempfile.TemporaryDirectory(prefix="onnxport-") as folder,
            patch.dict(os.environ, _SWITCHES, YOLO_CONFIG_DIR=folder),
        ):
            importlib.import_module("ultralytics.utils.events")
    return str(sys.modules["ultralytics"].__version__)


@contextmanager
def _keeping_other_libraries() -> Iterator[None]:
    """Undo what the import sets in other libraries. Its `Image.open` installs packages."""
    import cv2
    import numpy as np
    import torch
    from PIL import Image

    with ExitStack() as stack:
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(np.printoptions())
        for owner, name in ((torch, "save"), (Image, "open")):
            stack.callback(setattr, owner, name, getattr(owner, name))
        yield


@contextmanager
def contained() -> Iterator[None]:
    """Send Ultralytics' log to ours, and keep it from changing the number of threads."""
    import torch

    log = logging.getLogger("ultralytics")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(patch.dict(os.environ))
        ours = logging.getLogger("onnxport.frameworks")
        stack.enter_context(patch.multiple(log, handlers=[], parent=ours, propagate=True))
        yield
