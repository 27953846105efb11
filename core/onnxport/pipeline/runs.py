"""What surrounds the stages of every run: its checks, its context, its report and its recipe."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxport._support import context
from onnxport._support.context import RunContext
from onnxport._support.files.replacing import FULL_DISK, require_distinct
from onnxport.errors import ExportError, InputError, OnnxportError, Suggestion
from onnxport.host.environment import surroundings_restored
from onnxport.host.host import Host
from onnxport.host.usercode import imports_restored
from onnxport.optimizing.process import shared_process, start_early
from onnxport.options import Options
from onnxport.pipeline import preflight
from onnxport.pipeline.advice import add_tested_advice
from onnxport.pipeline.recipe import Recipe
from onnxport.pipeline.recipe import save as save_recipe
from onnxport.pipeline.run_setup import MAX_RETRIES, Conclusion, RunSetup
from onnxport.report.saving import failure_of, save_report
from onnxport.result import Result
from onnxport.runtimes.child import RUNTIME_PROCESS
from onnxport.runtimes.targets.target_process import starting

Progress = Callable[[str], None]


def run_recipe(recipe: Recipe, host: Host, run: RunContext, existing: Path | None = None) -> Result:
    """Execute a recipe in its own folder. The result's path is relative to the caller's."""
    caller = Path.cwd()
    run.files_read += [layer.source.resolve() for layer in recipe.layers if layer.source]
    options = options_of(recipe, host)
    if recipe.folder == caller:
        return execute(host, options, run, existing)
    existing = existing and existing.absolute()
    try:
        with chdir(recipe.folder):
            result = execute(host, options, run, existing)
    except InputError as error:
        error.fix = f"{error.fix}\nThe recipe's paths start from {recipe.folder}".strip()
        raise
    path = result.path and Path(os.path.relpath(recipe.folder / result.path, caller))
    return replace(result, path=path)


def options_of(recipe: Recipe, host: Host) -> Options:
    return host.options_class._parse(recipe.values(host.options_class))


def execute(host: Host, options: Options, run: RunContext, existing: Path | None = None) -> Result:
    """Export the model, or verify the `existing` file against it."""
    started = time.monotonic()
    run.files_read += preflight.sources(options)
    run.files_read += [Path(plugin.reference) for plugin in host.plugins if plugin.folder]
    run.files_read += [existing] if existing else []
    with context.recording(run):
        try:
            host = _with_parts(host, options)
        except OnnxportError as error:
            preflight.check_destinations(host, options, writes_model=False)
            failed = Conclusion.failed(host.adapter.name, error)
            return conclude(failed, host, options, run, time.monotonic() - started, not existing)
        preflight.check_destinations(host, options, writes_model=not (existing or host.parts))
        if host.parts and not existing:
            from onnxport.pipeline import parts

            parts.check_destination(options, host)
        run_with = partial(_run_once, host, existing, iter(range(MAX_RETRIES)))
        conclusion = run_with(options, None)
        if conclusion.error:
            add_tested_advice(conclusion.error, options, lambda *trial: run_with(*trial).error)
    return conclude(conclusion, host, options, run, time.monotonic() - started, not existing)


def _with_parts(host: Host, options: Options) -> Host:
    if not host.implements("list_parts"):
        return host
    context.progress("Looking at the model")
    with surroundings_restored(), imports_restored(host.folders):
        return host.with_parts(options)


def _run_once(
    host: Host,
    existing: Path | None,
    retries: Iterator[object],
    options: Options,
    trial: Suggestion | None,
) -> Conclusion:
    try:
        with surroundings_restored(), imports_restored(host.folders):
            return _run_stages(host, existing, retries, options, trial)
    except OnnxportError as error:
        return Conclusion.failed(host.adapter.name, error)


def _run_stages(
    host: Host,
    existing: Path | None,
    retries: Iterator[object],
    options: Options,
    trial: Suggestion | None,
) -> Conclusion:
    preflight.check_options(options, writes_model=not (existing or host.parts))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="onnxport-") as folder,
            shared_process() as optimizer,
            RUNTIME_PROCESS.shared() as runtime,
            starting(options.target) as targets,
        ):
            if options.optimize and not existing:
                start_early(optimizer)
            if options.verify:
                runtime.start()
            context.progress("Loading PyTorch")
            preflight.check_libraries(options, writes_model=not existing)
            from onnxport.pipeline import existing_file, stages

            for target in targets:
                context.progress(f"Starting the target {target.name}")
                context.progress(f"Started {target.description}")
            setup = RunSetup(host, options, targets, Path(folder), retries, trial)
            return existing_file.verify(existing, setup) if existing else stages.export(setup)
    except MemoryError as error:
        raise ExportError(
            "Memory ran out.", "Give a smaller typical size, or free some."
        ) from error
    except OSError as error:
        if error.errno not in FULL_DISK:
            raise
        raise InputError(
            f"Cannot write a temporary file: {error.strerror}.",
            "Free some space, or set TMPDIR to a folder with room for the samples and four times "
            "the weights.",
        ) from error


def conclude(
    conclusion: Conclusion,
    host: Host,
    options: Options,
    run: RunContext,
    seconds: float,
    writes_model: bool,
) -> Result:
    """Save the report and the recipe. Then return the result, or raise the error with it."""
    error = conclusion.error
    result = replace(conclusion.result, notices=list(run.notices), seconds=round(seconds, 2))
    result = replace(result, options=options._as_given())
    if error:
        result = replace(result, verified=False, failure=failure_of(error))
    result = run.as_shown(result)
    try:
        preflight.require_nothing_lost(host, options, writes_model=False)
        if options.report:
            require_distinct([options.report], run.files_read)
            result = save_report(result, options.report, error, conclusion.pictures, run.files_read)
        if options.save_recipe and not isinstance(error, InputError):
            save_recipe(options.save_recipe, host, options)
    except InputError as unwritten:
        if writes_model and not error:
            unwritten.fix += f" {result.path} itself is written."
        raise
    if error:
        error.result = result
        raise error
    return result
