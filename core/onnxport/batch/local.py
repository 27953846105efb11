"""Runs jobs on this machine. On Linux they are forked, so the imports are paid once."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import chdir, suppress

from onnxport._support import children
from onnxport.batch.job import Job, Limits, Outcome
from onnxport.batch.process import JobProcess
from onnxport.errors import OnnxportError
from onnxport.host.usermodules import imports_restored
from onnxport.optimizing.process import import_passes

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
    """Import what the jobs will need, and return whether they can be forked to share it.

    What fails to import here fails again in its own job, which reports it.
    """
    if not children.can_fork():
        return False
    for module in ("onnxport.pipeline.stages", "onnxport.pipeline.existing_file", *modules):
        with suppress(Exception):
            importlib.import_module(module)
    import_passes()
    for job in jobs:
        with suppress(OnnxportError), chdir(job.folder), imports_restored():
            host = job.recipe.host()
            host.import_framework(host.options_class._parse(job.options))
    return True
