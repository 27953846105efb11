"""Checks on the options that cost nothing, made before the long work starts."""

from __future__ import annotations

import re
from pathlib import Path

from onnxport.errors import InputError
from onnxport.graph import triton, writing
from onnxport.inputs.syntax import parse_dynamic
from onnxport.options import Options, flag_of

_WRITTEN = ("output", "keep_failed", "triton", "report")


def destinations(options: Options, writes_model: bool) -> dict[str, Path]:
    paths = {name: getattr(options, name) for name in _WRITTEN} | {"output": options.output_path()}
    paths["triton"] = options.triton and triton.model_path(
        options.triton, paths["output"].resolve()
    )
    return {
        flag_of(name): path
        for name, path in paths.items()
        if path and (writes_model or name == "report")
    }


def sources(options: Options) -> list[Path]:
    values = [value for name, value in options if name not in _WRITTEN]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, Path) and item.is_file()]


def check(options: Options, writes_model: bool) -> None:
    if options.weights and options.random_weights:
        raise InputError("--weights and --random-weights exclude each other.", "Drop one of them.")
    for text in options.dynamic:
        parse_dynamic(text)
    for line in options.accept:
        if not re.fullmatch(r".+:\d+", line):
            raise InputError(f"--accept {line} is not FILE:LINE.", "Write it like net.py:42.")
    if writes_model and not options.clobber and options.output_path().exists():
        raise writing.already_exists(options.output_path())


def check_libraries(options: Options) -> None:
    import onnx

    from onnxport.explain.operators import require_known
    from onnxport.verification import runtime

    if options.opset > onnx.defs.onnx_opset_version():
        newest = onnx.defs.onnx_opset_version()
        raise InputError(f"There is no opset {options.opset}.", f"The newest is {newest}.")
    require_known(options.forbid_op)
    runtime.settings(options.custom_ops)
