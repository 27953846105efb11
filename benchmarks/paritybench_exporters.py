"""The three exporters. Each gets the same module, example and free axes, and its own defaults."""

from __future__ import annotations

import functools
import pkgutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from paritybench_cases import Case, Places, as_tensors

import onnxport
from onnxport._support.this_process import output_sent_to
from onnxport.optimizing.process import import_passes

Axes = dict[str, Places]


def with_torchscript(case: Case, axes: Axes, path: Path) -> None:
    torch.onnx.export(
        case,
        as_tensors(case.example),
        path,
        dynamo=False,
        input_names=case.names,
        dynamic_axes=dict(zip(case.names, _by_input(case, axes), strict=True)),
    )


def with_dynamo(case: Case, axes: Axes, path: Path) -> None:
    # With `Dim.AUTO` it would be allowed to fix an axis, and could not be blamed for doing so.
    shapes = tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in _by_input(case, axes))
    with _kept_translations():
        torch.onnx.export(
            case,
            as_tensors(case.example),
            path,
            dynamo=True,
            input_names=case.names,
            dynamic_shapes=(shapes,) if axes else None,
            verbose=False,
        )


def with_onnxport(case: Case, axes: Axes, path: Path, **options: Any) -> onnxport.Result:
    dynamic = [
        f"{case.names[index]}:{position}={name}"
        for name, places in axes.items()
        for index, position in places
    ]
    example = as_tensors(case.example)
    return onnxport.export(
        case, example, path, input_names=case.names, static=True, dynamic=dynamic, **options
    )


EXPORTERS: dict[str, Callable[[Case, Axes, Path], onnxport.Result | None]] = {
    "torchscript": with_torchscript,
    "dynamo": with_dynamo,
    "onnxport": with_onnxport,
}


def warm_up(names: Sequence[str], with_fallback: bool) -> None:
    """Export one layer in each way, so that no fork pays for imports and tables.

    `with_fallback` includes onnxport's own use of dynamo, which only some cases reach.
    """
    exports = [EXPORTERS[name] for name in names]
    if "onnxport" in names:
        import_passes()
        exports += [functools.partial(with_onnxport, exporter="dynamo")] if with_fallback else []
    case = Case(torch.nn.Linear(2, 2), [torch.rand(2, 2)], {}).eval()
    for export in exports:
        # An exporter that this torch lacks fails again on each case, where it is counted.
        with tempfile.TemporaryDirectory() as folder, output_sent_to(), suppress(Exception):
            export(case, {"batch": [(0, 0)]}, Path(folder, "model.onnx"))


def _by_input(case: Case, axes: Axes) -> list[dict[int, str]]:
    free: list[dict[int, str]] = [{} for _ in case.names]
    for name, places in axes.items():
        for index, position in places:
            free[index][position] = name
    return free


@functools.cache
def _translation_cache() -> tuple[Any, Any]:
    registry = pkgutil.resolve_name("torch.onnx._internal.exporter._registration:ONNXRegistry")
    return registry, staticmethod(functools.cache(registry.from_torchlib))


def _kept_translations() -> AbstractContextManager[Any]:
    """dynamo builds its table of translations for each export, which takes about a second.

    onnxport keeps such a table too, but adds to it, so dynamo must not be given that one.
    """
    try:
        registry, cached = _translation_cache()
    except (ImportError, AttributeError):
        return nullcontext()
    return patch.object(registry, "from_torchlib", cached)
