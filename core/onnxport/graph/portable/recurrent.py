"""Recurrent layers, whose `sequence_lens` several runtimes ignore."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from onnxport.graph.facts import GraphFacts, attributes_of, input_of
from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form

_LAYERS = ("LSTM", "GRU", "RNN")
_LENGTHS, _STATES = 4, (5, 6)
"""Positions among the inputs."""
_SHUT_GATES = (-1e4, 0, 1e4, 0)
"""Added to an LSTM's input, output, forget and cell gates, this keeps its cell as it is."""
_COPYING = ("Expand", "Slice", "Identity", "Tile", "Reshape", "Unsqueeze", "Cast", "Gather")


def _without_lengths(builder: Builder, node: NodeProto) -> list[Value | None] | None:
    """Each direction runs forwards over the whole padded batch, reversed by hand where needed."""
    settings, lengths = attributes_of(node), builder.input(_LENGTHS)
    direction = settings.pop("direction", "forward")
    if lengths is None or settings.pop("layout", 0) or "clip" in settings:
        return None
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    runs = []
    for number, is_backwards in enumerate(backwards):
        own = dict(settings)
        if "activations" in own:
            names = np.array_split(own["activations"], len(backwards))[number]
            own["activations"] = [name.decode() for name in names]
        runs.append(_one_direction(builder, node, own, number, is_backwards, lengths.to("int64")))
    return [
        builder.joined(list(parts), 1 if position == 0 else 0)
        for position, parts in enumerate(zip(*runs, strict=True))
    ]


def _one_direction(
    builder: Builder,
    node: NodeProto,
    settings: dict[str, Any],
    number: int,
    is_backwards: bool,
    lengths: Value,
) -> list[Value]:
    x = builder.tensor(node.input[0])
    times = builder.counting(x.size(0)).reshaped(-1, 1, 1)
    last = lengths.reshaped(1, -1, 1) - 1
    is_padding = times > last

    def at(values: Value, steps: Value) -> Value:
        shape = builder.joined([steps.size(0), values.size(1), values.size(2)])
        return values.op("GatherElements", steps.op("Expand", shape), axis=0)

    def in_running_order(values: Value) -> Value:
        return at(values, times.where(is_padding, last - times)) if is_backwards else values

    def cleared(values: Value) -> Value:
        return builder.numbers(0, values.dtype).where(is_padding, values)

    inputs = [
        None if position == _LENGTHS or value is None else value.sliced(0, number, number + 1)
        for position, value in enumerate(map(builder.input, range(len(node.input))))
    ]
    inputs[0] = cleared(in_running_order(x))
    needs_cell = len(node.output) > 2 and builder.facts.is_used(node.output[2])
    if needs_cell:
        # No output has the cell of each step. So a further feature freezes it on the padding.
        assert inputs[0] and inputs[1]
        gates = np.repeat(_SHUT_GATES, settings["hidden_size"]).reshape(1, -1, 1)
        inputs[0] = builder.joined([inputs[0], is_padding.to(x.dtype)], 2)
        inputs[1] = builder.joined([inputs[1], builder.numbers(gates, x.dtype)], 2)
    every, *states = _layer(builder, node.op_type, inputs, 3 if needs_cell else 1, settings)
    steps = every.squeezed(1)
    return [
        cleared(in_running_order(steps)).unsqueezed(1),
        at(steps, last.at_least(0)),
        *states[1:],
    ]


def _without_zero_states(builder: Builder, node: NodeProto) -> list[Value | None] | None:
    """Zeros are the default. Some runtimes fail on a state whose size follows the batch's."""
    states = [name for position in _STATES if (name := input_of(node, position))]
    if not states or not all(_is_zero(builder.facts, name) for name in states):
        return None
    inputs = [None if n in _STATES else builder.input(n) for n in range(len(node.input))]
    return [*_layer(builder, node.op_type, inputs, len(node.output), attributes_of(node))]


def _is_zero(facts: GraphFacts, name: str) -> bool:
    if (values := facts.constant(name)) is not None:
        return not values.any()
    source = facts.producers.get(name)
    if source and source.op_type == "ConstantOfShape":
        return not any(numpy_helper.to_array(given.t).any() for given in source.attribute)
    return source is not None and source.op_type in _COPYING and _is_zero(facts, source.input[0])


def _layer(
    builder: Builder, kind: str, inputs: list[Value | None], count: int, settings: dict[str, Any]
) -> list[Value]:
    assert inputs[0] is not None
    names = [value.name if value else "" for value in inputs]
    while not names[-1]:
        names.pop()
    name = f"{builder.prefix}/{kind}_{len(builder.nodes)}"
    outputs = [f"{name}_{position}" for position in range(count)]
    builder.nodes.append(helper.make_node(kind, names, outputs, name, **settings))
    return [Value(builder, output, inputs[0].dtype) for output in outputs]


WITHOUT_LENGTHS = Form(
    "masked a recurrent layer's padding by hand", dict.fromkeys(_LAYERS, _without_lengths)
)
WITHOUT_ZERO_STATES = Form(
    "left out a recurrent layer's initial zeros", dict.fromkeys(_LAYERS, _without_zero_states)
)
