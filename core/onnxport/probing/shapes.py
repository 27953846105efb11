"""The shapes and ranges that the probes showed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxport._support import context
from onnxport._support.dtypes import as_real
from onnxport.building.inputs.plan import Plan
from onnxport.building.prepared import PreparedModel
from onnxport.probing.probes import ProbeSet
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


def output_infos(
    model: PreparedModel, probes: ProbeSet, is_data_dependent: Sequence[bool]
) -> list[TensorInfo]:
    """`is_data_dependent` marks outputs whose shape may depend on values, seen to or not."""
    infos = []
    for index, name in enumerate(model.output_names):
        shape = _output_shape(model, probes, index)
        has_own_axis = any(isinstance(dim, str) and dim not in model.sizes for dim in shape)
        fixed = [position for position, dim in enumerate(shape) if isinstance(dim, int)]
        if is_data_dependent[index] and not has_own_axis and fixed:
            # No probe showed which axis depends on the values. It is nearly always the first.
            shape[fixed[0]] = f"{name}_{fixed[0]}"
        infos.append(TensorInfo(name, probes.first.expected[index].dtype.name, shape))
    return infos


def _output_shape(model: PreparedModel, probes: ProbeSet, index: int) -> list[int | str]:
    """Each axis is a number if it never changed, or else named after the input axis it equals."""
    name, rank = model.output_names[index], len(probes.first.output_shapes[index])
    same_rank = [probe for probe in probes if len(probe.output_shapes[index]) == rank]
    if len(same_rank) < len(list(probes)):
        context.notice(f"The model gives {name} another rank at some sizes, and so does the file.")
    shape: list[int | str] = []
    for position in range(rank):
        seen = [probe.output_shapes[index][position] for probe in same_rank]
        equal_axes = (axis for axis in model.sizes if seen == [p.sizes[axis] for p in same_rank])
        own_name = model.output_axis_names(index).get(position, f"{name}_{position}")
        shape.append(seen[0] if len(set(seen)) == 1 else next(equal_axes, own_name))
    return shape


def axis_infos(survey: SizeSurvey, upper_limits: Mapping[str, int]) -> list[AxisInfo]:
    """Each axis as declared, narrowed to the sizes that the model was seen to accept."""
    infos = []
    for name, axis in survey.axes.items():
        tried, rejected = survey.sizes_tried(name), survey.sizes_rejected(name)
        multiple = survey.multiple_of(name)
        low = tried[0] if rejected and rejected[0] < tried[0] else axis.min
        low = low and max(multiple, low)
        infos.append(
            AxisInfo(name, low, upper_limits.get(name, axis.max), multiple, tried, rejected)
        )
    return infos
