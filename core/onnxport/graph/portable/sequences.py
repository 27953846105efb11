"""A rule that does without sequences of tensors, which dynamo writes for `chunk` and `split`."""

from __future__ import annotations

import onnx_ir as ir

from onnxport.graph.builder import END, Builder, Expr
from onnxport.graph.queries import attributes_of, constant, input_of, inputs_of, producer_of
from onnxport.graph.rules import Rule, each_node


def _without_sequence(builder: Builder, node: ir.Node) -> Expr | None:
    return (_element if node.op_type == "SequenceAt" else _concatenation)(builder, node)


def _element(builder: Builder, node: ir.Node) -> Expr | None:
    if (position := constant(node.inputs[1])) is None:
        return None
    if split := producer_of(node.inputs[0], "SplitToSequence"):
        return _piece(builder, split, position.item())
    tensors = _listed(node.inputs[0])
    return builder.read(tensors[position.item()]) if tensors else None


def _piece(builder: Builder, split: ir.Node, index: int) -> Expr | None:
    settings, (whole, *given) = attributes_of(split), map(builder.read, inputs_of(split))
    axis = settings.get("axis", 0)
    if not given:
        piece = whole.sliced(axis, index, index + 1 or END)
        return piece if settings.get("keepdims", 1) else piece.squeezed(axis)
    if (rank := builder.facts.rank(given[0].value)) is None:
        return None
    lengths = given[0].to("int64").reshaped(-1)
    if rank == 0:
        # All pieces have this length, though the last may be cut short.
        count = (whole.size(axis) + lengths - 1) / lengths
        start = lengths * (count + index if index < 0 else index)
        return whole.sliced(axis, start, start + lengths)
    start = lengths.sliced(0, 0, index).summed(0) if index else builder.constant([0])
    return whole.sliced(axis, start, start + lengths.sliced(0, index, index + 1 or END))


def _concatenation(builder: Builder, node: ir.Node) -> Expr | None:
    if not (tensors := _listed(node.inputs[0])):
        return None
    settings, parts = attributes_of(node), list(map(builder.read, tensors))
    if settings.get("new_axis"):
        parts = [part.unsqueezed(settings["axis"]) for part in parts]
    return builder.joined(parts, settings["axis"])


def _listed(sequence: ir.Value | None) -> list[ir.Value] | None:
    """Return the tensors of a sequence that the graph lists, or appends to one by one."""
    appended: list[ir.Value] = []
    while (insertion := producer_of(sequence, "SequenceInsert")) and input_of(insertion, 2) is None:
        sequence, last = inputs_of(insertion)
        appended.insert(0, last)
    start = producer_of(sequence, "SequenceConstruct", "SequenceEmpty")
    return [*inputs_of(start), *appended] if start else None


AS_SLICES = Rule(
    "wrote sequences as slices", {"SequenceAt", "ConcatFromSequence"}, each_node(_without_sequence)
)
