"""Converts a graph to fp16, but for its inputs, its outputs and what fp16 lacks the range for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.graph import editing, fused
from onnxport.graph.queries import (
    Facts,
    bodies_of,
    constant,
    graphs_in,
    input_of,
    inputs_of,
    name_of,
    nodes_in,
    readers_of,
    stored_tensor,
)
from onnxport.graph.rules import Rule, apply_rules
from onnxport.precision.positions import MOVING_OPS, Range, is_small_constant
from onnxport.precision.source import (
    FLOAT32,
    WEIGHTED_OPS,
    Setting,
    Source,
    add_initializer,
    interpose,
    named_node,
    observe,
)
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Array, Feed

LARGEST = 65504 / 4
"""A quarter of fp16's maximum, to leave room for inputs with larger values than the samples."""
_SMALLEST = 1e-6
"""Here fp16 has only four bits left. A smaller epsilon in a division could round to zero."""
_MASKED = -1e4
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_WITHOUT_FP16 = frozenset(
    {"CumSum", "Max", "Min", "NonMaxSuppression", "RandomUniformLike", "Range", "RoiAlign"}
    | {"TopK", "Upsample"}
)
"""The operators that ONNX, or some runtime, has only in float32."""
_FLOAT32_BY_DEFAULT = ("RandomNormal", "RandomUniform", "SequenceEmpty")
"""These give float32 unless they have a `dtype`."""


def with_bounded_biases(source: Source) -> Source:
    """Limit the masks of fused attention to what fp16 holds, or it would stay in float32."""
    model, bounded = source.copy(), dict[ir.Value, ir.Value]()
    nodes = [n for n in model.graph if n.domain == fused.DOMAIN and n.op_type == fused.ATTENTION]
    for node in nodes:
        if (bias := input_of(node, fused.BIAS_POSITION)) is None:
            continue
        if bias not in bounded:
            low = add_initializer(model.graph, f"{bias.name}/lowest", np.array(_MASKED, np.float32))
            model.graph.insert_before(
                node, clip := named_node("Clip", [bias, low], f"{low.name}/Clip")
            )
            bounded[bias], clip.outputs[0].type = clip.outputs[0], FLOAT32
        node.replace_input_with(fused.BIAS_POSITION, bounded[bias])
    return replace(source, model=model) if bounded else source


def measure_ranges(
    source: Source, feeds: Sequence[Feed], runtime: Runtime
) -> dict[ir.Value, Range]:
    """Return the range of each float32 input and computed tensor. `runtime` must not optimize."""
    graph = source.model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    floats = {name_of(value): value for value in values if value.type == FLOAT32}
    ranges: dict[ir.Value, Range] = defaultdict(Range)
    for arrays in observe(source, floats, feeds, runtime, "Measuring the ranges of values"):
        for name in floats.keys() & arrays.keys():
            ranges[floats[name]].add(arrays[name])
        arrays.clear()  # Or those of two runs would be held at once.
    return dict(ranges)


def out_of_range(graph: ir.Graph, ranges: Mapping[ir.Value, Range]) -> frozenset[str]:
    """Name the nodes that read or write a tensor which fp16 cannot hold."""
    magnitudes = {value: seen.largest for value, seen in ranges.items()}
    for value in (v for inner in graphs_in(graph) for v in inner.initializers.values()):
        if value.dtype == _FLOAT and (weights := constant(value)) is not None:
            seen = Range()
            seen.add(weights)
            magnitudes[value] = seen.largest
    tiny = {value for value, top in magnitudes.items() if 0 < top < _SMALLEST}
    unfit = tiny | _kept_from_zero(graph, tiny)
    unfit |= {value for value, top in magnitudes.items() if top > LARGEST}
    return frozenset(
        name_of(n) for n in nodes_in(graph) if not unfit.isdisjoint((*n.inputs, *n.outputs))
    )


def _kept_from_zero(graph: ir.Graph, epsilons: set[ir.Value]) -> set[ir.Value]:
    """Return the tensors that carry an epsilon to the division or logarithm that it protects.

    Their usual values fit fp16. But on a row of zeros they hold only the epsilon, which fp16 would
    turn into zero again, and `F.normalize` would give NaN.
    """
    guarded: set[ir.Value] = set()
    for node in nodes_in(graph):
        takes_epsilon = node.op_type in ("Add", "Clip", "Max") and epsilons & {*node.inputs}
        passes_it_on = node.op_type in MOVING_OPS | {"Sqrt"} and guarded & {*node.inputs}
        if takes_epsilon or passes_it_on:
            guarded.update(node.outputs)
    return guarded


