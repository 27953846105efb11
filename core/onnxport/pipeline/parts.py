"""A model of several parts: each is exported like a model, and all are written as one set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxport._runner import errors, parts
from onnxport._support import context
from onnxport._support.files import folders, writing
from onnxport.building.inputs.syntax import parse_dynamic
from onnxport.errors import InputError, OnnxportError
from onnxport.graph.store import data_files
from onnxport.host.host import Host
from onnxport.options import Options, flag_of
from onnxport.pipeline.conclusion import Conclusion
from onnxport.result import Result

if TYPE_CHECKING:
    from onnxport.building.upstream import Upstream

_FOR_ONE_FILE = ("input_names", "output_names", "outputs", "triton", "pixels", "input_format")


def folder_for(options: Options) -> Path:
    """The default output, and those of a batch, are named like a file."""
    path = options.output_path()
    return path.with_suffix("") if path.suffix.lower() == ".onnx" else path


def options_for(part: str | None, options: Options) -> Options:
    """A file over 2 GB names its data file after itself, so it must know its name early."""
    return options.model_copy(update={"output": folder_for(options) / f"{part}.onnx"})


def require_each_axis_found(options: Options, concluded: dict[str, Conclusion]) -> None:
    """Each part takes those values of `--dynamic` that name one of its axes."""
    inputs = [info for conclusion in concluded.values() for info in conclusion.result.inputs]
    known = {name for info in inputs for name in (info.name, *info.shape) if isinstance(name, str)}
    for text in options.dynamic:
        wanted = parse_dynamic(text)
        if any(
            isinstance(n, str) and n not in known
            for n in (wanted.input, wanted.name or wanted.axis)
        ):
            raise InputError(f"--dynamic {text} names no axis of any part.", "Check its names.")


def check_destination(options: Options, names: Sequence[str]) -> None:
    usual = Options._parse({})
    if given := [name for name in _FOR_ONE_FILE if getattr(options, name) != getattr(usual, name)]:
        raise InputError(
            f"{flag_of(given[0])} is for one file, and the model has the parts {', '.join(names)}.",
            "Drop it.",
        )
    if options.keep_failed:
        writing.require_writable(options.keep_failed, "--keep-failed")
        if options.keep_failed.exists() and not options.clobber:
            raise writing.already_exists(options.keep_failed)
    folder = folder_for(options)
    folders.require_replaceable(folder, _is_of_a_set(folder), options.clobber)
    for path in (options.report, options.save_recipe, options.keep_failed):
        if path and path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} lies in {folder}, which is replaced whole.", "Put it beside.")


def files_of(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    """Those of a set that exists."""
    try:
        files = parts.files_in(folder)
    except errors.BadModel as error:
        wanted = f"The model has the parts {', '.join(names)}. Name the folder that holds them."
        raise InputError(str(error) if folder.is_dir() else wanted) from error
    if list(files) != list(names):
        raise InputError(f"{folder} has {', '.join(files)}, and the model {', '.join(names)}.")
    return files


def conclude_each(
    host: Host, conclude: Callable[[Host, Upstream | None], Conclusion]
) -> dict[str, Conclusion]:
    """In order, up to the first that fails."""
    concluded: dict[str, Conclusion] = {}
    upstream = None
    for name in host.parts:
        with context.for_part(name) as run:
            try:
                conclusion = conclude(host.for_part(name), upstream)
            except OnnxportError as error:
                conclusion = Conclusion.failed(host.adapter.name, error)
        concluded[name], upstream = replace(conclusion, run=run), conclusion.for_next_part
        if conclusion.error:
            conclusion.error.message = f"In the part {name}: {conclusion.error.message}"
            break
    return concluded


def as_one(concluded: dict[str, Conclusion], folder: Path) -> Conclusion:
    *_, last = concluded.values()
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


def write_set(
    concluded: dict[str, Conclusion],
    write: Callable[[Conclusion, Path], Conclusion],
    options: Options,
) -> dict[str, Conclusion]:
    """`write` adds a part's record, and writes it to a path."""
    folder, written = folder_for(options), {}
    context.start_writing()
    with folders.replacing(folder, _is_of_a_set(folder), options.clobber) as new:
        for name, conclusion in concluded.items():
            assert conclusion.run is not None
            with context.recording(conclusion.run):
                result = write(conclusion, new / f"{name}.onnx").result
            written[name] = replace(
                conclusion, result=replace(result, path=folder / f"{name}.onnx")
            )
        (new / parts.LIST_NAME).write_text(parts.list_text(list(concluded)))
    return written


def _is_of_a_set(folder: Path) -> Callable[[Path], bool]:
    """Tells the files that an earlier run wrote from any that the user put there."""
    try:
        own = [parts.LIST_NAME, *(path.name for path in parts.files_in(folder).values())]
    except (errors.BadModel, OSError):
        own = []
    data = [file.name for name in own for file in data_files(folder / name)]
    return lambda path: path.name in (*own, *data)
