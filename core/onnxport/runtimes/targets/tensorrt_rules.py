"""What TensorRT's ONNX parser refuses, for machines on which no engine can be built.

The facts are those of the operator table that NVIDIA publishes with the parser of TensorRT 10.0.
Later releases lift some of these limits.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import NodeProto, TensorProto

from onnxport.graph import store
from onnxport.graph.facts import GraphFacts, attributes_of, input_of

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
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.UNDEFINED),
}
_CONSTANT_INPUTS = {
    **dict.fromkeys(("CumSum", "OneHot", "Squeeze", "Unsqueeze"), 1),
    **dict.fromkeys(("Pad", "Slice"), 3),
}
"""The position of an input that must be known when the engine is built. So must a Reduce's axes."""
_MAX_TOP_K = 3840


def objections(model: onnx.ModelProto) -> Iterator[str]:
    if (opset := store.opset_of(model)) not in _OPSETS:
        yield f"it takes opsets {_OPSETS[0]} to {_OPSETS[-1]}, and this is {opset}"
    facts = GraphFacts(model)
    edges = {value.name for value in (*model.graph.input, *model.graph.output)}
    for node in store.nodes(model):
        is_quantizing = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        if (
            reason := _quantizing_rule(node, facts)
            if is_quantizing
            else _operator_rule(node, facts)
        ):
            yield reason
        if not is_quantizing and node.op_type != "Constant":
            yield from _type_rule(node, facts, edges)


def _operator_rule(node: NodeProto, facts: GraphFacts) -> str:
    name, settings = node.op_type, attributes_of(node)
    if node.domain not in ("", "ai.onnx"):
        return f"it needs a plugin for {node.domain}::{name}"
    if name in _LACKING:
        return f"it lacks {name}"
    position = 1 if name.startswith("Reduce") else _CONSTANT_INPUTS.get(name, len(node.input))
    if facts.varies(input_of(node, position)):
        return f"input {position} of {name} must be a constant"
    if name.endswith("Pool") and any(step > 1 for step in settings.get("dilations", ())):
        return f"its {name} has no dilation"
    if name in ("MaxPool", "LayerNormalization") and any(node.output[1:]):
        return f"its {name} has only the first output"
    if name == "GridSample" and facts.rank(node.input[0]) not in (4, None):
        return "its GridSample takes only 4D tensors"
    if name == "Resize" and settings.get("antialias"):
        return "its Resize has no antialiasing"
    if name == "ScatterND" and settings.get("reduction", "none") != "none":
        return "its ScatterND has no reduction"
    if name == "TopK" and (k := facts.constant(node.input[-1])) is not None and k.size == 1:
        return f"its TopK needs k under {_MAX_TOP_K}" if k.item() >= _MAX_TOP_K else ""
    return ""


def _quantizing_rule(node: NodeProto, facts: GraphFacts) -> str:
    is_quantize = node.op_type == "QuantizeLinear"
    quantized = facts.element_type(node.output[0] if is_quantize else node.input[0])
    if quantized in (TensorProto.UINT8, TensorProto.INT32):
        return f"its {node.op_type} takes no {_type_name(quantized)}"
    if any(name and facts.varies(name) for name in node.input[1:]):
        return f"the scale and the zero point of {node.op_type} must be constants"
    zero_point = facts.constant(node.input[2]) if len(node.input) > 2 else None
    if zero_point is not None and zero_point.any():
        return f"the zero point of {node.op_type} must be 0"
    scale = facts.constant(node.input[1])
    if scale is not None and scale.size > 1 and facts.varies(node.input[0]):
        return "only weights may have a scale for each channel"
    return ""


def _type_rule(node: NodeProto, facts: GraphFacts, edges: set[str]) -> Iterator[str]:
    for name in filter(None, (*node.input, *node.output)):
        element = facts.element_type(name)
        if element == TensorProto.UINT8:
            # Bytes may only enter or leave the network, and be moved about or cast on the way.
            if name not in edges or node.op_type not in ("Cast", "Identity", "Shape"):
                yield f"it takes uint8 only as an input or an output, and {node.op_type} uses it"
        elif element not in _TYPES:
            yield f"its {node.op_type} takes no {_type_name(element)}"


def _type_name(element: int) -> str:
    return TensorProto.DataType.Name(element).lower()
