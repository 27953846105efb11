"""Targets that run in another program, such as Node or another environment's Python.

That program is installed into the user's cache once, and is then driven over a pipe. Each message,
in both directions, is a line of JSON followed by the bytes of the `tensors` that it lists. The
programs that answer are in `servers/`, and end when their input does.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from onnxport._support import context
from onnxport.errors import InputError
from onnxport.graph import store
from onnxport.runtimes.targets.base import TargetRuntime
from onnxport.spec import Array

SERVERS = Path(__file__).parent / "servers"
_SECONDS_TO_INSTALL = 1500
_LONGEST_REASON = 500


class ExternalTarget(TargetRuntime):
    command: Sequence[str | Path] = ()
    """Set this before the first request."""
    _server: subprocess.Popen[bytes] | None = None
    _loaded: dict[str, Any] | None = None

    def activate(self, path: Path) -> None:
        data_files = store.locations(store.load(path, weights=False))
        load = {
            "call": "load",
            "path": str(path),
            "data_files": data_files,
            "threads": self.threads,
        }
        self.request(load)
        self._loaded = load

    def infer(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        return self._run(inputs, outputs)[1]

    def time_call(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> float:
        return self._run(inputs, outputs)[0]["seconds"]

    def deactivate(self) -> None:
        self._loaded = None
        if self._server:
            self.request({"call": "unload"})

    def _run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str]
    ) -> tuple[dict[str, Any], list[Array]]:
        if self._server is None and self._loaded:
            self.request(self._loaded)
        return self.request({"call": "run", "outputs": list(outputs)}, inputs)

    def request(
        self, message: Mapping[str, Any], tensors: Mapping[str, Array] | None = None
    ) -> tuple[dict[str, Any], list[Array]]:
        server, tensors = self._server or self._start_server(), tensors or {}
        assert server.stdin and server.stdout
        listed = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "bytes": array.nbytes}
            for name, array in tensors.items()
        ]
        with suppress(OSError):  # If the server is dead, its missing answer shows it.
            server.stdin.write(json.dumps({**message, "tensors": listed}).encode() + b"\n")
            server.stdin.writelines(array.tobytes() for array in tensors.values())
            server.stdin.flush()
        if not (line := server.stdout.readline()):
            raise RuntimeError(self._cause_of_death(server))
        reply = json.loads(line)
        if "error" in reply:
            if reply.get("is_fatal"):
                server.kill()
                server.wait()
                self._server = None
            raise RuntimeError(reply["error"])
        arrays = []
        for part in reply["tensors"]:
            if len(content := server.stdout.read(part["bytes"])) < part["bytes"]:
                raise RuntimeError(self._cause_of_death(server))
            arrays.append(np.frombuffer(content, part["dtype"]).reshape(part["shape"]))
        return reply, arrays

    def _start_server(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the server)
        self._server = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        return self._server

    def _cause_of_death(self, server: subprocess.Popen[bytes]) -> str:
        self._server, code = None, server.wait()
        if code < 0:
            return f"it crashed ({signal.strsignal(-code)})"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line.strip() for line in lines if "Error" in line and len(line) < 500]
        return f"it crashed (exit {code})" + (f": {errors[-1]}" if errors else "")


class InstallFailed(Exception):
    """The installer failed. The text is the end of what it printed."""


def installed_in_cache(name: str, what: str, install: Callable[[Path], None]) -> Path:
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
