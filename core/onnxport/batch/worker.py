"""What a job does in its own process."""

from __future__ import annotations

from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from onnxport._support import children
from onnxport._support.context import RunContext
from onnxport.batch import state
from onnxport.batch.job import Job, Outcome
from onnxport.errors import InputError, OnnxportError
from onnxport.pipeline import preflight
from onnxport.pipeline.runs import run_recipe
from onnxport.result import Result


def run_job(job: Job) -> Outcome:
    try:
        return _export(job)
    except OnnxportError as error:
        result = error.result.to_dict() if error.result else None
        return Outcome(job.name, "failed", str(error), result=result)


def _export(job: Job) -> Outcome:
    opened = state.watch_reads()
    run = RunContext(children.send, files_read=list(job.sources))
    with chdir(job.folder):
        host = job.recipe.host()
        result = run_recipe(job.recipe, host, run)
        # These import NumPy and onnx, which `onnxport batch --help` must not.
        from onnxport._runner.parts import LIST_NAME
        from onnxport.graph.store import data_files

        options = host.options_class._parse(job.options)
        written = [path.absolute() for path in preflight.destinations(options, True).values()]
        for file in (part.path for part in result.parts.values() or [result] if part.path):
            written += [file.absolute(), *data_files(file.resolve())]
        written += [result.path.absolute() / LIST_NAME] if result.path and result.parts else []
        read = {*opened, *state.imported(), *map(Path.absolute, run.files_read)} - set(job.sources)
        result = _with_absolute_paths(result)
    outcome = Outcome(job.name, result.status, "", result.seconds, result.to_dict())
    # The model is written. Without its state, the next batch only exports it again.
    with suppress(InputError, OSError):
        state.record(job, outcome, read, written)
    return outcome


def _with_absolute_paths(result: Result) -> Result:
    parts = {name: _with_absolute_paths(part) for name, part in result.parts.items()}
    return replace(result, path=result.path and result.path.absolute(), parts=parts)
