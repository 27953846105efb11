"""Reads chosen frames of a video as [frames, height, width, RGB]."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from ..containers import require_whole
from ..data import Array, Data, require_room
from ..errors import BadFile, BadModel, brief
from ..extras import library
from ..picture import is_path
from ..settings import Between
from ..step import Count, Decoder, Step

_MAX_FRAMES = 2**14
_OLDEST_OPENCV = (4, 13)
"""Earlier ones take every video's colours for BT.601, and most of today's are BT.709."""
_DECODES_INTERLACED = (5, 1)
_TRIES_AFTER_THE_END = 64


@dataclass(frozen=True, kw_only=True)
class DecodeVideo(Decoder):
    """Opens a video and counts its frames."""

    kind: ClassVar[str] = "decode_video"
    suffixes: ClassVar[tuple[str, ...]] = (
        *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm"),
        *(".mpg", ".mpeg", ".wmv", ".flv", ".gif"),
    )

    def apply(self, data: Data) -> None:
        if not is_path(data.source):
            frames = data.source = np.asarray(data.source)
            if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or not frames.size:
                raise BadFile("a video is an array of uint8 as [frames, height, width, RGB]")
            data.frame_count = len(frames)
            return
        cv2 = _opencv()
        require_whole(Path(data.source))
        with _opened(data.source) as video:
            data.frame_rate = video.get(cv2.CAP_PROP_FPS)
            if _has_deep_colors(int(video.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT))):
                data.notes.append(
                    "It has more than 8 bits for each colour, as HDR has. Other decoders give "
                    "other colours for that, so the model's framework may answer otherwise."
                )
            # The count in a header is an estimate. This goes through the packets, undecoded.
            video.set(cv2.CAP_PROP_FORMAT, -1)
            data.frame_count = sum(1 for _ in _grabbed(video))
        if not data.frame_count:
            raise BadFile("it has no frames")


@dataclass(frozen=True, kw_only=True)
class SampleFrames(Step):
    """Takes clips of frames from the video."""

    kind: ClassVar[str] = "sample_frames"

    method: Literal["spread", "uniform", "dense"] = "spread"
    clips: Count = 1
    length: Count = 1
    interval: Count = 1
    twice: bool = False
    past_the_end: Literal["loop", "repeat_last"] = "loop"
    frame_rate: Annotated[float, Between(0, 1000)] = 0.0
    dense_range: Count = 64
    dense_starts: Count = 1

    def __post_init__(self) -> None:
        count = self.clips * self.length * self.dense_starts
        if count > _MAX_FRAMES:
            raise ValueError(f"takes {count} frames, and the limit is {_MAX_FRAMES}")

    def apply(self, data: Data) -> None:
        numbers = self.frame_numbers(data.frame_count, data.frame_rate)
        if not is_path(data.source):
            data.values = data.source[numbers]
        else:
            data.values, count = _read_frames(data.source, numbers)
            # A video that was cut without encoding it again has packets that are never shown.
            if count != data.frame_count:
                data.values, _ = _read_frames(
                    data.source, self.frame_numbers(count, data.frame_rate)
                )
        data.input_size = (data.values.shape[2], data.values.shape[1])

    def frame_numbers(self, count: int, rate: float) -> Array:
        if self.method == "uniform":
            segment = (count - 1) / self.length
            starts = (segment / (self.clips + 1) * np.arange(1, self.clips + 1)).astype(int)
            return (starts[:, None] + np.rint(segment * np.arange(self.length)).astype(int)).ravel()
        span: float = (self.length - 1) * self.interval + 1
        within = np.arange(self.length) * self.interval
        if self.frame_rate:
            span = max(self.length * self.interval * (rate / self.frame_rate if rate else 1), 1)
            within = np.linspace(0, span - 1, self.length).astype(int)
        starts = self._dense(count) if self.method == "dense" else self._spread(count, span)
        clips = starts[:, None] + within
        if self.past_the_end == "loop":
            return (clips % count).astype(int).ravel()
        last = np.where(clips < count, clips, 0).max(1, keepdims=True)
        return np.where(clips < count, clips, last).astype(int).ravel()

    def _spread(self, count: int, span: float) -> Array:
        """Where each clip starts. The fractions are dropped last."""
        if self.length == 1:
            segment = count / self.clips
            starts = np.arange(self.clips) * segment
            return np.concatenate([starts + segment / 2, starts[: self.clips * self.twice]])
        last = max(count - span, 0)
        if self.clips == 1:
            return np.array([last // 2])
        gap = last / (self.clips - 1)
        numbers = np.arange(self.clips * (1 + self.twice))
        return numbers * np.floor(gap) if self.frame_rate else np.rint(numbers * gap)

    def _dense(self, count: int) -> Array:
        firsts = np.linspace(0, max(count - self.dense_range, 0), self.dense_starts, dtype=int)
        offsets = np.arange(self.clips) * (self.dense_range // self.clips)
        return (firsts[:, None] + offsets).ravel() % count


@dataclass(frozen=True)
class Frame:
    pixels: Array
    """RGB bytes."""
    seconds: float
    rate: float
    """The video's frames in a second."""


