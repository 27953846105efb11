"""Rules that replace the nodes which ONNX Runtime computes too loosely for where they stand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import (
    Facts,
    ancestors,
    attributes_of,
    constant,
    from_input_values,
    has_more_outputs,
    input_of,
    inputs_of,
    nodes_in,
    producer_of,
)
from onnxport.graph.rules import Rule, each_node

_MAX_STEPS = 4
"""How many nodes may lie between a node and the one that shows its error. A longer path runs
through the network's body."""
_MAX_FACTORS = 64
_KEEP_SMALL_VALUES = {
    *("Add", "Mul", "Div", "Clip", "Max", "Cast", "Identity", "Reshape", "Transpose", "Squeeze"),
    *("Unsqueeze", "Slice", "Gather"),
}
_KEEP_NAN = {"Add", "Sub", "Mul", "Div", "Abs", "Neg", "Identity", "Reshape", "Squeeze"}

_NAN_COUNTS_AS = {"Sign": 0, "ArgMax": np.inf, "ArgMin": -np.inf}
_KEEP_LARGE_VALUES = {
    *("Add", "Sub", "Neg", "Abs", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze"),
    *("Flatten", "Concat", "BitwiseXor"),
}

_ELU_DEFAULTS = {
    "Elu": {"alpha": 1.0},
    "Celu": {"alpha": 1.0},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
}
_SCALE_WITH_FIRST_INPUT = {
    *_ELU_DEFAULTS,
    *("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather"),
    *("Split", "Pad", "Neg", "Div", "Relu", "LeakyRelu", "PRelu", "Tanh", "MaxPool", "AveragePool"),
    *("GlobalAveragePool", "ReduceMean", "ReduceSum", "Cast"),
}
_PRODUCTS = {"Mul", "MatMul", "Gemm", "Conv", "ConvTranspose"}
"""A third input of these is a bias."""
_SUMS = {"Add", "Sub", "Concat"}


def _feeds_a_log(facts: Facts, node: ir.Node) -> bool:
    return facts.leads_to(node.outputs[0], "Log", _KEEP_SMALL_VALUES, _MAX_STEPS)


def _exact_sigmoid(builder: Builder, node: ir.Node) -> Expr:
    """Write a Sigmoid that keeps the digits of a small result.

    ONNX Runtime's is a polynomial with an absolute error near 1e-7, and is zero from -18 down.
    That is harmless for a probability, and ruins `log(sigmoid(x) + eps)`.
    """
    negated = builder.input(0).op("Neg")
    if negated.dtype == np.float64:
        # ONNX Runtime has no Softplus in float64.
        return (negated.op("Exp") + 1).op("Reciprocal")
    return negated.op("Softplus").op("Neg").op("Exp")


def _rewrite_tiny_elus(facts: Facts, nodes: Sequence[ir.Node]) -> bool:
    """Replace the ELUs that a tiny input reaches as it is.

    ONNX Runtime computes `exp(x) - 1` for Elu, Selu and Celu, which drops the digits of a small
    `x`. Behind a bias or a norm no tensor is small throughout, so there the plain operator stays.
    """
    tiny = set(facts.model.graph.inputs)
    for node in nodes_in(facts.model.graph):
        if _gives_tiny_outputs(node, tiny):
            tiny.update(alias for value in node.outputs for alias in facts.aliases(value))
    return each_node(_exact_elu)(facts, [node for node in nodes if node.outputs[0] in tiny])


def _gives_tiny_outputs(node: ir.Node, tiny: set[ir.Value]) -> bool:
    inputs = inputs_of(node)
    if node.op_type in _PRODUCTS:
        return len(inputs) == 2 and not tiny.isdisjoint(inputs)
    if node.op_type in _SUMS:
        return tiny.issuperset(inputs)
    return node.op_type in _SCALE_WITH_FIRST_INPUT and inputs[0] in tiny


def _exact_elu(builder: Builder, node: ir.Node) -> Expr:
    """Write `exp(x) - 1` as `tanh(x / 2) * (exp(x) + 1)`, in which nothing cancels."""
    settings, x = _ELU_DEFAULTS[node.op_type] | attributes_of(node), builder.input(0)
    exponent = x.op("Min", 0)
    if node.op_type == "Celu":
        exponent = exponent / settings["alpha"]
    expm1 = (exponent * 0.5).op("Tanh") * (exponent.op("Exp") + 1)
    elu = x.op("Relu") + expm1 * settings["alpha"]
    return elu * settings["gamma"] if "gamma" in settings else elu


def _is_tested_for_nan(facts: Facts, node: ir.Node) -> bool:
    return facts.leads_to(node.outputs[0], "IsNaN", _KEEP_NAN, _MAX_STEPS)


def _extreme_with_nan(builder: Builder, node: ir.Node) -> Expr:
    """Write a maximum or a minimum that passes NaN on.

    torch's does, so `isfinite(x.max())` is a usual test of a tensor. ONNX Runtime's skips NaN.
    """
    values, axes, settings = builder.input(0), builder.optional_input(1), attributes_of(node)
    extreme = values.op(node.op_type, axes, **settings)
    has_nan = values.test("IsNaN").to(np.float32).op("ReduceMax", axes, **settings).to(bool)
    return builder.constant(np.nan, values.dtype).where(has_nan, extreme)


def _pooling_with_nan(builder: Builder, node: ir.Node) -> Expr:
    values, settings = builder.input(0), attributes_of(node)
    pooled = values.op(node.op_type, **settings)
    has_nan = values.test("IsNaN").to(values.dtype).op(node.op_type, **settings) > 0
    # A window of minus infinity alone gives the lowest finite number.
    is_lowest = (pooled > float(np.finfo(values.dtype).min)).test("Not")
    lowered = builder.constant(-np.inf, values.dtype).where(is_lowest, pooled)
    return builder.constant(np.nan, values.dtype).where(has_nan, lowered)


def _clip_with_infinity(builder: Builder, node: ir.Node) -> Expr:
    """Write a Clip with one bound, whose other ONNX takes to be the largest finite number."""
    x, settings = builder.input(0), attributes_of(node)
    for operator, position, name in (("Max", 1, "min"), ("Min", 2, "max")):
        if (bound := builder.optional_input(position) or settings.get(name)) is not None:
            x = x.op(operator, bound)
    return x


def _with_non_finite(builder: Builder, node: ir.Node) -> Expr | None:
    if node.op_type == "Clip":
        return _clip_with_infinity(builder, node)
    if node.op_type in _NAN_COUNTS_AS:
        x = builder.input(0)
        stand_in = builder.constant(_NAN_COUNTS_AS[node.op_type], x.dtype)
        return builder.add(
            node.op_type, [stand_in.where(x.test("IsNaN"), x)], x.dtype, **attributes_of(node)
        )
    if node.op_type in ("ReduceMax", "ReduceMin"):
        return _extreme_with_nan(builder, node)
    return None if has_more_outputs(node) else _pooling_with_nan(builder, node)


def _may_pass_2_to_the_53(facts: Facts, node: ir.Node) -> bool:
    """Tell whether integers are summed that are products, as the terms of a hash are."""
    makers = ancestors(
        node.graph or facts.model.graph,
        inputs_of(node)[:1],
        lambda n: n.op_type in _KEEP_LARGE_VALUES,
    )
    has_product = any(maker.op_type in ("Mul", "Pow", "BitShift") for maker in makers)
    is_of_values = has_product and node.inputs[0] in from_input_values(facts.model.graph)
    return is_of_values and facts.dtype(node.inputs[0]) == ir.DataType.INT64


def _exact_integer_sum(builder: Builder, node: ir.Node) -> Expr:
    """Sum the upper and the lower halves apart. ONNX Runtime adds int64 in float64."""
    x, axes, settings = builder.input(0), builder.optional_input(1), attributes_of(node)
    upper = x / 2**32
    lower = x - upper * 2**32
    return upper.op("ReduceSum", axes, **settings) * 2**32 + lower.op("ReduceSum", axes, **settings)


def _multiplies_integer_values(facts: Facts, node: ir.Node) -> bool:
    is_of_values = node.inputs[0] in from_input_values(facts.model.graph)
    return is_of_values and facts.dtype(node.inputs[0]) == ir.DataType.INT64


def _exact_integer_product(builder: Builder, node: ir.Node) -> Expr | None:
    """Multiply the factors one by one, if they are few. ONNX Runtime does it in float64."""
    x, settings = builder.input(0), attributes_of(node)
    shape, given = builder.facts.shape(x.value), input_of(node, 1)
    axes = settings.get("axes", []) if given is None else constant(given)
    if not shape or axes is None or settings.get("noop_with_empty_axes"):
        return None
    lengths = {int(axis) % len(shape): shape[axis] or 0 for axis in axes} or dict(enumerate(shape))
    if not all(length and length <= _MAX_FACTORS for length in lengths.values()):
        return None
    for axis, length in lengths.items():
        x = reduce(Expr.__mul__, [x.sliced(axis, n, n + 1) for n in range(length or 0)])
    return x if settings.get("keepdims", 1) else x.squeezed(*lengths)


def _takes_corners(facts: Facts, node: ir.Node) -> bool:
    """Tell whether the boxes are corners that have not been through this rule."""
    maximum = producer_of(node.inputs[0], "Max")
    corners = producer_of(input_of(maximum, 1), "Gather") if maximum else None
    is_shrunk = maximum and corners and corners.inputs[0] is maximum.inputs[0]
    return not attributes_of(node).get("center_point_box") and not is_shrunk


def _nms_without_swapped_boxes(builder: Builder, node: ir.Node) -> Expr:
    """Shrink each box whose corners are swapped to no area.

    In torchvision such a box overlaps nothing. ONNX would put its corners in order.
    """
    boxes = builder.input(0)
    shrunk = boxes.op("Max", boxes.op("Gather", builder.constant([0, 1, 0, 1]), axis=2))
    return builder.add(node.op_type, [shrunk, *node.inputs[1:]], np.int64)


def _is_float32(facts: Facts, node: ir.Node) -> bool:
    return ir.DataType.FLOAT in map(facts.dtype, node.inputs)


def _norm_summed_in_float64(builder: Builder, node: ir.Node) -> Expr:
    """Write instance or group normalization with its statistics summed in float64.

    ONNX Runtime adds up a whole group in float32. On noise the rounding errors cancel. On a scan
    with a large even background they all go one way, and the result is off in its fourth digit.
    """

    def mean(rows: Expr) -> Expr:
        return rows.to(np.float64).averaged(2).to(np.float32)

    x, scale, bias = map(builder.input, range(3))
    rows = x.reshaped(0, 0, -1)
    centred = rows - mean(rows)
    deviation = (mean(centred * centred) + attributes_of(node).get("epsilon", 1e-5)).op("Sqrt")
    scaled = centred * (scale.reshaped(-1, 1) / deviation)
    return (scaled + bias.reshaped(-1, 1)).reshaped(x.shape())


EXACT_RULES = (
    Rule(
        "spelled out a sigmoid whose logarithm is taken",
        {"Sigmoid"},
        each_node(_exact_sigmoid),
        _feeds_a_log,
    ),
    Rule("spelled out an ELU that tiny inputs reach", _ELU_DEFAULTS, _rewrite_tiny_elus),
    Rule(
        "passed NaN through a maximum that is tested for it",
        {"ReduceMax", "ReduceMin"},
        each_node(_extreme_with_nan),
        _is_tested_for_nan,
    ),
    Rule(
        "kept all digits of a sum of large integers",
        {"ReduceSum"},
        each_node(_exact_integer_sum),
        _may_pass_2_to_the_53,
    ),
    Rule(
        "kept all digits of a product of integers",
        {"ReduceProd"},
        each_node(_exact_integer_product),
        _multiplies_integer_values,
    ),
    Rule(
        "kept boxes with swapped corners from overlapping in NMS",
        {"NonMaxSuppression"},
        each_node(_nms_without_swapped_boxes),
        _takes_corners,
    ),
)
"""Every exported graph gets these."""

NON_FINITE = Rule(
    "passed NaN and infinity on as torch does",
    {"Clip", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", *_NAN_COUNTS_AS},
    each_node(_with_non_finite),
    _is_float32,
)
"""This is slower to run, so it is only for a model that expects such values."""

EXACT_STATISTICS = Rule(
    "summed a norm's statistics in float64",
    {"InstanceNormalization"},
    each_node(_norm_summed_in_float64),
    _is_float32,
)
"""This is slower to run, so it is only for a file that is slightly off without it."""
