"""Keeps a case from downloading, littering or using up the machine. It guards against accidents."""

from __future__ import annotations

import os
import resource
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import psutil
import torch

MEMORY_LIMIT_BYTES = 8 * 2**30
"""Address space for each process, beyond what the imports take."""
_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}


def confine() -> None:
    """For a forked process that has a temporary folder of its own. This cannot be undone."""
    folder = tempfile.gettempdir()
    os.chdir(folder)
    # Weights that happen to be in the user's cache would change which cases can be built.
    os.environ.update(HOME=folder, TORCH_HOME=folder, XDG_CACHE_HOME=folder)
    limit = psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES
    if (highest := resource.getrlimit(resource.RLIMIT_AS)[1]) != resource.RLIM_INFINITY:
        limit = min(limit, highest)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.addaudithook(_block_sockets)
    # These open their sockets in native code, where no audit hook sees them.
    torch.distributed.init_process_group = torch.distributed.TCPStore = _refuse_network


@contextmanager
def no_other_programs() -> Iterator[None]:
    """Inside, a module cannot download or compile through another program."""
    blocked = set(_STARTS_A_PROGRAM)

    def block(event: str, arguments: tuple[Any, ...]) -> None:
        if event in blocked:
            raise PermissionError("a case may not start a program")

    sys.addaudithook(block)
    try:
        yield
    finally:
        blocked.clear()  # An audit hook cannot be removed.


def _block_sockets(event: str, arguments: tuple[Any, ...]) -> None:
    # The pipe to a child process is a pair of local sockets, which are made already connected.
    is_pipe = event == "socket.__new__" and arguments[1] == socket.AF_UNIX
    if event.startswith("socket.") and event != "socket.gethostname" and not is_pipe:
        _refuse_network()


def _refuse_network(*arguments: Any, **keywords: Any) -> NoReturn:
    raise PermissionError("a case may not use the network")
