"""Tells what TensorRT's ONNX parser refuses, on machines on which no engine can be built.

The facts are those of the operator table that NVIDIA publishes with the parser of TensorRT 10.0.
Later releases lift some of these limits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxport.graph import editing, store
from onnxport.graph.queries import (
    Facts,
    attributes_of,
    constant,
    has_more_outputs,
    input_of,
    inputs_of,
    is_stored,
    nodes_in,
)

RELEASE = "10.0"
_OPSETS = range(9, 21)
_LACKING = frozenset(
    """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    CenterCropPad Col2Im Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear
    HammingWindow HannWindow ImageDecoder MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix
    Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
    QLinearConv QLinearMatMul RegexFullMatch STFT SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence
    StringConcat StringNormalizer StringSplit TfIdfVectorizer Unique
    """.split()  # noqa: SIM905
)
_TYPES = {
    *(ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE),
    *(ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL),
}
_CONSTANT_INPUTS = {
    **dict.fromkeys(("CumSum", "OneHot", "Squeeze", "Unsqueeze"), 1),
    **dict.fromkeys(("Pad", "Slice"), 3),
    "Dropout": 2,
}
"""The position of an input that must be known when the engine is built. So must a Reduce's axes."""
_ATTRIBUTES: dict[str, dict[str, tuple[int | str, ...]]] = {
    "LSTM": {"input_forget": (0,), "layout": (0,)},
    # The table leaves out cubic resizing and 1D pooling, but the parser has both.
    "Resize": {
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": (
            *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
            *("asymmetric", "align_corners"),
        ),
    },
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
}
"""The values that an attribute may have. The first is its default."""
_RANKS = {"AveragePool": (3, 4, 5), "MaxPool": (3, 4, 5), "DeformConv": (3, 4), "GridSample": (4,)}
_UNREAD_CONSTANTS = ("sparse_value", "value_string", "value_strings")
_MAX_TOP_K = 3840


def objections(proto: onnx.ModelProto) -> Iterator[str]:
    """Yield each reason why the parser would refuse a model."""
    model = editing.from_proto(proto)
    facts = Facts(model)
    if facts.opset not in _OPSETS:
        yield f"it takes opsets {_OPSETS[0]} to {_OPSETS[-1]}, and this is {facts.opset}"
    # onnx-ir does not tell which tensors are sparse.
    constants = (node for node in store.nodes(proto) if node.op_type == "Constant")
    if any(given.name in _UNREAD_CONSTANTS for node in constants for given in node.attribute):
        yield "its Constant holds neither text nor a sparse tensor"
    edges = {*model.graph.inputs, *model.graph.outputs}
    for node in nodes_in(model.graph):
        is_quantizing = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        if reason := (_quantizing_rule if is_quantizing else _operator_rule)(node, facts):
            yield reason
        if not is_quantizing and node.op_type != "Constant":
            yield from _type_rule(node, facts, edges)


def _operator_rule(node: ir.Node, facts: Facts) -> str:
    name = node.op_type
    if node.domain:
        return f"it needs a plugin for {node.domain}::{name}"
    if name in _LACKING:
        return f"it lacks {name}"
    position = 1 if name.startswith("Reduce") else _CONSTANT_INPUTS.get(name, len(node.inputs))
    if facts.varies(input_of(node, position)):
        return f"input {position} of {name} must be a constant"
    return next((f"its {name} {limit}" for limit in _limits_met(node, facts)), "")


