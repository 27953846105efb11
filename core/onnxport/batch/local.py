"""Runs jobs on this machine. On Linux they are forked, so the imports are paid once."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import chdir, suppress

from onnxport.batch.job import Job, Limits, Outcome
from onnxport.batch.process import JobProcess
from onnxport.errors import OnnxportError
from onnxport.host.usercode import imports_restored
from onnxport.optimizing import child

Progress = Callable[[dict[str, str]], None]
"""Takes the step of each running job."""


def run(
    jobs: Sequence[Job], count: int, limits: Limits, progress: Progress, forked: bool
) -> Generator[Outcome]:
    waiting, running = list(jobs), list[JobProcess]()
    try:
        while waiting or running:
            while waiting and len(running) < count:
                running.append(JobProcess(waiting.pop(0), limits, forked))
            progress({process.job.name: process.step for process in running})
            time.sleep(0.02)
            for process in list(running):
                if outcome := process.poll():
                    running.remove(process)
                    yield outcome
    finally:
        for process in running:
            process.close()


def share_imports(jobs: Sequence[Job], modules: Sequence[str]) -> bool:
    """Whether jobs can be forked. What fails to import here fails again in its own job."""
    if sys.platform != "linux":
        return False
    for module in ("onnxport.pipeline.stages", "onnxport.pipeline.existing_file", *modules):
        with suppress(Exception):
            importlib.import_module(module)
    child.fork_from_now_on()
    for job in jobs:
        with suppress(OnnxportError), chdir(job.folder), imports_restored():
            host = job.recipe.host()
            host.import_framework(host.options_class._parse(job.options))
    return True