def fp16_setting(source: Source, in_float32: frozenset[str]) -> Setting:
    """Return the conversion to fp16. The nodes named in `in_float32` are never converted."""
    always = in_float32 | {name_of(n) for n in nodes_in(source.model.graph) if _lacks_fp16(n)}
    always |= {
        name_of(node)
        for node in source.model.graph
        if _is_branch_without_weights(node) or _is_transpose_before_weights(node)
    }
    weights = _HalfWeights(source)

    def convert(kept: frozenset[str]) -> ir.Model:
        model, spared = source.copy(), _with_dependents(source.model.graph, kept | always)
        rewrite = partial(_convert_nodes, weights)
        rule = Rule("computed in fp16", None, rewrite, lambda _, node: node.name not in spared)
        apply_rules(model, [rule])
        return model

    return Setting("fp16", convert)


def _lacks_fp16(node: ir.Node) -> bool:
    if node.op_type.startswith("Scatter"):
        return node.attributes.get_string("reduction", "none") != "none"
    return node.op_type in _WITHOUT_FP16 or node.domain == "ai.onnx.ml"


def _is_branch_without_weights(node: ir.Node) -> bool:
    """Tell whether this is an If in which fp16 would save little. Ranges inside are not known."""
    inside = {inner.op_type for body in bodies_of(node) for inner in nodes_in(body)}
    # Casts around that attention would copy its cache on every call.
    saves_little = WEIGHTED_OPS.isdisjoint(inside) or fused.CACHED_ATTENTION in inside
    return node.op_type == "If" and saves_little


def _is_transpose_before_weights(node: ir.Node) -> bool:
    """Tell whether this is a Transpose that a MatMul with weights reads.

    In fp16, ONNX Runtime 1.32 fuses the two, and then crashes as it loads.
    """
    return node.op_type == "Transpose" and any(
        reader.op_type == "MatMul" and any(value.is_initializer() for value in inputs_of(reader))
        for reader in readers_of(node.outputs[0])
    )


def _with_dependents(graph: ir.Graph, kept: frozenset[str]) -> set[str]:
    """Add the nodes that must stay in float32 because the named ones do.

    Those are the nodes in their bodies. A sequence cannot be cast, so if one node with a sequence
    of floats stays, all do.
    """

    def with_bodies(names: set[str]) -> set[str]:
        bodies = (b for node in nodes_in(graph) if node.name in names for b in bodies_of(node))
        return names | {name_of(inner) for body in bodies for inner in nodes_in(body)}

    with_sequences = {
        name_of(node)
        for node in nodes_in(graph)
        for value in (*inputs_of(node), *node.outputs)
        if isinstance(value.type, ir.SequenceType) and value.dtype == _FLOAT
    }
    spared = with_bodies(set(kept))
    return with_bodies(spared | with_sequences) if spared & with_sequences else spared


