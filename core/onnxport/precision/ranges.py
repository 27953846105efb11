"""The values that each float32 tensor of a graph takes on some inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxport._support import context
from onnxport._support.dtypes import as_real
from onnxport.graph import interface, store
from onnxport.precision.source import Source
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Array, Feed

# The histogram has a bin for each value of a float32's top 12 bits: the sign, the exponent and
# three bits of the fraction. So it needs no range beforehand.
_SHIFT = 20
_BINS = 2 ** (32 - _SHIFT)
_CENTRES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT | 1 << _SHIFT - 1).view(np.float32)
_MAX_COUNTED = 2**16


@dataclass
class Range:
    low: float = 0.0
    high: float = 0.0
    counts: Array = field(default_factory=lambda: np.zeros(_BINS))

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    def add(self, values: Array) -> None:
        if not np.isfinite(values.min(initial=0) + values.max(initial=0)):
            values = values[np.isfinite(values)]
        self.low = min(self.low, float(values.min(initial=0)))
        self.high = max(self.high, float(values.max(initial=0)))
        step = values.size // _MAX_COUNTED | 1
        bits = np.ascontiguousarray(values.ravel()[::step]).view(np.uint32)
        self.counts += np.bincount(bits >> _SHIFT, minlength=_BINS) * step

    def clipped(self) -> tuple[float, float]:
        """The range that minimizes the error from clipping outliers plus that from rounding."""
        seen = (self.counts > 0) & (np.abs(_CENTRES) > 1e-30)  # Zero is always exact.
        values, counts = _CENTRES[seen].astype(np.float64), self.counts[seen]

        def error(ends: tuple[float, float]) -> float:
            rounding = ((ends[1] - ends[0]) / 510) ** 3 / 4
            return float((counts * (np.abs(values - np.clip(values, *ends)) ** 3 + rounding)).sum())

        tops = np.geomspace(1, 0.05, 40) * self.largest
        return min(((max(self.low, -top), min(self.high, top)) for top in tops), key=error)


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
