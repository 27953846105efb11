"""File names for native libraries."""

from __future__ import annotations

import os
from pathlib import Path


def native_name(path: Path) -> str:
    """Return the path as text that onnx and ONNX Runtime can open.

    They encode a name as UTF-8, even where the locale is ASCII or Latin-1.
    """
    return os.fsencode(path).decode(errors="surrogateescape")
