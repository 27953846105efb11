import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


class Dask:
    """Dask's own processes on the loopback address, so that a test can kill or freeze one."""

    def __init__(self):
        self.processes = []

    def start(self, role, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.processes.append(psutil.Popen(command, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def scheduler(self):
        process = self.start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        deadline = time.monotonic() + 120
        while True:
            with suppress(OSError, ValueError):
                return process, json.loads(Path("scheduler.json").read_text())["address"]
            assert time.monotonic() < deadline
            time.sleep(0.1)


@pytest.fixture
def dask():
    yield (started := Dask())
    for process in started.processes:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait(10)
