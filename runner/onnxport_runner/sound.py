"""Reads a sound file through libsndfile in blocks, and no more than it takes to refuse it."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .containers import cut_short, require_one_sound, require_whole, wav_data
from .data import Array, require_room
from .errors import BadFile, DoesNotFit
from .extras import library

_BLOCK = 2**16
_NO_LENGTH = 2**62
"""From here on, libsndfile's count of samples means that it does not know."""
_MP3_FRAME = 1152
"""The samples by which an encoder's own count may be off."""
_PADDING = 512
"""The bytes that some programs add after the last sample."""
_FILTER_REACH = 12
"""In samples of the lower rate. That of `resample_poly` is 10."""
_UNKNOWN_FORMAT = 1
"""libsndfile's error code."""


@contextmanager
def opened_sound(path: Path, longest: Fraction | None) -> Iterator[tuple[Iterator[Array], int]]:
    """Yield the mean of the channels, in blocks, and its rate. `longest` is in seconds."""
    soundfile = library("soundfile")

    class Sequential(soundfile.SoundFile):  # type: ignore[name-defined]
        def seekable(self) -> bool:
            """Keep soundfile from seeking after each read, which fails in a FLAC with no length."""
            return False

    require_whole(path)
    require_one_sound(path)
    with _stream_of(path) as stream:
        try:
            with Sequential(stream) as sound:
                is_counted = sound.frames < _NO_LENGTH and not isinstance(stream, _UncountedMp3)
                yield _blocks(sound, sound.frames if is_counted else 0, longest), sound.samplerate
        except soundfile.LibsndfileError as error:
            if error.code == _UNKNOWN_FORMAT:
                raise BadFile(
                    "it is no WAV, FLAC, Ogg or MP3. Convert it, as in: "
                    f"ffmpeg -i sound{path.suffix} converted.wav"
                ) from error
            reason = error.error_string.removeprefix("Error : ").rstrip(".")
            raise BadFile(f"it is cut short or damaged ({reason})") from error


def require_short(count: int, rate: int, longest: Fraction | None, at_least: bool = False) -> None:
    """Raise `DoesNotFit` if so many samples last more than `longest` seconds."""
    if longest is not None and count > longest * rate:
        lasts = "longer" if at_least else f"{math.ceil(10 * count / rate) / 10} s"
        takes = f"the model takes {float(longest):g} s"
        reason = f"{takes}, and it lasts {lasts}" if at_least else f"it lasts {lasts}, and {takes}"
        raise DoesNotFit(f"{reason}. Cut it up")


def _blocks(sound: Any, declared: int, longest: Fraction | None) -> Iterator[Array]:
    """`declared` is the header's count of samples, or 0 if it has none."""
    rate, count = sound.samplerate, 0
    require_short(declared, rate, longest)
    require_room([declared])
    while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
        count += len(block)
        require_short(count, rate, longest, at_least=True)
        require_room([count])
        yield block.mean(1)
    if count < declared - (_MP3_FRAME if sound.format == "MP3" else 0):
        raise cut_short(f"after {count / rate:.1f} of its {declared / rate:.1f} s")


def resampled(blocks: Iterable[Array], rate: int, new_rate: int) -> Iterator[Array]:
    """Yield what SciPy's `resample_poly` makes of the whole sound, block by block."""
    if rate == new_rate:
        yield from blocks
        return
    resample = library("scipy.signal").resample_poly
    up, down = Fraction(new_rate, rate).as_integer_ratio()
    # Pieces start on samples that both rates share, and overlap by more than the filter's reach.
    margin = down * math.ceil(_FILTER_REACH * max(up, down) / (up * down))
    held, done = np.zeros(0, np.float32), 0
    for block in blocks:
        held = np.concatenate([held, block])
        require_room([len(held) * up / down])
        if (end := (len(held) - margin) // down * down) >= 4 * margin:
            yield resample(held, up, down)[done * up // down : end * up // down]
            held, done = held[end - margin :], margin
    if len(held):
        yield resample(held, up, down)[done * up // down :]


class _UncountedMp3(io.FileIO):
    """An MP3 without a count of its frames, which claims to be far larger than it is.

    libsndfile guesses the count from the size of the file and of its first frame, and stops
    there. With a variable bit rate, that can be a small part of the sound.
    """

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = super().seek(offset, whence)
        return super().seek(64 * position) if (offset, whence) == (0, os.SEEK_END) else position


def _stream_of(path: Path) -> BinaryIO:
    """Open the file so that libsndfile reads all of it, also if it was written to a pipe."""
    with path.open("rb") as stream:
        start = stream.read(_BLOCK)
        if start.startswith(b"ID3"):
            stream.seek(10 + sum(byte << 7 * n for n, byte in enumerate(start[9:5:-1])))
            start = stream.read(_BLOCK).lstrip(b"\0")
    is_mp3 = start[:2] >= b"\xff\xe0"
    if is_mp3 and not (b"Xing" in start[:48] or b"Info" in start[:48]):
        return _UncountedMp3(path)
    samples, length = wav_data(start) if start.startswith(b"RIFF") else (0, 0)
    if samples and _is_unfinished(path, samples + length, int.from_bytes(start[4:8], "little")):
        whole = io.BytesIO(path.read_bytes())
        whole.getbuffer()[samples - 4 : samples] = b"\xff" * 4
        return whole
    return path.open("rb")


def _is_unfinished(path: Path, end_of_samples: int, declared_bytes: int) -> bool:
    """Whether a WAV's samples go on past its header's lengths, as when its recorder died."""
    with path.open("rb") as stream:
        stream.seek(end_of_samples)
        following = stream.read(_PADDING + 1)
    is_tag = following.lstrip(b"\0").startswith((b"ID3", b"id3 ", b"TAG", b"APETAG", b"LIST"))
    return declared_bytes <= end_of_samples and len(following) > _PADDING and not is_tag
