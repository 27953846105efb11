"""Rules that replace the nodes which ONNX Runtime computes too loosely for where they stand."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, attributes_of, inputs_of, nodes_in
from onnxport.graph.rules import Rule, each_node

_MAX_STEPS = 4
"""How many nodes may lie between a node and the one that shows its error. A longer path runs
through the network's body."""
_KEEP_SMALL_VALUES = {
    *("Add", "Mul", "Div", "Clip", "Max", "Cast", "Identity", "Reshape", "Transpose", "Squeeze"),
    *("Unsqueeze", "Slice", "Gather"),
}
_KEEP_NAN = {"Add", "Sub", "Mul", "Div", "Abs", "Neg", "Identity", "Reshape", "Squeeze"}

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
    # Zero divided by zero is a NaN of whichever float type the values have.
    zero = extreme - extreme
    return (zero / zero).where(has_nan, extreme)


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
)
"""Every exported graph gets these."""

EXACT_STATISTICS = Rule(
    "summed a norm's statistics in float64",
    {"InstanceNormalization"},
    each_node(_norm_summed_in_float64),
    _is_float32,
)
"""This is slower to run, so it is only for a file that is slightly off without it."""
