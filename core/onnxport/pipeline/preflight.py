"""Checks on the options that cost nothing, made before the long work starts."""

from __future__ import annotations

import os
import re
from pathlib import Path

from onnxport._support import context
from onnxport._support.files.replacing import (
    already_exists,
    is_model_file,
    is_report,
    may_become,
    require_distinct,
    require_replaceable_file,
    require_writable,
)
from onnxport.building.inputs.syntax import parse_dynamic, parse_pixels
from onnxport.errors import InputError
from onnxport.graph import triton
from onnxport.graph.quick_import import import_onnx_ir
from onnxport.host.host import Host
from onnxport.options import INT8_OPSET, Options, flag_of
from onnxport.pipeline import recipe

_WRITTEN = ("output", "keep_failed", "triton", "report", "save_recipe")
_ONLY_FOR = {
    **dict.fromkeys(("quantization", "symmetric"), ("int8",)),
    **dict.fromkeys(("min_agreement", "held_out", "trials"), ("int8", "fp16", "int4")),
    **dict.fromkeys(("data", "max_drop"), ("int8", "fp16")),
    "max_perplexity": ("int4", "int8", "fp16"),
}


def destinations(options: Options, writes_model: bool) -> dict[str, Path]:
    """Return every file that the run may write, by the flag that names it."""
    paths = {"--report": options.report, "--save-recipe": options.save_recipe}
    if writes_model:
        paths = _model_destinations(options) | {"--keep-failed": options.keep_failed} | paths
    return {flag: path for flag, path in paths.items() if path}


def _model_destinations(options: Options) -> dict[str, Path]:
    paths = {"--output": options.output_path()}
    if options.triton:
        paths["--triton"] = triton.model_path(options.triton, triton_name(options))
        paths["--triton's config"] = triton.config_path(options.triton, triton_name(options))
    return paths


def triton_name(options: Options) -> str:
    return options.output_path().resolve().stem


def check_destinations(host: Host, options: Options, writes_model: bool) -> None:
    for flag, path in destinations(options, writes_model).items():
        require_writable(path, flag)
    require_no_input_overwritten(options, writes_model)
    require_nothing_lost(host, options, writes_model)


def require_nothing_lost(host: Host, options: Options, writes_model: bool) -> None:
    """Refuse to replace a file that no export left there. Triton's config is judged later."""
    models = {"--keep-failed": options.keep_failed}
    models |= _model_destinations(options) if writes_model else {}
    for flag in ("--output", "--triton", "--keep-failed"):
        if path := models.get(flag):
            require_replaceable_file(path, flag, "an ONNX file", is_model_file)
    if options.report:
        require_replaceable_file(options.report, "--report", "a report", is_report)
    if options.save_recipe:
        require_replaceable_file(
            options.save_recipe,
            "--save-recipe",
            "a recipe as onnxport saved it",
            lambda path: may_become(path, recipe.text_of(path, host, options)),
        )


def require_no_input_overwritten(options: Options, writes_model: bool) -> None:
    """Refuse to write over a file that the run reads. More are known once the model is built."""
    run = context.current()
    inputs = run.files_read if run else []
    require_distinct(destinations(options, writes_model).values(), inputs)


def sources(options: Options) -> list[Path]:
    """Return the existing files and folders that the options name as inputs."""
    values = [value for name, value in options if name not in _WRITTEN]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, Path) and os.path.exists(item)]  # noqa: PTH110


def check_options(options: Options, writes_model: bool) -> None:
    if options.weights and options.random_weights:
        raise InputError("--weights and --random-weights exclude each other.", "Drop one of them.")
    _check_precision(options)
    if options.target and not options.verify:
        raise InputError("--target runs the checks of the verification.", "Drop --no-verify.")
    parse_pixels(options.pixels)
    for text in options.dynamic:
        parse_dynamic(text)
    for line in options.accept:
        if not re.fullmatch(r".+:\d+|state", line):
            raise InputError(f"--accept {line} is not FILE:LINE.", "Write it like net.py:42.")
    if writes_model and not options.clobber:
        for path in (*_model_destinations(options).values(), options.keep_failed):
            if path and path.exists():
                raise already_exists(path)


def _check_precision(options: Options) -> None:
    given = options.model_dump(exclude_defaults=True)
    for name, precisions in _ONLY_FOR.items():
        if name in given and options.precision not in precisions:
            raise InputError(
                f"{flag_of(name)} has no effect at {options.precision}.",
                f"Drop it, or pass --precision {precisions[0]}",
            )
    if "max_drop" in options.model_fields_set and not options.data:
        raise InputError("--max-drop is about a metric on labelled data.", "Give that as --data.")
    if options.precision != "fp32" and not options.verify:
        raise InputError("--precision starts from a verified graph.", "Drop --no-verify.")
    if options.symmetric and options.quantization in ("dynamic", "weights"):
        raise InputError("--symmetric is for static quantization.", "Drop one of the two.")
    is_too_old = "opset" in options.model_fields_set and options.opset < INT8_OPSET
    if options.precision == "int8" and is_too_old:
        raise InputError(
            f"Opset {options.opset} has no int8 scale for each channel.",
            f"Pass --opset {INT8_OPSET}, or a newer one.",
        )


def check_libraries(options: Options, writes_model: bool) -> None:
    """Make the checks that need torch, onnx or ONNX Runtime, which take seconds to import."""
    import_onnx_ir()
    import onnx

    from onnxport.building.model.device import require_device
    from onnxport.exporting.strategies import Constraints
    from onnxport.runtimes.onnx_runtime import OnnxRuntime
    from onnxport.verifying.operators import require_known

    if options.opset > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(f"There is no opset {options.opset}.", f"The newest is {newest}.")
    require_known(options.forbid_op)
    require_device(options.device)
    OnnxRuntime.from_options(options).require_start()
    if writes_model:
        Constraints.from_options(options)
