"""Writes masks, pictures and videos, each whole or not at all, and knows them again later.

Each file carries a stamp with a hash of its values. So a later run can tell its own earlier answer
from a file of the user's, and from an answer that somebody has corrected since.
"""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .containers import require_whole
from .data import Array
from .errors import BadFile
from .extras import library
from .steps.volumes import NIFTI_SUFFIXES

VIDEO_SUFFIX = ".mp4"
_USUAL_RATE = 25.0


def mask_suffix(source: Path) -> str:
    return next((end for end in NIFTI_SUFFIXES if source.name.lower().endswith(end)), ".png")


def write_mask(mask: Array, volume: Any, path: Path) -> None:
    """`volume` is the nibabel image that the mask is of, if it is of one."""
    if path.suffix.lower() == ".npy":
        np.save(content := io.BytesIO(), mask)
        # NumPy reads no further than the end of the array.
        _write_whole(path, lambda draft: draft.write_bytes(content.getvalue() + _stamp(mask)))
    elif path.name.lower().endswith(NIFTI_SUFFIXES):
        _write_whole(path, _as_volume(mask, volume).to_filename)
    elif path.suffix.lower() == ".png" and mask.dtype == np.uint8 and mask.shape[2:] in ((), (3,)):
        write_picture(library("PIL.Image").fromarray(np.ascontiguousarray(mask)), path)
    else:
        raise BadFile(
            f"{path.name} cannot hold a mask of {mask.dtype} {list(mask.shape)}. Give --out a "
            "name that ends in .npy or .nii.gz."
        )


def write_picture(image: Any, path: Path) -> None:
    """Write a Pillow image as PNG or JPEG."""
    if path.suffix.lower() == ".png":
        stamp = {"pnginfo": library("PIL.PngImagePlugin").PngInfo()}
        stamp["pnginfo"].add_text("comment", _stamp(np.asarray(image)).decode())
    else:
        # JPEG changes the values, and the stamp is about those that are read back.
        image.save(content := io.BytesIO(), "jpeg")
        stamp = {"comment": _stamp(np.asarray(library("PIL.Image").open(content)))}
    _write_whole(path, lambda draft: image.save(draft, **stamp))


def write_video(frames: Iterable[tuple[Array, float]], path: Path) -> None:
    """Write RGB frames, each with the video's rate, as an MP4. The first sets the size."""
    cv2 = library("cv2")

    def write(draft: Path) -> None:
        writer, size = cv2.VideoWriter(), None
        try:
            for pixels, rate in frames:
                if size is None:
                    # The codec takes only even sides, and OpenCV would cut an odd one short.
                    size = [side + side % 2 for side in pixels.shape[1::-1]]
                    codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), rate if rate > 0 else _USUAL_RATE
                    draft.touch()  # OpenCV would not say why it cannot write there.
                    if not writer.open(str(draft.absolute()), cv2.CAP_FFMPEG, codec, rate, size):
                        raise BadFile(f"{path} cannot be written: OpenCV has no encoder for it")
                writer.write(cv2.cvtColor(cv2.resize(pixels, size), cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        require_whole(draft)  # OpenCV does not report a full disk.
        stamp = _video_stamp(np.memmap(draft, mode="r"))
        with draft.open("ab") as stream:
            stream.write(stamp)

    _write_whole(path, write)


def is_earlier_answer(path: Path) -> bool:
    """Whether this runner wrote the file, and its values are unchanged."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as stream:
                return _stamp(np.load(stream)) == stream.read()
        if path.suffix.lower() == VIDEO_SUFFIX:
            content, length = np.memmap(path, mode="r"), len(_video_stamp(np.empty(0)))
            return _video_stamp(content[:-length]) == content[-length:].tobytes()
        if path.name.lower().endswith(NIFTI_SUFFIXES):
            volume = library("nibabel").load(path)
            return volume.header["descrip"].item() == _stamp(np.asarray(volume.dataobj))
        with library("PIL.Image").open(path) as image:
            comment = image.info["comment"]
            return os.fsencode(comment) == _stamp(np.asarray(image))
    except Exception:  # Codecs raise errors of every type on a file that is not theirs.
        return False


def _stamp(values: Array) -> bytes:
    # Transposed, a volume is in NIfTI's own order, and needs no copy when it is read.
    digest = hashlib.sha256(np.ascontiguousarray(values.T).data)
    return f"onnxport-predict {digest.hexdigest()[:32]}".encode()


def _video_stamp(content: Array) -> bytes:
    """Return the stamp as an MP4's box of free space, which players skip."""
    box = b"free" + _stamp(content)
    return (4 + len(box)).to_bytes(4) + box


def _as_volume(mask: Array, volume: Any) -> Any:
    if volume is None:
        image = library("nibabel").Nifti1Image(mask, np.eye(4), dtype=mask.dtype)
    else:
        # Only the geometry is taken over. The rest of a header describes the scan's own values.
        image = type(volume)(mask, volume.affine, dtype=mask.dtype)
        image.set_qform(*volume.get_qform(coded=True))
        image.set_sform(*volume.get_sform(coded=True))
        image.header["xyzt_units"] = volume.header["xyzt_units"] % 8  # Higher bits are for time.
    image.header["descrip"] = _stamp(mask)
    return image


def _write_whole(path: Path, write: Callable[[Path], object]) -> None:
    draft = path.with_name(f".{os.getpid()}-{path.name[-20:].lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadFile(f"{path} cannot be written: {error.strerror or error}") from error