class _HalfWeights:
    """Rounds each stored tensor once for all trials."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rounded: dict[ir.TensorProtocol | None, ir.TensorProtocol] = {}

    def of(self, value: ir.Value) -> ir.TensorProtocol:
        if (tensor := stored_tensor(value)) not in self._rounded:
            self._rounded[tensor] = self._source.keep(_as_half(np.asarray(constant(value))))
        return self._rounded[tensor]


def _as_half(array: Array) -> Array:
    """Round to fp16, without turning any other number into zero or infinity."""
    limits, sizes = np.finfo(np.float16), np.asarray(np.abs(array))
    is_ordinary = (sizes > 0) & np.isfinite(sizes)
    np.clip(sizes, limits.smallest_subnormal, limits.max, out=sizes, where=is_ordinary)
    return np.copysign(sizes, array, out=sizes).astype(np.float16)


def _convert_nodes(weights: _HalfWeights, facts: Facts, nodes: Sequence[ir.Node]) -> bool:
    """Make these nodes compute in fp16, and cast the tensors between them and the others."""
    graph, in_half = facts.model.graph, set(nodes)
    scales_of_resize = 2 if facts.opset > 10 else 1

    def dtype_read(node: ir.Node, position: int) -> ir.DataType:
        is_scales = node.op_type == "Resize" and position == scales_of_resize
        return _HALF if node in in_half and not is_scales else _FLOAT

    # These are noted first, since the model may have tensors that are fp16 already.
    reads = [
        (node, position)
        for node in nodes_in(graph)
        for position, value in enumerate(node.inputs)
        if value is not None and value.type == FLOAT32
    ]
    returned = {graph: _FLOAT} | {body: _HALF for node in nodes for body in bodies_of(node)}
    outputs = [(g, n) for g in returned for n, v in enumerate(g.outputs) if v.type == FLOAT32]

    for value in [value for inner in graphs_in(graph) for value in inner.initializers.values()]:
        uses = [use for use in value.uses() if dtype_read(*use) == _HALF]
        if uses and value.dtype == _FLOAT:
            _convert_initializer(value, uses, weights.of(value))
    for node in nodes:
        _convert_attributes(node, weights)
        for value in (*node.outputs, *(v for body in bodies_of(node) for v in body.inputs)):
            if value.dtype == _FLOAT:
                half = ir.TensorType(_HALF)
                is_sequence = isinstance(value.type, ir.SequenceType)
                value.type = ir.SequenceType(half) if is_sequence else half

    casts = _Casts()
    for owner, position in outputs:
        value = owner.outputs[position]
        owner.outputs[position] = result = casts.to(value, returned[owner])
        if owner is graph and result is not value:
            result.name, value.name = value.name, f"{value.name}/unwidened"
    for node, position in reads:
        if (read := node.inputs[position]) is not None:
            node.replace_input_with(position, casts.to(read, dtype_read(node, position)))
    return True


def _convert_initializer(
    value: ir.Value, uses: Sequence[tuple[ir.Node, int]], rounded: ir.TensorProtocol
) -> None:
    """Give an initializer to its `uses` in fp16. Other readers of a small one get it unrounded."""
    is_shared = len(uses) < len(value.uses())
    if value.is_graph_output() or (is_shared and is_small_constant(value)):
        assert isinstance(value.graph, ir.Graph)
        copy = add_initializer(value.graph, f"{value.name}/rounded", rounded)
        for reader, position in uses:
            reader.replace_input_with(position, copy)
    else:
        value.const_value, value.type = rounded, ir.TensorType(_HALF)


def _convert_attributes(node: ir.Node, weights: _HalfWeights) -> None:
    """Change the attributes that make a node's result float32."""
    attributes = node.attributes
    if node.op_type == "Constant" and node.outputs[0].dtype == _FLOAT:
        rounded = weights.of(node.outputs[0])
        attributes.clear()
        attributes.add(ir.AttrTensor("value", rounded))
    elif node.op_type == "ConstantOfShape":
        given = attributes.get_tensor("value")
        fill = np.zeros(1, np.float32) if given is None else given.numpy()
        if fill.dtype == np.float32:
            attributes.add(ir.AttrTensor("value", ir.Tensor(_as_half(fill))))
    elif not node.domain:
        name = "to" if node.op_type == "Cast" else "dtype"
        default = _FLOAT if node.op_type in _FLOAT32_BY_DEFAULT else None
        if attributes.get_int(name, default) == _FLOAT:
            attributes.add(ir.AttrInt64(name, int(_HALF)))


class _Casts:
    """Casts each tensor between float32 and fp16 at most once, right where it is made."""

    def __init__(self) -> None:
        self._made: dict[ir.Value, ir.Value] = {}

    def to(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value not in self._made:
            cast = named_node("Cast", [value], f"{value.name}/{dtype.numpy()}", to=int(dtype))
            self._made[value] = result = cast.outputs[0]
            result.type, result.shape = ir.TensorType(dtype), value.shape
            graph = value.graph
            assert isinstance(graph, ir.Graph)
            if (producer := value.producer()) is not None:
                graph.insert_after(producer, cast)
            elif len(graph):
                graph.insert_before(graph[0], cast)
            else:
                graph.append(cast)
        return self._made[value]


def rounding_each_tensor(converted: ir.Model) -> ir.Model:
    """Return a copy in which the CPU provider rounds every tensor to fp16, as fp16 hardware does.

    Left alone, it computes a chain of fp16 nodes in float32, which hides their rounding errors.
    It must round the input of an operator that it has in fp16, such as Identity, and any graph
    output. So each fp16 tensor passes through an Identity and becomes an output.
    """
    model = editing.copy(converted)
    for value in [value for node in model.graph for value in node.outputs]:
        if value.type == ir.TensorType(_HALF) and not value.is_graph_output():
            value.shape = None
            model.graph.outputs.append(interpose(value, f"{value.name}/unrounded", _identity))
    return model


def _identity(value: ir.Value) -> list[ir.Node]:
    return [named_node("Identity", [value], f"{value.name}/Identity")]
