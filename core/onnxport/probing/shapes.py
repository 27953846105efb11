"""The shapes and ranges that the probes showed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxport._support import context
from onnxport._support.dtypes import as_real
from onnxport.building.inputs.plan import Plan
from onnxport.probing.probes import Reference
from onnxport.probing.sizes import SizeSurvey
from onnxport.result import AxisInfo, TensorInfo
from onnxport.spec import Feed


def input_infos(plan: Plan, feed: Feed) -> list[TensorInfo]:
    return [
        TensorInfo(
            name,
            as_real(array).dtype.name,
            [*shape, 2] if array.dtype.kind == "c" else shape,
            (0, 1) if spec.padding_mask else spec.range,
        )
        for name, spec, shape, array in zip(
            plan.names, plan.specs, plan.declared_shapes(), feed, strict=True
        )
    ]


def output_infos(reference: Reference, ragged: Sequence[bool]) -> list[TensorInfo]:
    """`ragged` marks the outputs whose length may depend on values, even if no probe showed it."""
    subject, infos = reference.subject, []
    for index, (position, name) in enumerate(subject.program.signature.outputs.items()):
        first = reference.probes[0].expected[index]
        probes = [probe for probe in reference.probes if probe.expected[index].ndim == first.ndim]
        if len(probes) < len(reference.probes):
            context.notice(
                f"The model gives {name} another rank at some sizes, and so does the file."
            )
        shape: list[int | str] = []
        for dim, size in enumerate(first.shape):
            seen = [probe.expected[index].shape[dim] for probe in probes]
            follows = (axis for axis in subject.sizes if seen == [p.sizes[axis] for p in probes])
            own = subject.output_axis_names(position).get(dim, f"{name}_{dim}")
            shape.append(size if len(set(seen)) == 1 else next(follows, own))
        if (
            ragged
            and ragged[index]
            and all(isinstance(d, int) or d in subject.sizes for d in shape)
        ):
            fixed = next((dim for dim, size in enumerate(shape) if isinstance(size, int)), None)
            if fixed is not None:
                shape[fixed] = f"{name}_{fixed}"
        infos.append(TensorInfo(name, first.dtype.name, shape))
    return infos


def axis_infos(survey: SizeSurvey) -> list[AxisInfo]:
    """Each axis as declared, narrowed to what the model was seen to take."""
    infos = []
    for name, axis in survey.axes.items():
        tried, rejected = survey.sizes_tried(name), survey.sizes_rejected(name)
        # A size of 1 can slip through by broadcasting.
        common = math.gcd(*(size for size in tried if size > 1)) or 1
        between = [size for size in rejected if size > tried[0]]
        multiple = common if any(size % common for size in between) else axis.multiple
        low = max(multiple, tried[0] if rejected and rejected[0] < tried[0] else axis.min)
        high = survey.limits.get(name, axis.max)
        infos.append(AxisInfo(name, low, high, multiple, tried, rejected))
    return infos
