"""The values that each float32 tensor of a graph takes on some inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxport._support import context
from onnxport._support.dtypes import as_real
from onnxport.graph import interface, store
from onnxport.precision.source import Source
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Array, Feed


@dataclass
class Range:
    low: float = 0.0
    high: float = 0.0

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    def add(self, values: Array) -> None:
        if not np.isfinite(values.min(initial=0) + values.max(initial=0)):
            values = values[np.isfinite(values)]
        self.low = min(self.low, float(values.min(initial=0)))
        self.high = max(self.high, float(values.max(initial=0)))


def observe(source: Source, feeds: Sequence[Feed], runtime: Runtime) -> dict[str, Range]:
    model = source.copy(weights=False)
    graph = model.graph
    graph.output.extend(
        value
        for value in graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    )
    names = [value.name for value in (*interface.inputs_of(model), *graph.output)]
    ranges: dict[str, Range] = defaultdict(Range)
    with active(runtime, store.save(model, source.folder / "observed.onnx")):
        for number, feed in enumerate(feeds, 1):
            if number % 16 == 1:
                context.progress(f"Measuring the ranges of values ({number} of {len(feeds)})")
            for name, values in zip(
                names, [*map(as_real, feed), *runtime.infer(feed)], strict=True
            ):
                if values.dtype == np.float32:
                    ranges[name].add(values)
    return dict(ranges)
