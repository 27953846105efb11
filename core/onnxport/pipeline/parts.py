"""A model that is a folder: each part is exported like a model, and all are written as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from onnxport._runner import errors, parts
from onnxport._support import context
from onnxport._support.files.replacing import (
    already_exists,
    replacing_folder,
    require_replaceable_folder,
    require_writable,
)
from onnxport.building.inputs.syntax import parse_dynamic
from onnxport.errors import InputError, OnnxportError
from onnxport.graph.packing import naming_data_files
from onnxport.graph.store import data_files
from onnxport.host.host import Host
from onnxport.options import Options, flag_of
from onnxport.pipeline import layouts
from onnxport.pipeline.outputs import write_outputs
from onnxport.pipeline.run_setup import Conclusion, RunSetup
from onnxport.result import Result

_FOR_ONE_FILE = (
    *("input_names", "output_names", "outputs", "triton"),
    *("pixels", "input_format", "end_to_end"),
)
_SAME_OPTIONS = "Give the options of its export, with any that chooses the layout."


def _folder_for(options: Options) -> Path:
    """Return the set's folder. The default output, and those of a batch, are named like a file."""
    path = options.output_path()
    return path.with_suffix("") if path.suffix.lower() == ".onnx" else path


def _paths_of(host: Host) -> dict[str, str]:
    """Return each part's file, relative to the folder."""
    return dict(host.layout.parts) if host.layout else {name: f"{name}.onnx" for name in host.parts}


def export_each(setup: RunSetup, export: Callable[[RunSetup], Conclusion]) -> Conclusion:
    """Export each part, and write them all if they are all good."""
    options, folder = setup.options, _folder_for(setup.options)

    def export_part(name: str, part: RunSetup) -> Conclusion:
        if options.precision != "fp32" and part.host.part:
            context.caveat("The gate judged this part alone, on what the float32 parts give it.")
        # A file over 2 GB names its data file after itself, so it must know its name early.
        named = options.model_copy(update={"output": folder / _paths_of(part.host)[name]})
        with naming_data_files(part.host.layout.data_suffix if part.host.layout else ""):
            return export(replace(part, options=named))

    concluded = _conclude_each(setup, export_part)
    *_, last = concluded.values()
    if not last.error:
        _require_each_axis_found(setup, concluded)
        concluded = concluded if setup.trial else _write_set(concluded, setup.host, options)
    elif last.run and not setup.trial:
        whole = context.current() or last.run
        with context.recording(replace(last.run, notices=whole.notices, on_write=whole.on_write)):
            write_outputs(last, options.output_path(), setup.host, options)  # For --keep-failed.
    return _as_one(concluded, folder, setup.host)


def verify_each(
    path: Path, setup: RunSetup, verify: Callable[[Path, RunSetup], Conclusion]
) -> Conclusion:
    """Verify each part of a folder. In a plugin's layout, `path` may also be one of its files."""
    host, folder = setup.host, parts.folder_of(path)
    files = _files_of(path, host, setup.options.precision)
    if host.layout and folder:
        layouts.notice_other_side_files(folder, host.layout)
    concluded = _conclude_each(setup, lambda name, part: verify(files[name], part))
    if not any(conclusion.error for conclusion in concluded.values()):
        _require_each_axis_found(setup, concluded)
    return _as_one(concluded, folder or path, host)


def require_no_layout(path: Path) -> None:
    """Refuse to verify a folder, or a file of a plugin's layout, as a model of one plain file."""
    if (folder := parts.folder_of(path)) and (folder / parts.LIST_NAME).is_file():
        raise InputError(
            f"{folder} was exported as a folder, and these options describe one file.",
            _SAME_OPTIONS,
        )


def _require_each_axis_found(setup: RunSetup, concluded: dict[str, Conclusion]) -> None:
    """Refuse a value of `--dynamic` that names no axis of any part."""
    inputs = [info for conclusion in concluded.values() for info in conclusion.result.inputs]
    known = {name for info in inputs for name in (info.name, *info.shape) if isinstance(name, str)}
    for text in () if setup.host.has_sole_part else setup.options.dynamic:
        wanted = parse_dynamic(text)
        if any(
            isinstance(n, str) and n not in known
            for n in (wanted.input, wanted.name or wanted.axis)
        ):
            raise InputError(f"--dynamic {text} names no axis of any part.", "Check its names.")


