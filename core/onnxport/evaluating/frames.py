"""A video that is kept as a folder of pictures, which datasets call raw frames."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxport.spec import Array

_FRAME = re.compile(r"(?i)(?!\.|flow_|[xy]_).*?(\d+)\.(jpe?g|png|bmp)")
"""Optical flow is extracted into the same folder."""


@dataclass(frozen=True)
class Frames:
    """The runner takes it as an array, so the pictures are read only when it is their turn."""

    folder: Path
    count: int

    def __array__(self, *_: Any, **__: Any) -> Array:
        named = filter(None, (_FRAME.fullmatch(file.name) for file in self.folder.iterdir()))
        names = [found[0] for found in sorted(named, key=lambda found: int(found[1]))]
        if len(names) < self.count:
            raise ValueError(f"it has {len(names)} frames, and the list says {self.count}")
        return np.stack([_pixels(self.folder / name) for name in names[: self.count]])


def _pixels(path: Path) -> Array:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))
