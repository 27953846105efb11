"""Merges the two sides of a branch, so that only what differs depends on its condition.

Each side is a whole run of the model, such as `net(x / 255)` and `net(x)`. They are compared from
their outputs backwards. As long as both apply the same operation, it is kept once, and the choice
moves into its inputs. That ends in `net(x / 255 if condition else x)`.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxport.graph.joining.expressions import Branch, Expressions, Operation, Value, upstream

Pair = tuple[Value, Value]
"""A value where the condition is true, and its counterpart where it is false."""


def merged(
    expressions: Expressions, branch: Branch, condition: Value, outputs: Sequence[Pair]
) -> list[Value]:
    """Return for each pair a value that equals its first or its second, as the condition says."""
    return _Merge(expressions, branch, condition, outputs).run()


class _Merge:
    def __init__(
        self, expressions: Expressions, branch: Branch, condition: Value, outputs: Sequence[Pair]
    ) -> None:
        self._expressions, self._branch, self._condition = expressions, branch, condition
        self._outputs = outputs
        true_side, false_side = (set(upstream(side)) for side in zip(*outputs, strict=True))
        self._shared: set[Operation] = (true_side & false_side) | set(upstream([condition]))
        """What is computed whichever way the condition goes."""
        self._merged: dict[Pair, Value] = {}
        self._stand_ins: tuple[dict[Value, Value], dict[Value, Value]] = {}, {}
        """For each side, merged values that equal its own there, and so spare computing those."""

    def run(self) -> list[Value]:
        for pair in self._pairs():
            value = self._merged[pair] = self._merge(pair)
            for own, stand_ins in zip(pair, self._stand_ins, strict=True):
                if not self._stays(own):
                    stand_ins[own] = value
        return [self._merged.get(pair, pair[0]) for pair in self._outputs]

    def _pairs(self) -> list[Pair]:
        """List the pairs that differ, each after the pairs of its inputs."""
        found, pending = dict[Pair, None](), list(self._outputs)
        while pending:
            pair = pending.pop()
            if pair[0] != pair[1] and pair not in found:
                found[pair] = None
                pending += _input_pairs(pair) if self._is_one_operation(pair) else []
        return sorted(found, key=lambda pair: sum(value.operation.number for value in pair))

    def _is_one_operation(self, pair: Pair) -> bool:
        one, other = pair
        if self._stays(one) or self._stays(other) or one.position != other.position:
            return False
        return one.operation.kind == other.operation.kind and all(
            left == right or _may_be_chosen_between(left, right)
            for left, right in _input_pairs(pair)
        )

    def _stays(self, value: Value) -> bool:
        operation = value.operation
        return operation in self._shared or operation.is_constant or not operation.inputs

    def _merge(self, pair: Pair) -> Value:
        if self._is_one_operation(pair):
            inputs = [self._merged.get(inner, inner[0]) for inner in _input_pairs(pair)]
            return Value(self._expressions.with_inputs(pair[0].operation, inputs), pair[0].position)
        sides = map(self._with_stand_ins, pair, self._stand_ins)
        return self._expressions.choice(self._branch, self._condition, *sides)

    def _with_stand_ins(self, value: Value, stand_ins: dict[Value, Value]) -> Value:
        for operation in upstream([value], lambda v: v in stand_ins or self._stays(v)):
            inputs = [stand_ins.get(source, source) for source in operation.inputs]
            rebuilt = self._expressions.with_inputs(operation, inputs)
            for position in range(len(operation.element_types)):
                stand_ins.setdefault(Value(operation, position), Value(rebuilt, position))
        return stand_ins.get(value, value)


def _input_pairs(pair: Pair) -> list[Pair]:
    return list(zip(pair[0].operation.inputs, pair[1].operation.inputs, strict=True))


def _may_be_chosen_between(one: Value, other: Value) -> bool:
    """Tell whether an If may choose between two values.

    It needs one type. And a weight or an axis must stay a constant, or runtimes suffer.
    """
    has_one_type = one.element_type != 0 and one.element_type == other.element_type
    return has_one_type and not (one.operation.is_constant or other.operation.is_constant)