def check_destination(options: Options, host: Host) -> None:
    usual, names = Options._parse({}), host.parts
    if given := [name for name in _FOR_ONE_FILE if getattr(options, name) != getattr(usual, name)]:
        several = f"the model has the parts {', '.join(names)}"
        why = "this layout is a folder" if host.layout else several
        raise InputError(f"{flag_of(given[0])} is for one file, and {why}.", "Drop it.")
    if options.keep_failed:
        require_writable(options.keep_failed, "--keep-failed")
        if options.keep_failed.exists() and not options.clobber:
            raise already_exists(options.keep_failed)
    folder = _folder_for(options)
    if host.layout:
        layouts.check_destination(folder, host.layout, options)
        return
    require_replaceable_folder(folder, _is_of_a_set(folder), options.clobber)
    for path in (options.report, options.save_recipe, options.keep_failed):
        if path and path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} lies in {folder}, which is replaced whole.", "Put it beside.")


def _files_of(folder: Path, host: Host, precision: str) -> dict[str, Path]:
    """Return the files of a set that exists."""
    names = host.parts
    if host.has_sole_part and not folder.is_dir():
        return {names[0]: folder}
    try:
        files = parts.files_in(folder, precision)
        has_layout = bool(parts.read_list(parts.folder_of(folder) or folder).precisions)
    except errors.BadModel as error:
        wanted = f"The model has the parts {', '.join(names)}. Name the folder that holds them."
        raise InputError(str(error) if folder.is_dir() else wanted) from error
    if has_layout != bool(host.layout):
        raise InputError(f"{folder} was exported in another layout.", _SAME_OPTIONS)
    if list(files) != list(names):
        has = f"{folder} has {', '.join(files)}, and the model {', '.join(names)}."
        raise InputError(has, _SAME_OPTIONS)
    return files


def _conclude_each(
    setup: RunSetup, conclude: Callable[[str, RunSetup], Conclusion]
) -> dict[str, Conclusion]:
    """Take the parts in order, up to the first that fails."""
    concluded: dict[str, Conclusion] = {}
    upstream = None
    for name in setup.host.parts:
        (folder := setup.folder / f"part-{name}").mkdir()
        part = replace(setup, host=setup.host.for_part(name), folder=folder, upstream=upstream)
        with context.for_part(name) if part.host.part else nullcontext(context.current()) as run:
            try:
                conclusion = conclude(name, part)
            except OnnxportError as error:
                conclusion = Conclusion.failed(setup.host.adapter.name, error)
        concluded[name], upstream = replace(conclusion, run=run), conclusion.for_next_part
        if conclusion.error:
            if part.host.part:
                conclusion.error.message = f"In the part {name}: {conclusion.error.message}"
            break
    return concluded


def _as_one(concluded: dict[str, Conclusion], folder: Path, host: Host) -> Conclusion:
    *_, last = concluded.values()
    if host.has_sole_part:
        return last
    results = {name: conclusion.result for name, conclusion in concluded.items()}
    whole = Result(last.result.plugin, parts=results)
    if last.error:
        return Conclusion(whole, error=last.error, pictures=last.pictures)
    return Conclusion(
        replace(
            whole,
            path=folder,
            verified=all(result.verified for result in results.values()),
            size_bytes=sum(result.size_bytes or 0 for result in results.values()),
            answers=last.result.answers,
        )
    )


def _write_set(
    concluded: dict[str, Conclusion], host: Host, options: Options
) -> dict[str, Conclusion]:
    folder, written = _folder_for(options), {}
    context.start_writing()
    writing = _replacing(folder, host, options)
    if host.layout:
        writing = layouts.updating(folder, host.layout, options)
    with writing as new:
        for name, conclusion in concluded.items():
            assert conclusion.run is not None
            path = _paths_of(host)[name]
            with context.recording(conclusion.run):
                result = write_outputs(conclusion, new / path, host, options).result
            written[name] = replace(conclusion, result=replace(result, path=folder / path))
    return written


@contextmanager
def _replacing(folder: Path, host: Host, options: Options) -> Iterator[Path]:
    """Yield a new folder for the parts. With their list, it then replaces the earlier set."""
    with replacing_folder(folder, _is_of_a_set(folder), options.clobber) as new:
        yield new
        (new / parts.LIST_NAME).write_text(parts.list_text(host.parts))


def _is_of_a_set(folder: Path) -> Callable[[Path], bool]:
    """Return a test that tells an earlier run's files from any that the user put there."""
    try:
        own = [parts.LIST_NAME, *(f"{name}.onnx" for name in parts.read_list(folder).parts)]
    except (errors.BadModel, OSError):
        own = []
    data = [file.name for name in own for file in data_files(folder / name)]
    return lambda path: path.name in (*own, *data)
