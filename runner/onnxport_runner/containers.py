"""Tells from the lengths that a video or a sound declares whether its file is cut short.

FFmpeg and libsndfile play such a file as far as it goes, and report nothing. A count of frames
would not tell: most containers only have a duration, which may be that of a longer sound track.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Literal
from uuid import UUID

from .errors import BadFile

_ASF_HEADER = UUID("75b22630-668e-11cf-a6d9-00aa0062ce6c").bytes_le
_ASF_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MPEG_PACK = b"\0\0\1\xba"
_STARTS_OF_A_SOUND = (b"OggS\0\x02" + bytes(8), b"Xing\0\0\0\x0f", b"Info\0\0\0\x0f")
"""Ogg's first page, or the frame that has an MP3's length."""
_NEAR = 2**17
"""How far from an end of the file a header is looked for. It holds two of Ogg's largest pages."""


def require_whole(path: Path) -> None:
    """Raise `BadFile` if the file ends before its container says that it does."""
    with path.open("rb") as stream:
        if not stream.read(1):
            raise BadFile("it is empty")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for (offset, signature), declared_end in _FORMATS.items():
                is_format = content[offset : offset + len(signature)] == signature
                if is_format and declared_end(content) > len(content):
                    raise cut_short(f"after {len(content):,} bytes")


def require_one_sound(path: Path) -> None:
    """Raise `BadFile` for Oggs or MP3s that were joined as bytes, since only the first is read."""
    with (
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        may_be_joined = content[:3] in (b"Ogg", b"ID3") or content[:2] >= b"\xff\xe0"
        if may_be_joined and sum(_up_to_two(content, mark) for mark in _STARTS_OF_A_SOUND) > 1:
            raise BadFile(
                f"it is several sounds in a row. Convert it, as in: ffmpeg -i sound{path.suffix} "
                "converted.wav"
            )


def _up_to_two(content: mmap.mmap, mark: bytes) -> int:
    """Count the mark's first two places. A regular expression takes seconds for an hour of MP3."""
    first = content.find(mark, 0)
    return 0 if first < 0 else 1 + (content.find(mark, first + 1) >= 0)


def cut_short(where: str) -> BadFile:
    return BadFile(f"it is cut short {where}. Copy it again, or save what is left as a new file")


def wav_data(content: bytes | mmap.mmap) -> tuple[int, int]:
    """Return where a WAV's samples start and their declared bytes, or zeros if it has none."""
    position = 12
    while position + 8 <= len(content):
        length = _number(content, position + 4, 4, "little")
        if content[position : position + 4] == b"data":
            return position + 8, length
        position += 8 + length + length % 2
    return 0, 0


def _number(
    content: bytes | mmap.mmap, start: int, width: int, order: Literal["big", "little"] = "big"
) -> int:
    return int.from_bytes(content[start : start + width], order)


def _is_placeholder(length: int) -> bool:
    """Whether a program that wrote to a pipe put this in place of a length: about 2 or 4 GB."""
    return 0x7FFF0000 <= length <= 0x800000FF or length >= 0xFFFF0000


def _wav_end(content: mmap.mmap) -> int:
    if content[:4] == b"RF64":
        length = _number(content, 20, 8, "little")
        return 8 + length if length < 2**62 else 0
    start, length = wav_data(content)
    if content[:4] != b"RIFF" or _is_placeholder(length):
        return 0
    return start + length - 44  # Some programs count the usual header among the samples.


def _aiff_end(content: mmap.mmap) -> int:
    length = _number(content, 4, 4)
    return 0 if _is_placeholder(length) else 8 + length


def _avi_end(content: mmap.mmap) -> int:
    position = 0
    while content[position : position + 4] == b"RIFF":
        if _is_placeholder(length := _number(content, position + 4, 4, "little")):
            break
        position += 8 + length
    return position


def _mp4_end(content: mmap.mmap) -> int:
    """Only the boxes with frames or their index count, since phones append data of their own."""
    position = end = 0
    while position + 8 <= len(content):
        length = _number(content, position, 4)
        length = _number(content, position + 8, 8) if length == 1 else length
        if length < 8:
            break
        if content[position + 4 : position + 8] in (b"mdat", b"moov", b"moof"):
            end = position + length
        position += length
    return end


def _matroska_end(content: mmap.mmap) -> int:
    """A live recording leaves the length of its outer elements open, so those are entered."""
    position = 0
    while position < len(content) and content[position] >= 0x10:
        is_segment = content[position : position + 4] == _MATROSKA_SEGMENT
        # The leading zeros of an id and of a length give their width.
        position += 9 - content[position].bit_length()
        width = 9 - _number(content, position, 1).bit_length()
        unknown = 2 ** (7 * width) - 1
        length = _number(content, position, width) & unknown
        position += width + (0 if length == unknown else length)
        if is_segment and length not in (0, unknown):
            break
    return position


def _asf_end(content: mmap.mmap) -> int:
    properties = content.find(_ASF_PROPERTIES, 0, _NEAR)
    is_broadcast = _number(content, properties + 88, 1) & 1
    return 0 if properties < 0 or is_broadcast else _number(content, properties + 40, 8, "little")


def _flv_end(content: mmap.mmap) -> int:
    position = 13
    while position < len(content) and content[position] in (8, 9, 18):  # Sound, video, metadata.
        position += 15 + _number(content, position + 1, 3)
    return position - 4  # Each tag is followed by its length, which the last one may lack.


def _mpeg_end(content: mmap.mmap) -> int:
    """A program stream has no length, but the packets of its last pack have."""
    position = content.rfind(_MPEG_PACK, max(len(content) - _NEAR, 0))
    if position < 0:
        return 0
    is_mpeg_2 = _number(content, position + 4, 1) >> 6 == 1
    position += 14 + (_number(content, position + 13, 1) & 7) if is_mpeg_2 else 12
    while 0x1BB <= _number(content, position, 4) <= 0x1FF:
        position += 6 + _number(content, position + 4, 2)
    return position


def _ogg_end(content: mmap.mmap) -> int:
    """The flag for the last page is not asked for, since some recorders never set it."""
    page = content.rfind(b"OggS\0", max(len(content) - _NEAR, 0))
    lengths, count = page + 27, _number(content, page + 26, 1)
    return 0 if page < 0 else lengths + count + sum(content[lengths : lengths + count])


def _gif_end(content: mmap.mmap) -> int:
    has_trailer = b"\0;" in content[-16:].rstrip(b"\0") or content[-1:] == b";"
    return len(content) + (not has_trailer)


_FORMATS: dict[tuple[int, bytes], Callable[[mmap.mmap], int]] = {
    (8, b"WAVE"): _wav_end,
    (8, b"AIF"): _aiff_end,
    (8, b"AVI "): _avi_end,
    (4, b"ftyp"): _mp4_end,
    (4, b"moov"): _mp4_end,
    (0, b"\x1a\x45\xdf\xa3"): _matroska_end,
    (0, _ASF_HEADER): _asf_end,
    (0, b"FLV\1"): _flv_end,
    (0, _MPEG_PACK): _mpeg_end,
    (0, b"OggS"): _ogg_end,
    (0, b"GIF8"): _gif_end,
}
"""By where a format's signature stands, what gives the size that the file must at least have."""
