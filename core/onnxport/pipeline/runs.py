"""What surrounds every run: its checks, its journal, its result and its report."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

from onnxport._support import context
from onnxport._support.files import writing
from onnxport.errors import ExportError, InputError, OnnxportError
from onnxport.host.host import Host
from onnxport.host.surroundings import surroundings_restored
from onnxport.host.usercode import imports_restored
from onnxport.optimizing import child
from onnxport.options import Options
from onnxport.pipeline import preflight
from onnxport.pipeline.recipe import Recipe
from onnxport.pipeline.recipe import save as save_recipe
from onnxport.report import saving
from onnxport.result import Result

Progress = Callable[[str], None]


def follow(
    recipe: Recipe, host: Host, record: context.RunContext, existing: Path | None = None
) -> Result:
    """Execute a recipe in its folder. The result's path starts from the caller's."""
    caller = Path.cwd()
    record.files_read += [layer.source.resolve() for layer in recipe.layers if layer.source]
    options = host.options_class._parse(recipe.values(host.options_class))
    if recipe.folder == caller:
        return execute(host, options, record, existing)
    existing = existing and existing.absolute()
    try:
        with chdir(recipe.folder):
            result = execute(host, options, record, existing)
    except InputError as error:
        error.fix = f"{error.fix}\nThe recipe's paths start from {recipe.folder}".strip()
        raise
    result.path = result.path and Path(os.path.relpath(recipe.folder / result.path, caller))
    return result


def execute(
    host: Host, options: Options, record: context.RunContext, existing: Path | None = None
) -> Result:
    """Export, or verify the `existing` file."""
    started = time.monotonic()
    record.files_read += preflight.sources(options)
    record.files_read += [Path(plugin.reference) for plugin in host.plugins if plugin.folder]
    record.files_read += [existing] if existing else []
    result = Result(host.adapter.name, notices=record.notices)
    destinations = preflight.destinations(options, writes_model=not existing)
    for flag, path in destinations.items():
        writing.require_writable(path, flag)
    writing.require_distinct(destinations.values(), record.files_read)
    try:
        with (
            context.recording(record),
            surroundings_restored(),
            imports_restored(host.folders),
            child.ready() as worker,
        ):
            if options.optimize and not existing:
                worker.start()
            _work(host, options, result, record, existing)
    except OnnxportError as error:
        error.result = result
        _conclude(result, host, options, record, started, error)
        raise
    try:
        _conclude(result, host, options, record, started, None)
    except InputError as error:
        error.fix += "" if existing else f" {result.path} itself is written."
        raise
    return result


def _work(
    host: Host, options: Options, result: Result, record: context.RunContext, existing: Path | None
) -> None:
    preflight.check(options, writes_model=not existing)
    context.progress("Loading PyTorch")
    from onnxport.pipeline import existing_file as audit
    from onnxport.pipeline import stages as pipeline

    preflight.check_libraries(options)
    work = partial(audit.verify_file, existing) if existing else pipeline.export_model
    try:
        work(host, options, result, record)
    except MemoryError as error:
        raise ExportError(
            "Memory ran out.", "Give a smaller typical size, or fewer samples, or free some."
        ) from error
    except OSError as error:
        if error.errno not in writing.FULL_DISK:
            raise
        raise InputError(
            f"Cannot write a temporary file: {error.strerror}.",
            "Free some space, or set TMPDIR to a folder with room for four times the weights.",
        ) from error


def _conclude(
    result: Result,
    host: Host,
    options: Options,
    record: context.RunContext,
    started: float,
    error: OnnxportError | None,
) -> None:
    result.seconds = round(time.monotonic() - started, 2)
    if error:
        result.verified, result.failure = False, saving.failure_of(error)
    if options.report:
        writing.require_distinct([options.report], record.files_read)
        saving.save(result, options.report, error, record)
    if options.save_recipe and not isinstance(error, InputError):
        save_recipe(options.save_recipe, host, options)
