"""Renders a chat template, which is a stranger's code, in a process with limits."""

from __future__ import annotations

import atexit
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from . import template_process
from .errors import BadFile, BadModel, brief
from .extras import library

_SAFE_JINJA = [3, 1, 6]
"""Earlier ones have known ways out of the sandbox."""
_CURE = "Give a bare prompt with --raw"


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Return the text that a template writes. Raises `BadFile` if it fails or meets a limit."""
    try:
        request = json.dumps([source, variables])
    except (TypeError, ValueError, RecursionError) as error:
        raise BadFile(f"messages may hold only what JSON can: {brief(error)}") from error
    started = time.monotonic()
    if not (line := _RENDERER.ask(request)):
        if time.monotonic() - started >= template_process.SECONDS:
            raise BadFile(f"the chat template takes over {template_process.SECONDS} s. {_CURE}")
        raise BadFile(f"the chat template ends the process that renders it. {_CURE}")
    if "error" in (reply := json.loads(line)):
        raise BadFile(f"the chat template {reply['error']}")
    return reply["text"]


class _Renderer:
    """Keeps one process for all templates, since starting it takes as long as twenty tokens."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def ask(self, request: str) -> bytes:
        """Send a line, and return the reply. That is empty if the process has ended."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _started()
            reply = b""
            try:
                with suppress(OSError):
                    self._process.stdin.write(f"{request}\n".encode())
                    self._process.stdin.flush()
                    reply = self._process.stdout.readline()
            finally:
                # After an interrupt, the next request would get this one's reply.
                if not reply.endswith(b"\n"):
                    reply = b""
                    self.stop()
            return reply

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with suppress(OSError), process:
                process.kill()


def _started() -> subprocess.Popen[bytes]:
    version = library("jinja2").__version__
    if list(map(int, re.findall(r"\d+", version))) < _SAFE_JINJA:
        raise BadModel(f"The sandbox of jinja2 {version} has holes. Run: pip install -U jinja2")
    command = [sys.executable, "-I", "-S", template_process.__file__, *map(str, sys.path)]
    pipe = subprocess.PIPE
    try:
        # In a session of its own, it is not hit by the Ctrl-C that only ends an answer.
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        raise BadModel(f"No process starts for the template: {brief(error)}. {_CURE}.") from error


_RENDERER = _Renderer()
atexit.register(_RENDERER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RENDERER.forget)
