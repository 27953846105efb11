"""Holds what decord gives MMAction2 to a plain decoding by OpenCV, which the runner uses.

decord seeks to wrong frames in MPEG-2 and in H.264 inside AVI, and counts the packets that a
trimmed video never shows. Those faults are corrected. Other colours for the same frame are not.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import onnxport

_ROUNDING = 3
"""The levels by which two versions of FFmpeg differ, in codecs such as MPEG-4 that allow it."""
_STRIDE = 5
"""A frame is recognized by so many times fewer rows and columns."""


def correct_count(result: dict[str, Any], path: Path) -> str:
    """Set `total_frames` to the frames that are shown. Return a caveat if that changed it."""
    counted, result["total_frames"] = result["total_frames"], sum(1 for _ in _grabbed(path))
    if counted == result["total_frames"]:
        return ""
    return "decord miscounts the frames of some videos, so MMAction2 was given the right count."


def correct_frames(result: dict[str, Any], path: Path) -> list[str]:
    """Set `imgs` to OpenCV's frames, and return a caveat for each way in which decord's differ.

    Raises `VerificationError` if one of decord's is no frame that OpenCV finds in the video.
    """
    numbers = list(result["frame_inds"])
    wanted = {n: _frame(video) for n, video in enumerate(_grabbed(path)) if n in numbers}
    given, result["imgs"] = result["imgs"], [wanted[number] for number in numbers]
    gaps = [_levels_apart(*pair) for pair in zip(given, result["imgs"], strict=True)]
    others = [frame for frame, gap in zip(given, gaps, strict=True) if gap > _ROUNDING]
    caveats = []
    if others and not _are_in_the_video(others, path):
        raise onnxport.VerificationError(
            f"On {path.name}, the runner's OpenCV {cv2.__version__} gives colours up to "
            f"{max(gaps)} levels from those of MMAction2's decord.",
            "They differ on video that is HDR, 10-bit, wide-gamut, interlaced or odd-sized. "
            "Convert such videos to 8-bit BT.709, for --samples and for the runner alike.",
        )
    if others:
        caveats.append("decord seeks to wrong frames in some videos, so MMAction2 got OpenCV's.")
    if any(0 < gap <= _ROUNDING for gap in gaps):
        caveats.append(
            f"OpenCV and decord round some videos up to {_ROUNDING} levels apart, and MMAction2 "
            "got OpenCV's frames."
        )
    return caveats


def _are_in_the_video(frames: list[Any], path: Path) -> bool:
    unseen = [frame[::_STRIDE, ::_STRIDE] for frame in frames]
    for video in _grabbed(path):
        shown = _frame(video)[::_STRIDE, ::_STRIDE]
        if not (unseen := [frame for frame in unseen if _levels_apart(frame, shown) > _ROUNDING]):
            return True
    return False


def _levels_apart(one: Any, other: Any) -> int:
    return int(np.abs(one.astype(np.int16) - other).max()) if one.shape == other.shape else 255


def _frame(video: Any) -> Any:
    return cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)


def _grabbed(path: Path) -> Iterator[Any]:
    """Yield the open video once for each frame, with that frame grabbed."""
    video = cv2.VideoCapture(str(path.absolute()))
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    try:
        while video.grab():
            yield video
    finally:
        video.release()