def each_frame(path: Path) -> Iterator[Frame]:
    """Decode a video frame by frame. Raises `BadFile`, at the latest where it is damaged."""
    cv2, is_empty = _opencv(), True
    try:
        require_whole(path)
        with _opened(path) as video:
            rate = video.get(cv2.CAP_PROP_FPS)
            for _ in _grabbed(video):
                pixels = cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)
                yield Frame(pixels, video.get(cv2.CAP_PROP_POS_MSEC) / 1000, rate)
                is_empty = False
    except OSError as error:
        raise BadFile(f"It cannot be read: {error.strerror}") from error
    except (BadFile, cv2.error) as error:
        raise BadFile(f"It cannot be read: {brief(error)}") from error
    if is_empty:
        raise BadFile("It cannot be read: it has no frames")


def _opencv() -> Any:
    # FFmpeg would print its own complaints about a damaged file, beside ours.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    cv2 = library("cv2")
    if _version_of(cv2) < _OLDEST_OPENCV:
        raise BadModel(
            f"OpenCV {cv2.__version__} gives wrong colours for most videos. Upgrade the package "
            "that provides it to 4.13 or later, as in: pip install -U opencv-python-headless"
        )
    return cv2


def _version_of(cv2: Any) -> tuple[int, ...]:
    return tuple(map(int, cv2.__version__.split(".")[:2]))


def _has_deep_colors(pixel_format: int) -> bool:
    """FFmpeg's tag for such a format is Y or G, its planes, its subsampling and its bits."""
    return chr(pixel_format & 255) in "YG" and 8 < pixel_format >> 24 <= 16


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    cv2, path = _opencv(), Path(source)
    # An absolute path is never taken for a URL.
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        if not video.isOpened():
            raise BadFile("it is no video, or is damaged")
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        yield video
    finally:
        video.release()


def _grabbed(video: Any) -> Iterator[int]:
    """Grab each frame in turn, and yield its number."""
    count = 0
    while video.grab():
        yield count
        count += 1
    # OpenCV reports damage as it does the end. Only after damage do further frames come.
    if any(video.grab() for _ in range(_TRIES_AFTER_THE_END)):
        raise BadFile(f"it is damaged after frame {count}. Copy it again, or encode it anew")


def _read_frames(source: Any, numbers: Array) -> tuple[Array, int]:
    """Those frames, and the number of all. It never seeks, which may land on another frame."""
    cv2, frames, count = _opencv(), np.empty(0, np.uint8), 0
    with _opened(source) as video:
        size = video.get(cv2.CAP_PROP_FRAME_HEIGHT), video.get(cv2.CAP_PROP_FRAME_WIDTH)
        require_room((len(numbers), *size, 3))
        for number in _grabbed(video):
            if (is_wanted := numbers == number).any():
                frame = cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)
                if not frames.size:
                    frames = np.zeros((len(numbers), *frame.shape), np.uint8)
                frames[is_wanted] = frame
            count = number + 1
    if not count:
        raise BadFile("no frame of the video can be decoded")
    if _version_of(cv2) < _DECODES_INTERLACED and _are_stuck(frames, numbers):
        raise BadFile(
            f"its frames are all alike, which is how OpenCV {cv2.__version__} fails on interlaced "
            "video. Upgrade OpenCV to 5.1"
        )
    return frames, count


def _are_stuck(frames: Array, numbers: Array) -> bool:
    """Whether OpenCV may have failed to convert them, and handed out one unwritten buffer."""
    are_several = frames.size > 0 and len(set(numbers)) > 1
    return are_several and all(np.array_equal(frames[0], frame) for frame in frames[1:])
