"""Sequences of tensors, which dynamo writes for `chunk` and `split`."""

from __future__ import annotations

from onnx import NodeProto

from onnxport.graph.facts import attributes_of
from onnxport.graph.portable.builder import END, Builder, Value
from onnxport.graph.portable.form import Form


def _element(builder: Builder, node: NodeProto) -> Value | None:
    source = builder.facts.producers.get(node.input[0])
    position = builder.facts.constant(node.input[1])
    if source is None or position is None:
        return None
    if source.op_type == "SplitToSequence":
        return _piece(builder, source, position.item())
    names = _listed(builder, node.input[0])
    return builder.tensor(names[position.item()]) if names else None


def _piece(builder: Builder, split: NodeProto, index: int) -> Value | None:
    settings, whole = attributes_of(split), builder.tensor(split.input[0])
    axis = settings.get("axis", 0)
    if not any(split.input[1:]):
        piece = whole.sliced(axis, index, index + 1 or END)
        return piece if settings.get("keepdims", 1) else piece.squeezed(axis)
    if (rank := builder.facts.rank(split.input[1])) is None:
        return None
    lengths = builder.tensor(split.input[1]).to("int64").reshaped(-1)
    if rank == 0:
        # All pieces have this length, though the last may be cut short.
        count = (whole.size(axis) + lengths - 1) / lengths
        start = lengths * (count + index if index < 0 else index)
        return whole.sliced(axis, start, start + lengths)
    start = lengths.sliced(0, 0, index).summed(0) if index else builder.numbers([0])
    return whole.sliced(axis, start, start + lengths.sliced(0, index, index + 1 or END))


def _concatenation(builder: Builder, node: NodeProto) -> Value | None:
    if not (names := _listed(builder, node.input[0])):
        return None
    settings, parts = attributes_of(node), list(map(builder.tensor, names))
    if settings.get("new_axis"):
        parts = [part.unsqueezed(settings["axis"]) for part in parts]
    return builder.joined(parts, settings["axis"])


def _listed(builder: Builder, sequence: str) -> list[str] | None:
    """The tensors of a sequence that the graph lists, or appends to one by one."""
    appended: list[str] = []
    while source := builder.facts.producers.get(sequence):
        if source.op_type in ("SequenceConstruct", "SequenceEmpty"):
            return [*source.input, *appended]
        if source.op_type != "SequenceInsert" or any(source.input[2:]):
            break
        sequence, appended = source.input[0], [source.input[1], *appended]
    return None


AS_SLICES = Form(
    "wrote sequences as slices",
    {"SequenceAt": _element, "ConcatFromSequence": _concatenation},
)
