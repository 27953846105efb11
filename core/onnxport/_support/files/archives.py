"""Opens zip files, unless they would expand out of all proportion."""

from __future__ import annotations

import zipfile
from pathlib import Path

from onnxport.errors import InputError

MAX_MEMBERS = 1_000_000
MAX_RATIO = 100
ALWAYS_ALLOWED_BYTES = 2**30
"""Up to this size any ratio is allowed, since masks and blank images compress very well."""


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open a zip file, after checking that it is safe to read whole.

    Its `extractall` writes nothing outside the folder. Raises `zipfile.BadZipFile` for any other
    kind of file.
    """
    archive = zipfile.ZipFile(path)
    members = archive.infolist()
    size = sum(member.file_size for member in members)
    if len(members) > MAX_MEMBERS or size > max(
        ALWAYS_ALLOWED_BYTES, MAX_RATIO * path.stat().st_size
    ):
        archive.close()
        raise InputError(
            f"{path} expands to {size / 1e9:.1f} GB in {len(members):,} files. The limit is "
            f"{MAX_RATIO} times its own size, in {MAX_MEMBERS:,} files.",
            "If you trust it, unpack it yourself, or save it without compression.",
        )
    return archive
