"""What surrounds every run: its checks, its journal, its result and its report."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from onnxport import journal, preflight, report
from onnxport.errors import InputError, OnnxportError
from onnxport.graph import writing
from onnxport.host.host import Host
from onnxport.host.usercode import imports_restored
from onnxport.optimize import child
from onnxport.options import Options
from onnxport.result import Result

Progress = Callable[[str], None]


def execute(
    host: Host, options: Options, progress: Progress | None, existing: Path | None = None
) -> Result:
    """Export, or verify the `existing` file."""
    started = time.monotonic()
    record = journal.Journal(progress, files_read=preflight.sources(options))
    record.files_read += [existing] if existing else []
    result = Result(host.adapter.name, notices=record.notices)
    destinations = preflight.destinations(options, writes_model=not existing)
    for flag, path in destinations.items():
        writing.require_writable(path, flag)
    writing.require_distinct(destinations.values(), record.files_read)
    try:
        with journal.recording(record), imports_restored(host.folders), child.ready() as worker:
            if options.optimize and not existing:
                worker.start()
            _work(host, options, result, record, existing)
    except OnnxportError as error:
        error.result = result
        _conclude(result, options, record, started, error)
        raise
    _conclude(result, options, record, started, None)
    return result


def _work(
    host: Host, options: Options, result: Result, record: journal.Journal, existing: Path | None
) -> None:
    preflight.check(options, writes_model=not existing)
    journal.progress("Loading PyTorch")
    from onnxport import audit, pipeline

    preflight.check_libraries(options)
    work = partial(audit.verify_file, existing) if existing else pipeline.export_model
    try:
        work(host, options, result, record)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"Cannot write a temporary file: {error.strerror}.",
            "Free some space, or set TMPDIR to a folder with room for four times the weights.",
        ) from error


def _conclude(
    result: Result,
    options: Options,
    record: journal.Journal,
    started: float,
    error: OnnxportError | None,
) -> None:
    result.seconds = round(time.monotonic() - started, 2)
    if error:
        result.verified, result.failure = False, report.failure_of(error)
    if options.report:
        writing.require_distinct([options.report], record.files_read)
        report.save(result, options.report, error)
