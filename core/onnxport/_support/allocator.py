"""Tunes the C allocator, in processes that onnxport owns."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES = 2**27


def reuse_large_blocks() -> None:
    """glibc hands each large tensor back to the kernel, which then clears the pages of the next.

    For a model on volumes, that is a tenth of the run.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _LARGEST_REUSED_BYTES)
        # With this, torch asks for huge pages, of which there are far fewer to fault in.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
