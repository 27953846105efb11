"""onnxruntime-web, whose WebAssembly builds run under Node as they do in a browser."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxport.errors import InputError
from onnxport.runtimes.targets.external import (
    SERVERS,
    ExternalTarget,
    InstallFailed,
    installed_in_cache,
    run_installer,
)
from onnxport.spec import Array

IN_WEBGPU_BUNDLE = "in the WebGPU bundle"
"""Marks a failure that the plain build does not share."""
_PACKAGE = "onnxruntime-web"
_QUIET_NPM = (
    "--ignore-scripts",
    "--no-audit",
    "--no-fund",
    "--no-update-notifier",
    "--loglevel=error",
)
"""With these, npm runs no code of the packages, and asks the registry for nothing but them."""
_FIRST_WITH_WEBGPU_BUNDLE_FOR_NODE = (1, 22)
_ROUNDING = 1e-5
"""Two builds of the same kernels may differ by this share of an output's largest value."""


class WebAssembly(ExternalTarget):
    """The plain WebAssembly build, which has the kernels for every type."""

    TAKES_VERSION = True

    def start(self) -> str:
        if not (node := shutil.which("node")):
            raise InputError(
                "--target web needs Node.js, and there is no node on the PATH.",
                "Install it from https://nodejs.org, or run: apt install nodejs npm",
            )
        package = self._package = self._users_own() or self._from_cache()
        self.command = [node, SERVERS / "web.cjs", package.parents[1], _PACKAGE]
        try:
            self.request({"call": "version"})
        except RuntimeError as error:
            raise InputError(
                f"The {_PACKAGE} in {package} does not start: {error}",
                "Install it again, or a newer Node.js.",
            ) from error
        return f"{_PACKAGE} {_version_of(package)} in WebAssembly"

    def _users_own(self) -> Path | None:
        """Return the package that Node would find from here, if its version fits."""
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
            return (
                installed_in_cache(wanted, f"{wanted} with npm", install)
                / "node_modules"
                / _PACKAGE
            )
        except InstallFailed as error:
            raise InputError(
                f"Installing {wanted} failed: {error}", f"In this folder, run: npm install {wanted}"
            ) from error


class Web(WebAssembly):
    """The plain build together with the WebGPU bundle's, which runs whatever the GPU does not.

    The second lacks some types. It must load and run each file, and agree with the first.
    """

    _webgpu: ExternalTarget | None = None

    def start(self) -> str:
        description = super().start()
        release = tuple(map(int, _version_of(self._package).split(".")[:2]))
        if release < _FIRST_WITH_WEBGPU_BUNDLE_FOR_NODE:
            return description
        self._webgpu = ExternalTarget()
        self._webgpu.command = [*self.command[:-1], f"{_PACKAGE}/webgpu"]
        return f"{description} (the plain and the WebGPU bundle)"

    def activate(self, path: Path) -> None:
        super().activate(path)
        if self._webgpu:
            with _blaming_the_bundle():
                self._webgpu.activate(path)

    def infer(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        results = super().infer(inputs, outputs)
        if self._webgpu:
            with _blaming_the_bundle():
                others = self._webgpu.infer(inputs, outputs)
                for name, one, other in zip(outputs, results, others, strict=True):
                    if not _are_alike(one, other):
                        raise RuntimeError(f"{name} is not what the plain build gives")
        return results

    def deactivate(self) -> None:
        super().deactivate()
        if self._webgpu:
            self._webgpu.deactivate()


@contextmanager
def _blaming_the_bundle() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"{IN_WEBGPU_BUNDLE}, {error}") from error


def _are_alike(one: Array, other: Array) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    limit = _ROUNDING * float(np.abs(one[np.isfinite(one)]).max(initial=0))
    return np.allclose(one, other, rtol=0, atol=limit, equal_nan=True)


def _version_of(package: Path) -> str:
    return json.loads((package / "package.json").read_bytes())["version"]
