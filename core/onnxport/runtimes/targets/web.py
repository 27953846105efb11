"""onnxruntime-web, whose WebAssembly build runs under Node as it does in a browser."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from onnxport.errors import InputError
from onnxport.runtimes.targets.installing import InstallFailed, cached, run_installer
from onnxport.runtimes.targets.piped import SERVERS, PipedTarget

_PACKAGE = "onnxruntime-web"
_QUIET_NPM = (
    "--ignore-scripts",
    "--no-audit",
    "--no-fund",
    "--no-update-notifier",
    "--loglevel=error",
)
"""With these, npm runs no code of the packages, and asks the registry for nothing but them."""


class Web(PipedTarget):
    TAKES_VERSION = True

    def start(self) -> str:
        if not (node := shutil.which("node")):
            raise InputError(
                "--target web needs Node.js, and there is no node on the PATH.",
                "Install it from https://nodejs.org, or run: apt install nodejs npm",
            )
        package = self._users_own() or self._from_cache()
        self.command = [node, SERVERS / "web.cjs", package.parents[1]]
        try:
            self.request({"call": "version"})
        except RuntimeError as error:
            raise InputError(
                f"The {_PACKAGE} in {package} does not start: {error}",
                "Install it again, or a newer Node.js.",
            ) from error
        return f"{_PACKAGE} {_version_of(package)} in WebAssembly"

    def _users_own(self) -> Path | None:
        """The one that Node would find from the working directory, if its version fits."""
        for folder in (Path.cwd(), *Path.cwd().parents):
            package = folder / "node_modules" / _PACKAGE
            if (package / "package.json").is_file():
                fits = not self.version or f"{_version_of(package)}.".startswith(f"{self.version}.")
                return package if fits else None
        return None

    def _from_cache(self) -> Path:
        wanted = f"{_PACKAGE}@{self.version or 'latest'}"

        def install(folder: Path) -> None:
            if not (npm := shutil.which("npm")):
                raise InstallFailed("There is no npm on the PATH.")
            run_installer([npm, "install", "--prefix", folder, *_QUIET_NPM, wanted], folder)

        try:
            return cached(wanted, f"{wanted} with npm", install) / "node_modules" / _PACKAGE
        except InstallFailed as error:
            raise InputError(
                f"Installing {wanted} failed: {error}", f"In this folder, run: npm install {wanted}"
            ) from error


def _version_of(package: Path) -> str:
    return json.loads((package / "package.json").read_bytes())["version"]