def _limits_met(node: ir.Node, facts: Facts) -> Iterator[str]:
    """Yield each restriction of the table that the node breaks. Unknown ranks break none."""
    name, settings = node.op_type, attributes_of(node)
    shape = facts.shape(input_of(node, 0))
    if name.endswith("Pool") and any(step > 1 for step in settings.get("dilations", ())):
        yield "has no dilation"
    if name in ("MaxPool", "LayerNormalization") and has_more_outputs(node):
        yield "has only the first output"
    for attribute, allowed in _ATTRIBUTES.get(name, {}).items():
        if settings.get(attribute, allowed[0]) not in allowed:
            yield f"does not take {attribute}={settings[attribute]}"
    if shape is not None and len(shape) not in _RANKS.get(name, [len(shape)]):
        yield f"takes no {len(shape)}D tensors"

    match name:
        case "DeformConv" if not _has_equal_halves(settings.get("pads", [])):
            yield "needs the same padding at both ends"
        case "Dropout" if (mode := constant(input_of(node, 2))) is not None and mode.any():
            yield "has no training mode"
        case "EyeLike" if None in (shape or ()):
            yield "needs an input of a fixed shape"
        case "Hardmax" if (
            shape and shape[settings.get("axis", -1 if facts.opset > 12 else 1)] is None
        ):
            yield "needs a fixed size along its axis"
        case "GRU" | "LSTM" | "RNN" if settings.get("direction") == "bidirectional":
            if not _has_equal_halves(settings.get("activations", [])):
                yield "needs the same activations in both directions"
        case "If":
            yield from _limits_of_if(settings, facts)
        case "Loop":
            yield from _limits_of_loop(node, settings["body"], facts)
        case "Resize" if "axes" in settings and facts.varies(input_of(node, 2)):
            if shape and list(settings["axes"]) != list(range(len(shape))):
                yield "needs computed scales for all axes"
        case "TopK" if (k := constant(input_of(node, 1))) is not None:
            if (k >= _MAX_TOP_K).any():
                yield f"needs k under {_MAX_TOP_K}"


def _limits_of_if(branches: dict[str, Any], facts: Facts) -> Iterator[str]:
    outputs = (branches[f"{side}_branch"].outputs for side in ("then", "else"))
    for one, other in zip(*outputs, strict=True):
        if one.name == other.name:
            yield "needs other names for the outputs of each branch"
        elif len({facts.rank(one), facts.rank(other)} - {None}) > 1:
            yield "needs outputs of the same rank from both branches"


def _limits_of_loop(node: ir.Node, body: ir.Graph, facts: Facts) -> Iterator[str]:
    carried = node.inputs[2:]
    if len(node.outputs) > len(carried) and not is_stored(input_of(node, 0)):
        yield "collects outputs only over a fixed number of turns"
    for first, result in zip(carried, body.outputs[1:], strict=False):
        before, after = facts.shape(first), facts.shape(result)
        if before is None or after is None:
            continue
        sizes = ({one, other} - {None} for one, other in zip(before, after, strict=False))
        if len(before) != len(after) or any(len(size) > 1 for size in sizes):
            yield "needs values that keep their shape from turn to turn"


def _has_equal_halves(values: Sequence[Any]) -> bool:
    return values[: len(values) // 2] == values[len(values) // 2 :]


def _quantizing_rule(node: ir.Node, facts: Facts) -> str:
    is_quantize = node.op_type == "QuantizeLinear"
    quantized = facts.dtype(node.outputs[0] if is_quantize else node.inputs[0])
    if quantized is not None and quantized in (ir.DataType.UINT8, ir.DataType.INT32):
        return f"its {node.op_type} takes no {quantized.name.lower()}"
    if any(map(facts.varies, node.inputs[1:])):
        return f"the scale and the zero point of {node.op_type} must be constants"
    zero_point = constant(input_of(node, 2))
    if zero_point is not None and zero_point.any():
        return f"the zero point of {node.op_type} must be 0"
    scale = constant(node.inputs[1])
    if scale is not None and scale.size > 1 and facts.varies(node.inputs[0]):
        return "only weights may have a scale for each channel"
    return ""


def _type_rule(node: ir.Node, facts: Facts, edges: set[ir.Value]) -> Iterator[str]:
    for value in (*inputs_of(node), *node.outputs):
        element = facts.dtype(value)
        if element == ir.DataType.UINT8:
            # Bytes may only enter or leave the network, and be moved about or cast on the way.
            if value not in edges or node.op_type not in ("Cast", "Identity", "Shape"):
                yield f"it takes uint8 only as an input or an output, and {node.op_type} uses it"
        elif element is not None and element not in _TYPES:
            yield f"its {node.op_type} takes no {element.name.lower()}"
