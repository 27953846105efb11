"""The last stage: adds the record to the file, and writes it where the user asked."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from onnxport._support import context
from onnxport._support.files.replacing import may_become, stamped
from onnxport.errors import InputError
from onnxport.graph import metadata, triton, triton_config
from onnxport.graph.packing import packed_data_files
from onnxport.graph.publishing import publish
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.pipeline import preflight
from onnxport.pipeline.run_setup import Conclusion
from onnxport.result import Result
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad, active


def write_outputs(conclusion: Conclusion, output: Path, host: Host, options: Options) -> Conclusion:
    """Write the file with its record. After an error, write only that of `--keep-failed`."""
    if conclusion.error or conclusion.file is None:
        return _keep_rejected_file(conclusion, host, options)
    result, source = conclusion.result, conclusion.file.path
    paths, side_files = [output], {}
    if options.triton:
        name = preflight.triton_name(options)
        paths.append(triton.model_path(options.triton, name))
        config = triton.config(name, result, _inferred_output_shapes(source, result, options))
        if _needs_config(path := triton.config_path(options.triton, name), config, result):
            side_files[path] = stamped(config).encode()
        side_files |= triton.initial_state_files(options.triton, name, result)
        if later := triton.later_versions(options.triton, name):
            context.notice(f"The file is version 1, and Triton serves {later[-1]} by default.")
    record = _record(source, result, result.status, host)
    preflight.require_nothing_lost(host, options, writes_model=not host.parts)
    context.start_writing()
    publish(source, record, paths, side_files, options.clobber)
    size = _size_of(source) + len(record)
    return replace(conclusion, result=replace(result, path=output, size_bytes=size))


def _keep_rejected_file(conclusion: Conclusion, host: Host, options: Options) -> Conclusion:
    """Write the file of `--keep-failed`, with a record which says that it was rejected."""
    if conclusion.file is None or options.keep_failed is None:
        return conclusion
    record = _record(conclusion.file.path, conclusion.result, "rejected", host)
    context.start_writing()
    publish(conclusion.file.path, record, [options.keep_failed])
    context.notice(f"The rejected file is kept as {options.keep_failed}.")
    size = _size_of(conclusion.file.path) + len(record)
    return replace(conclusion, result=replace(conclusion.result, size_bytes=size))


def _size_of(packed: Path) -> int:
    """Return the size of a packed model with its data files, whatever their suffix."""
    return sum(file.stat().st_size for file in (packed, *packed_data_files(packed)))


def _record(file: Path, result: Result, status: str, host: Host) -> bytes:
    return metadata.record(file, result, status, {p.name: p.version for p in host.plugins})


def _needs_config(path: Path, config: str, result: Result) -> bool:
    """Return whether to write Triton's config. One that the user has edited stays, and must fit."""
    if not path.is_file() or may_become(path, config):
        return True
    edited = path.read_text("utf-8-sig", errors="replace")
    batch = triton.batch_axis(result)
    if reason := triton_config.misfit(edited, config, batch.max if batch else None):
        raise InputError(
            f"{path} may hold your edits, and does not fit the new file: {reason}.",
            "Correct it, or move it away and copy your edits into the new one.",
        )
    tf32 = "" if "use_tf32" in edited else " It leaves TF32 on, which is less exact on a GPU."
    context.notice(f"{path} is kept, since it may hold your edits, and fits the new file.{tf32}")
    return False


def _inferred_output_shapes(path: Path, result: Result, options: Options) -> list[list[object]]:
    runtime = OnnxRuntime.from_options(options)
    try:
        with active(runtime, path):
            return [list(shape) for shape in runtime.output_shapes()]
    except CannotLoad:  # With --no-verify, the file may need operators that are not here.
        return [list(info.shape) for info in result.outputs]
