"""The optimizer passes, and the child process that runs them.

It reads `[MODULE:FUNCTION, source, destination]` as lines of JSON, and answers each with a line:
null, or what went wrong.
"""

from __future__ import annotations

import importlib
import json
import os
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

import onnx

from onnxport.errors import brief
from onnxport.graph import store
from onnxport.optimizing import weights

_CLEAN_UPS = [
    "extract_constant_to_initializer",
    "eliminate_identity",
    "eliminate_nop_dropout",
    "fuse_bn_into_conv",
    "eliminate_deadend",
    "eliminate_unused_initializer",
]


def onnxsim(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxsim import simplify

    # Folding a Tile or an Expand can turn a few bytes into a huge constant.
    return simplify(model, tensor_size_threshold="8MB")[0]


def onnxoptimizer(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxoptimizer import optimize

    return optimize(model, _CLEAN_UPS)


def _apply(function: str, source: Path, destination: Path) -> None:
    model = store.load(source, weights=False)
    aside = weights.set_aside(model, source.parent)
    model = pkgutil.resolve_name(function)(model)
    weights.put_back(model, aside)
    store.save(model, destination)


def import_passes() -> None:
    for name in ("onnxsim", "onnxoptimizer"):
        with suppress(ImportError):
            importlib.import_module(name)


def serve(requests: IO[str], answers: IO[str]) -> None:
    for line in requests:
        function, source, destination = json.loads(line)
        try:
            _apply(function, Path(source), Path(destination))
            problem = None
        except Exception as error:
            problem = f"failed ({brief(error, 120)})"
        print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    own_stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # passes print
    sys.modules["torch"] = None  # type: ignore[assignment]  # onnxsim would spend seconds on it
    import_passes()  # now, while the parent is still loading torch
    serve(sys.stdin, own_stdout)
