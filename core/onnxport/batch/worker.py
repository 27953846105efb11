"""A job's own process. It finds the job in its folder, and leaves the outcome there."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from contextlib import chdir, suppress
from pathlib import Path

from onnxport._support.context import RunContext
from onnxport.batch import state
from onnxport.batch.job import Job, Outcome
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.pipeline import preflight
from onnxport.pipeline.runs import follow

JOB, STEP, OUTCOME, LOG, TEMPORARY = "job", "step", "outcome", "log", "tmp"


def work(folder: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder / TEMPORARY)  # the batch removes it
    job: Job = pickle.loads((folder / JOB).read_bytes())
    record = RunContext(lambda step: (folder / STEP).write_text(step, errors="replace"))  # type: ignore[arg-type]
    try:
        outcome = _export(job, record)
    except OnnxportError as error:
        outcome = Outcome(
            job.name, "failed", str(error), 0, error.result.to_dict() if error.result else None
        )
    except MemoryError:
        outcome = Outcome(job.name, "out of memory", "An allocation failed.")
    except Exception as error:
        outcome = Outcome(job.name, "crashed", brief(error))
    (folder / OUTCOME).write_bytes(pickle.dumps(outcome))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _export(job: Job, record: RunContext) -> Outcome:
    opened = state.watch_reads()
    record.files_read += job.sources
    with chdir(job.folder):
        host = job.recipe.host()
        result = follow(job.recipe, host, record)
        from onnxport.graph.store import data_files

        options = host.options_class._parse(job.options)
        made = [path.absolute() for path in preflight.destinations(options, True).values()]
        made += data_files(options.output_path().resolve())
        named = map(Path.absolute, record.files_read)
        read = {*opened, *state.imported(), *named} - set(job.sources)
        result.path = options.output_path().absolute()
    outcome = Outcome(job.name, result.status, "", result.seconds, result.to_dict())
    with suppress(InputError, OSError):  # the model is written; it will only be made again
        state.record(job, outcome, read, made)
    return outcome


if __name__ == "__main__":
    work(Path(sys.argv[1]))
