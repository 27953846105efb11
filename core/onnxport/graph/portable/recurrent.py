"""Rules for recurrent layers, whose `sequence_lens` several runtimes ignore."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, attributes_of, constant, input_of, is_used, producer_of
from onnxport.graph.rules import Rule, each_node

_LAYERS = ("LSTM", "GRU", "RNN")
_LENGTHS, _STATES = 4, (5, 6)
"""Positions among the inputs."""
_SHUT_GATES = (-1e4, 0, 1e4, 0)
"""Added to an LSTM's input, output, forget and cell gates, this keeps its cell as it is."""
_COPYING = ("Expand", "Slice", "Identity", "Tile", "Reshape", "Unsqueeze", "Cast", "Gather")


def _without_lengths(builder: Builder, node: ir.Node) -> list[Expr] | None:
    """Run each direction forwards over the whole padded batch, reversed by hand where needed."""
    settings, lengths = attributes_of(node), builder.optional_input(_LENGTHS)
    direction = settings.pop("direction", "forward")
    if lengths is None or settings.pop("layout", 0) or "clip" in settings:
        return None
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    runs = []
    for number, is_backwards in enumerate(backwards):
        own = dict(settings)
        if "activations" in own:
            names = np.array_split(own["activations"], len(backwards))[number]
            own["activations"] = names.tolist()
        runs.append(_one_direction(builder, node, own, number, is_backwards, lengths.to("int64")))
    return [
        builder.joined(list(parts), 1 if position == 0 else 0)
        for position, parts in enumerate(zip(*runs, strict=True))
    ]


def _one_direction(
    builder: Builder,
    node: ir.Node,
    settings: dict[str, Any],
    number: int,
    is_backwards: bool,
    lengths: Expr,
) -> list[Expr]:
    x = builder.input(0)
    times = builder.counting(x.size(0)).reshaped(-1, 1, 1)
    last = lengths.reshaped(1, -1, 1) - 1
    is_padding = times > last

    def at(values: Expr, steps: Expr) -> Expr:
        shape = builder.joined([steps.size(0), values.size(1), values.size(2)])
        return values.op("GatherElements", steps.op("Expand", shape), axis=0)

    def in_running_order(values: Expr) -> Expr:
        return at(values, times.where(is_padding, last - times)) if is_backwards else values

    def cleared(values: Expr) -> Expr:
        return builder.constant(0, values.dtype).where(is_padding, values)

    inputs = [
        None if position == _LENGTHS or value is None else value.sliced(0, number, number + 1)
        for position, value in enumerate(map(builder.optional_input, range(len(node.inputs))))
    ]
    inputs[0] = cleared(in_running_order(x))
    needs_cell = len(node.outputs) > 2 and is_used(node.outputs[2])
    if needs_cell:
        # No output has the cell of each step. So a further feature freezes it on the padding.
        assert inputs[0] and inputs[1]
        gates = np.repeat(_SHUT_GATES, settings["hidden_size"]).reshape(1, -1, 1)
        inputs[0] = builder.joined([inputs[0], is_padding.to(x.dtype)], 2)
        inputs[1] = builder.joined([inputs[1], builder.constant(gates, x.dtype)], 2)
    results = [x.dtype] * (3 if needs_cell else 1)
    every, *states = builder.add_with_outputs(node.op_type, inputs, results, **settings)
    steps = every.squeezed(1)
    return [
        cleared(in_running_order(steps)).unsqueezed(1),
        at(steps, last.at_least(0)),
        *states[1:],
    ]


def _starts_from_zeros(facts: Facts, node: ir.Node) -> bool:
    states = [state for position in _STATES if (state := input_of(node, position)) is not None]
    return bool(states) and all(map(_is_zero, states))


def _is_zero(value: ir.Value | None) -> bool:
    if (numbers := constant(value)) is not None:
        return not numbers.any()
    if filling := producer_of(value, "ConstantOfShape"):
        return not any(tensor.numpy().any() for tensor in attributes_of(filling).values())
    source = producer_of(value, *_COPYING)
    return source is not None and _is_zero(source.inputs[0])


def _without_states(builder: Builder, node: ir.Node) -> list[Expr]:
    """Leave the zeros to the default. Some runtimes fail on a state as large as the batch."""
    inputs = [None if n in _STATES else value for n, value in enumerate(node.inputs)]
    results = [builder.input(0).dtype] * len(node.outputs)
    return builder.add_with_outputs(node.op_type, inputs, results, **attributes_of(node))


WITHOUT_LENGTHS = Rule(
    "masked a recurrent layer's padding by hand", _LAYERS, each_node(_without_lengths)
)
WITHOUT_ZERO_STATES = Rule(
    "left out a recurrent layer's initial zeros",
    _LAYERS,
    each_node(_without_states),
    _starts_from_zeros,
)
