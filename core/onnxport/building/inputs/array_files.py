"""Reads .npy and .npz files, whatever their headers claim."""

from __future__ import annotations

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from onnxport._support.files.archives import open_archive
from onnxport._support.files.lookalikes import require_real_file
from onnxport.spec import Array

SUFFIXES = (".npy", ".npz")
ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged file may raise."""
LARGEST_IN_MEMORY_BYTES = 2**26


def read(file: Path) -> dict[str, Array]:
    """Read the arrays of a .npy or .npz file, by name."""
    if not require_real_file(file, "an array").startswith(b"PK"):
        size = file.stat().st_size
        with file.open("rb") as stream:
            if size <= LARGEST_IN_MEMORY_BYTES:
                return {"arr_0": _array(stream, size)}
        # A large stack is mapped, and then read one batch at a time.
        return {"arr_0": npy.open_memmap(file, "r")}
    with open_archive(file) as archive:
        return {
            member.filename.removesuffix(".npy"): _array(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def _array(stream: IO[bytes], size: int) -> Array:
    """Read one array from a stream of `size` bytes.

    Checks the header first, because NumPy allocates whatever it claims before reading.
    """
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if math.prod(shape) * dtype.itemsize > size and not dtype.hasobject:
        raise ValueError(f"it is cut short, with too few bytes for the shape {list(shape)}")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
