"""Takes a model through the stages and writes it, as one file or as a set of parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxport._support import context
from onnxport.building.upstream import Upstream
from onnxport.errors import OnnxportError, Suggestion
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.pipeline import parts
from onnxport.pipeline.conclusion import Conclusion
from onnxport.pipeline.existing_file import verify_file
from onnxport.pipeline.stages import export_model
from onnxport.pipeline.writing import write_outputs
from onnxport.runtimes.targets.process import TargetProcess


def export(
    host: Host,
    options: Options,
    targets: Sequence[TargetProcess],
    folder: Path,
    trial: Suggestion | None,
) -> Conclusion:
    """`folder` is for temporary files. The `trial` of a suggestion writes nothing."""
    write = partial(write_outputs, host=host, options=options)
    if not host.parts:
        conclusion = export_model(host, options, targets, folder, trial)
        try:
            return conclusion if trial else write(conclusion, options.output_path())
        except OnnxportError as error:
            return replace(conclusion, error=error)

    def export_part(own: Host, upstream: Upstream | None) -> Conclusion:
        if options.precision != "fp32":
            context.caveat("The gate judged this part alone, on what the float32 parts give it.")
        named = parts.options_for(own.part, options)
        return export_model(own, named, targets, _folder_of(own, folder), trial, upstream)

    concluded = parts.conclude_each(host, export_part)
    *_, last = concluded.values()
    if last.error and last.run and not trial:
        whole = context.current() or last.run
        with context.recording(replace(last.run, notices=whole.notices, on_write=whole.on_write)):
            write(last, options.output_path())  # This only writes the file of --keep-failed.
    elif not trial:
        parts.require_each_axis_found(options, concluded)
        concluded = parts.write_set(concluded, write, options)
    return parts.as_one(concluded, parts.folder_for(options))


def verify(
    existing: Path, host: Host, options: Options, targets: Sequence[TargetProcess], folder: Path
) -> Conclusion:
    if not host.parts:
        return verify_file(existing, host, options, targets, folder)
    files = parts.files_of(existing, host.parts)

    def verify_part(own: Host, upstream: Upstream | None) -> Conclusion:
        path = files[str(own.part)]
        return verify_file(path, own, options, targets, _folder_of(own, folder), upstream)

    concluded = parts.conclude_each(host, verify_part)
    if not any(conclusion.error for conclusion in concluded.values()):
        parts.require_each_axis_found(options, concluded)
    return parts.as_one(concluded, existing)


def _folder_of(host: Host, folder: Path) -> Path:
    (own := folder / f"part-{host.part}").mkdir()
    return own
