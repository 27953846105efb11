"""Applies the table of the core's rewrites to a running model, and tells which were used."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint

from onnxport._torch.dispatch import tensors_in
from onnxport.building.inputs.plan import Plan
from onnxport.exporting.rewrites.arithmetic import sizes_roundable
from onnxport.exporting.rewrites.attention import masks_taken_as_given
from onnxport.exporting.rewrites.calls import (
    Intercepting,
    RewriteLog,
    Spelling,
    call_name,
    replaced,
    spelling_of,
)
from onnxport.exporting.rewrites.complex_numbers.lowering import ComplexLowering, parts_assignable
from onnxport.exporting.rewrites.indexing import with_boolean_masks
from onnxport.exporting.rewrites.layers import across_maps
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.packed_sequences import PackedSequences
from onnxport.exporting.rewrites.table import TABLE, Entry, ExportInfo, Selections

_TOPICS = (
    "arithmetic",
    "attention",
    "definitions",
    "elementwise",
    "indexing",
    "layers",
    "linear_algebra",
    "losses",
    "pooling",
    "quantization",
    "ranges",
    "reductions",
    "resizing",
    "scattering",
    "sorting",
)
"""The files whose rewrites make up the table."""

for _topic in _TOPICS:
    importlib.import_module(f"{__package__}.{_topic}")


class StandardRewrites:
    """The core's rewrites for one export.

    `traced` is for an exporter that traces, which needs other help than `torch.export`.
    """

    def __init__(self, plan: Plan, opset: int, traced: bool) -> None:
        self._export = ExportInfo(
            "torchscript" if traced else "dynamo",
            opset,
            plan.only_batch_varies,
            Selections(any(axis.min == 0 for axis in plan.axes.values())),
            tuple(plan.axes.values()),
        )
        self._log = RewriteLog()

    @property
    def used(self) -> list[str]:
        """What has been rewritten so far, and what could not be, in words that follow "rewrote"."""
        failures = [
            f"nothing for a call of {description} (the rewrite failed: {reason})"
            for description, reason in self._log.failures.items()
        ]
        return [*dict.fromkeys(self._log.used), *failures]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Rewrite the torch calls that are made inside the block."""
        checkpointing = torch.utils.checkpoint.CheckpointFunction
        packed, numbers = PackedSequences(self._log), ComplexLowering(self._export, self._log)

        # Each step passes the calls that it makes on to the next. It enters a mode for that only
        # when it has work, since a mode slows down every call.
        def complex_first(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if not numbers.takes(func, args, kwargs):
                return numbers.adopted(packed_first(func, args, kwargs))
            with Intercepting(packed_first):
                return numbers.call(func, args, kwargs)

        def packed_first(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if not packed.takes(func):
                return self._call(func, args, kwargs)
            with Intercepting(self._call):
                return packed.call(func, args, kwargs)

        with (
            replaced(checkpointing, "apply", self._call_without_checkpoint),
            replaced(torch.nn.CrossMapLRN2d, "forward", across_maps),
            masks_taken_as_given(self._log),
            packed.layers_replaced(),
            parts_assignable(),
            sizes_roundable(self._export),
            Intercepting(complex_first),
        ):
            yield

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        spelling = spelling_of(call_name(func))
        is_traced = self._export.exporter == "torchscript"
        if kwargs.get("out") is not None and (is_traced or spelling.name in TABLE):
            return self._call_with_out(func, args, **kwargs)
        args = with_boolean_masks(spelling.name, args)
        entry = TABLE.get(spelling.name)
        if entry and self._applies(entry, args, kwargs):
            result = self._log.attempt(
                entry.description,
                lambda: self._rewritten(entry, spelling, args, kwargs),
                lambda: func(*args, **kwargs),
            )
        else:
            result = func(*args, **kwargs)
        self._export.selections.note_call(spelling.name, args, kwargs, result)
        return result

    def _call_with_out(self, func: Any, args: Any, /, out: Any, **kwargs: Any) -> Any:
        """Make the plain call, and copy its results. TorchScript translates no call with `out`."""
        result = self._call(func, args, kwargs)
        for given, target in zip(tensors_in(result), tensors_in(out), strict=True):
            torch.alias_copy(as_tensor(given, target.dtype), out=target)
            self._export.selections.note_call("alias_copy", (given,), {}, target)
        return out if isinstance(out, torch.Tensor) else type(result)(out)

    def _applies(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether a rewrite is for this exporter. None is written for complex numbers."""
        is_complex = any(tensor.dtype.is_complex for tensor in tensors_in((args, kwargs)))
        return entry.only in (None, self._export.exporter) and not is_complex

    def _rewritten(self, entry: Entry, spelling: Spelling, args: Any, kwargs: Any) -> Any:
        args, kwargs = spelling.arguments(args, kwargs)
        is_in_place = kwargs.pop("inplace", False) or spelling.is_in_place
        result = entry.function(self._export, *args, **kwargs)
        if result is NotImplemented:
            return result
        if is_in_place:
            result = (args[0] if args else kwargs["input"]).copy_(result)
        return result

    def _call_without_checkpoint(self, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        """Call a checkpointed function directly.

        Checkpointing matters only for the backward pass, and hides the function from a trace.
        """
        self._log.used.append("activation checkpointing")
        return function(*args)
