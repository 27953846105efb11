"""One release of ONNX Runtime, in an environment of its own."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from onnxport.errors import InputError
from onnxport.runtimes.targets.external import (
    SERVERS,
    ExternalTarget,
    InstallFailed,
    installed_in_cache,
    run_installer,
)

_FIRST_FOR_NUMPY_2 = (1, 19)
_NEWEST_PYTHON = {
    (1, 11): "3.9",
    (1, 14): "3.10",
    (1, 16): "3.11",
    (1, 19): "3.12",
    (1, 23): "3.13",
}
"""For the releases up to each, the newest Python that they have wheels for."""


class OnnxRuntimeRelease(ExternalTarget):
    TAKES_VERSION = True

    def start(self) -> str:
        if not self.version:
            raise InputError(
                "--target onnxruntime needs a release. The installed one checks every file anyway.",
                "Write it like --target onnxruntime==1.17",
            )
        what = f"ONNX Runtime {self.version}"
        try:
            folder = installed_in_cache(
                f"onnxruntime-{self.version}", f"{what} with uv", self._install
            )
        except InstallFailed as error:
            raise InputError(
                f"Installing {what} failed: {error}",
                "Check that the release exists, and that uv reaches your package index.",
            ) from error
        self.command = [_python_in(folder), "-I", SERVERS / "release.py"]
        try:
            reply, _ = self.request({"call": "version"})
        except (RuntimeError, OSError) as error:
            raise InputError(
                f"{what} does not start: {error}", f"Delete {folder} to have it installed again."
            ) from error
        return f"ONNX Runtime {reply['version']} on the CPU"

    def _install(self, folder: Path) -> None:
        beside_python = sysconfig.get_path("scripts")
        if not (uv := shutil.which("uv", path=beside_python) or shutil.which("uv")):
            raise InputError(
                f"--target onnxruntime=={self.version} needs uv, to install that release.",
                "Run: pip install uv",
            )
        release = tuple(map(int, self.version.split(".")[:2]))
        numpy = ["numpy<2"] if release < _FIRST_FOR_NUMPY_2 else []
        run_installer([uv, "venv", "--no-project", "--python", _python_for(release), "."], folder)
        packages = [f"onnxruntime=={self.version}.*", *numpy]
        settings: list[str | Path] = ["--python", _python_in(folder), "--only-binary", ":all:"]
        run_installer([uv, "pip", "install", *settings, *packages], folder)


def _python_for(release: tuple[int, ...]) -> str:
    """Return the Python to install a release for: the running one, if there is a wheel for it.

    uv finds or downloads any other.
    """
    with suppress(StopIteration):
        newest = next(python for last, python in _NEWEST_PYTHON.items() if release <= last)
        if sys.version_info[:2] > tuple(map(int, newest.split("."))):
            return newest
    return sys.executable


def _python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
