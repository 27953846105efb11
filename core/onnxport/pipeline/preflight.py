"""Checks on the options that cost nothing, made before the long work starts."""

from __future__ import annotations

import os
import re
from pathlib import Path

from onnxport._support.files import writing
from onnxport.building.inputs.syntax import parse_dynamic, parse_pixels
from onnxport.errors import InputError
from onnxport.graph import triton
from onnxport.options import INT8_OPSET, Options, flag_of

_WRITTEN = ("output", "keep_failed", "triton", "report", "save_recipe")
_ONLY_FOR = {
    **dict.fromkeys(("quantization", "symmetric"), ("int8",)),
    **dict.fromkeys(("min_agreement", "held_out", "trials"), ("int8", "fp16")),
}


def destinations(options: Options, writes_model: bool) -> dict[str, Path]:
    paths = {name: getattr(options, name) for name in _WRITTEN} | {"output": options.output_path()}
    paths["triton"] = options.triton and triton.model_path(
        options.triton, paths["output"].resolve()
    )
    return {
        flag_of(name): path
        for name, path in paths.items()
        if path and (writes_model or name in ("report", "save_recipe"))
    }


def sources(options: Options) -> list[Path]:
    values = [value for name, value in options if name not in _WRITTEN]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, Path) and os.path.exists(item)]  # noqa: PTH110


def check(options: Options, writes_model: bool) -> None:
    if options.weights and options.random_weights:
        raise InputError("--weights and --random-weights exclude each other.", "Drop one of them.")
    _check_precision(options)
    parse_pixels(options.pixels)
    for text in options.dynamic:
        parse_dynamic(text)
    for line in options.accept:
        if not re.fullmatch(r".+:\d+", line):
            raise InputError(f"--accept {line} is not FILE:LINE.", "Write it like net.py:42.")
    if writes_model and not options.clobber and options.output_path().exists():
        raise writing.already_exists(options.output_path())


def _check_precision(options: Options) -> None:
    given = options.model_dump(exclude_defaults=True)
    for name, precisions in _ONLY_FOR.items():
        if name in given and options.precision not in precisions:
            raise InputError(
                f"{flag_of(name)} has no effect at {options.precision}.",
                f"Drop it, or pass --precision {precisions[0]}",
            )
    if options.precision != "fp32" and not options.verify:
        raise InputError("--precision starts from a verified graph.", "Drop --no-verify.")
    if options.symmetric and options.quantization == "dynamic":
        raise InputError("--symmetric is for static quantization.", "Drop one of the two.")
    is_too_old = "opset" in options.model_fields_set and options.opset < INT8_OPSET
    if options.precision == "int8" and is_too_old:
        raise InputError(
            f"Opset {options.opset} has no int8 scale for each channel.",
            f"Pass --opset {INT8_OPSET}, or a newer one.",
        )


def check_libraries(options: Options) -> None:
    import onnx

    from onnxport.building.model.device import require_device
    from onnxport.runtimes import onnx_runtime as runtime
    from onnxport.verifying.explain.operators import require_known

    if options.opset > onnx.defs.onnx_opset_version():
        newest = onnx.defs.onnx_opset_version()
        raise InputError(f"There is no opset {options.opset}.", f"The newest is {newest}.")
    require_known(options.forbid_op)
    require_device(options.device)
    runtime.Runtime.of(options).settings()
