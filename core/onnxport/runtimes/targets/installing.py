"""Installs a runtime into the user's cache, once, and says so."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from onnxport._support import context
from onnxport.errors import InputError

_SECONDS_TO_INSTALL = 1500
_LONGEST_REASON = 500


class InstallFailed(Exception):
    """The installer failed. The text is the end of what it printed."""


def cached(name: str, what: str, install: Callable[[Path], None]) -> Path:
    """Return the folder of this name in the cache. If there is none, `install` fills a new one."""
    root = Path(os.environ.get("ONNXPORT_CACHE") or platformdirs.user_cache_dir("onnxport"))
    folder = root.absolute() / "targets" / name
    if folder.is_dir():
        return folder
    context.announce(f"Installing {what} into {folder}, where it stays for later runs.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder gets its name last, so that no run finds a half-made one.
        with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=folder.parent) as temporary:
            (unfinished := Path(temporary, name)).mkdir()
            install(unfinished)
            unfinished.rename(folder)
    except OSError as error:
        # Another run may have installed the same at the same time.
        if not folder.is_dir():
            raise InputError(
                f"Cannot install {what} into {folder}: {error.strerror}.",
                "Set ONNXPORT_CACHE to a folder that you can write to.",
            ) from error
    return folder


def run_installer(command: Sequence[str | Path], folder: Path) -> None:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_INSTALL,
        )
    except subprocess.TimeoutExpired as error:
        raise InstallFailed(f"It took over {_SECONDS_TO_INSTALL} s.") from error
    if done.returncode:
        raise InstallFailed(" ".join(done.stderr.split())[-_LONGEST_REASON:])
