"""Tunes the C allocator, in processes that onnxport owns."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES = 2**27


def reuse_large_blocks() -> None:
    """Make glibc keep large freed blocks for the next tensor.

    Otherwise the kernel clears the pages of each. For a model on volumes, that is a tenth of a run.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _LARGEST_REUSED_BYTES)
        # With this, torch asks for huge pages, of which there are far fewer to fault in.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
