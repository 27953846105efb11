"""Float arithmetic on sizes, which Python does in float64 and both exporters write in float32.

That is harmless until the result is rounded: `int(90 * 0.7)` is 62 in Python and 63 in the graph.
"""

from __future__ import annotations

from collections.abc import Collection
from fractions import Fraction

import numpy as np
import onnx
from onnx import TensorProto

from onnxport.graph import store
from onnxport.graph.dataflow import inputs_read, with_nodes_replaced
from onnxport.graph.node_writer import NodeWriter
from onnxport.size_analysis.walker import Tensors

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_ROUNDINGS = {"Floor", "Ceil", "Round", *_COMPARISONS}
_INEXACT = {"Mul", "Div", "Mod", "Pow", "Sqrt", "Reciprocal", "Log", "Exp"}
_ARITHMETIC = {
    *_INEXACT,
    *("Add", "Sub", "Neg", "Abs"),
    *("Min", "Max", "Where", "Cast", "CastLike", "Identity", "Squeeze", "Unsqueeze", "Reshape"),
    *_ROUNDINGS,
}
_LARGEST_DENOMINATOR = 1000


def from_sizes(model: onnx.ModelProto) -> set[str]:
    """The tensors that are computed from shapes and constants alone, and from some shape."""
    constants, found = {tensor.name for tensor in store.tensors(model)}, set[str]()
    for node in store.nodes(model):
        others = [name for name in inputs_read(node) if name not in constants]
        if not others:
            constants.update(node.output)
        elif node.op_type in ("Shape", "Size") or found.issuperset(others):
            found.update(node.output)
    return found


def roundings(model: onnx.ModelProto) -> list[str]:
    """The tensors in which a float that comes from sizes is rounded or compared.

    A size that is only cast, added or compared, as the positions of a causal mask are, stays exact.
    """
    sizes, floats, inexact, found = from_sizes(model), set[str](), set[str](), []
    for node in store.nodes(model):
        if node.output[0] not in sizes or node.op_type in ("Shape", "Size"):
            continue
        target = _cast_target(node)
        reads_float = not floats.isdisjoint(node.input)
        gives_no_float = node.op_type in _COMPARISONS or target not in (None, *_FLOATS)
        reads_inexact = not inexact.isdisjoint(node.input)
        if reads_inexact and (gives_no_float or node.op_type in _ROUNDINGS):
            found.append(node.output[0])
        if target in _FLOATS or (reads_float and not gives_no_float):
            floats.update(node.output)
            if reads_inexact or node.op_type in _INEXACT:
                inexact.update(node.output)
    return [*found, *_rounded_with_values(model, sizes, inexact)]


def _rounded_with_values(model: onnx.ModelProto, sizes: set[str], inexact: set[str]) -> list[str]:
    """Those of the `inexact` that meet an input's values first, as in `(ids * (30 / n)).long()`."""
    behind: dict[str, set[str]] = {name: {name} for name in inexact}
    found = set[str]()
    for node in store.nodes(model):
        if node.output[0] in sizes or node.op_type not in _ARITHMETIC:
            continue
        sources = set[str]().union(*(behind.get(name, ()) for name in node.input))
        if node.op_type in _ROUNDINGS or _cast_target(node) not in (None, *_FLOATS):
            found |= sources
        else:
            behind[node.output[0]] = sources
    return sorted(found)


def _cast_target(node: onnx.NodeProto) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == "to"), None)


def in_float64(
    model: onnx.ModelProto, tensors: Tensors, python_floats: Collection[float]
) -> onnx.ModelProto:
    """A copy that computes single numbers in float64, as Python does.

    `tensors` are those that lead to the roundings, at any one size. Each keeps its name and its
    type. Arithmetic on several values at once stays in float32, since torch does that so too.
    """
    sizes, wide, reciprocals = from_sizes(model), dict[str, str](), dict[str, str]()
    replacements = {}
    for node in model.graph.node:
        output, writer = node.output[0], NodeWriter(f"{node.output[0]}/float64")
        if output not in sizes or not _is_number_arithmetic(node, tensors):
            continue
        inputs = []
        for name in node.input:
            value = tensors[name].value if name else None
            if name in wide or value is None or value.dtype != np.float32:
                inputs.append(wide.get(name, name))
            elif name in sizes:
                inputs.append(writer.cast(name, np.float64))
            else:
                number = as_written(value.item(), python_floats)
                inputs.append(writer.constant(np.full(value.shape, number), np.float64))
        gives_float = tensors[output].dtype == TensorProto.FLOAT
        if node.op_type in ("Cast", "CastLike") and gives_float:
            result = writer.cast(inputs[0], np.float64)
        elif node.op_type == "Mul" and node.input[0] in reciprocals:
            # A trace records `800 / size` as `size.reciprocal() * 800`, which rounds twice.
            result = writer.add("Div", inputs[1], reciprocals[node.input[0]])
        else:
            result = writer.add(node.op_type, *inputs)
            writer.nodes[-1].attribute.extend(node.attribute)
        if node.op_type == "Reciprocal":
            reciprocals[output] = inputs[0]
        if gives_float:
            wide[output] = result
            writer.cast(result, np.float32)
        replacements[output] = writer.ending_in(output)
    return with_nodes_replaced(model, replacements)


def _is_number_arithmetic(node: onnx.NodeProto, tensors: Tensors) -> bool:
    names = [name for name in (*node.input, *node.output) if name]
    if node.op_type not in _ARITHMETIC or not all(name in tensors for name in names):
        return False
    floats = [tensors[name] for name in names if tensors[name].dtype == TensorProto.FLOAT]
    return bool(floats) and all(t.count == 1 and t.value is not None for t in floats)


def as_written(rounded: float, python_floats: Collection[float]) -> float:
    """The Python float that an exporter rounded to this float32.

    It is one that the model was seen to use, or else the simplest that fits, such as 0.7 or 1 / 3.
    """
    if not np.isfinite(rounded):
        return rounded
    fraction = float(Fraction(rounded).limit_denominator(_LARGEST_DENOMINATOR))
    candidates = (*sorted(python_floats), fraction, float(str(np.float32(rounded))))
    with np.errstate(over="ignore"):
        return next(number for number in candidates if float(np.float32(number)) == rounded)
