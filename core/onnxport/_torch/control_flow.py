"""`torch.cond`, `torch.while_loop` and `scan` as the Python that they stand for.

torch compiles each of them on its first call, which hides its blocks from a trace and from the
analysis. As Python, they are branches and loops like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch

from onnxport._torch.lookup import optional, required

Block = Callable[[], Any]
_TARGET = "__onnxport_target__"


class _Latest:
    """Holds what every turn finds alike, where no search for a turn's writes looks."""

    layout: Any = None


class ControlFlow:
    """The three operators, made of a branch and two kinds of loop that a subclass may replace."""

    def branch(self, test: Any, then: Block, other: Block) -> Any:
        return then() if test else other()

    def repeat(self, turn: Callable[[Any], None], goes_on: Block) -> None:
        while goes_on():
            turn(None)

    def zipped(self, turn: Callable[[Any], None], lists: list[Iterable[Any]]) -> None:
        for items in zip(*lists, strict=True):
            turn(items)

    def cond(self, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        return self.branch(pred, lambda: true_fn(*operands), lambda: false_fn(*operands))

    def while_loop(self, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
        carried = tuple(carried_inputs)

        def turn(_: None) -> None:
            nonlocal carried
            carried = tuple(body_fn(*carried))

        self.repeat(turn, lambda: cond_fn(*carried))
        return carried

    def scan(
        self,
        combine_fn: Any,
        init: Any,
        xs: Any,
        *,
        dim: int = 0,
        reverse: bool = False,
        length: int | None = None,
    ) -> Any:
        trees = required("torch.utils._pytree:")
        tensors, layout = trees.tree_flatten(xs if xs is not None else [])
        dim = dim % tensors[0].dim() if tensors else dim
        carried, columns, latest = init, dict[int, list[Any]](), _Latest()

        def turn(rows: Any) -> None:
            nonlocal carried
            row = trees.tree_unflatten(rows, layout) if tensors else xs
            carried, output = combine_fn(carried, row)
            leaves, latest.layout = trees.tree_flatten(output)
            for position, leaf in enumerate(leaves):
                columns.setdefault(position, []).append(leaf)

        def ordered(tensor: torch.Tensor, axis: int) -> torch.Tensor:
            return tensor.flip(axis) if reverse else tensor

        rows: list[Iterable[Any]] = [ordered(tensor, dim).unbind(dim) for tensor in tensors]
        self.zipped(turn, rows or [range(length or 0)])
        stacked = (ordered(torch.stack(columns[n]), 0) for n in range(len(columns)))
        outputs = [tensor.movedim(0, dim) if dim < tensor.dim() else tensor for tensor in stacked]
        return carried, trees.tree_unflatten(outputs, latest.layout)


OPERATORS: dict[Any, str] = {
    function: name
    for name in ("cond", "while_loop", "scan")
    if callable(function := optional(f"torch._higher_order_ops:{name}"))
}
"""torch's functions, each with the name of its method."""
_OWN_CODES = {function: function.__code__ for function in OPERATORS}


def control_flow_in_python() -> AbstractContextManager[None]:
    methods = {function: getattr(ControlFlow(), name) for function, name in OPERATORS.items()}
    return codes_replaced({function: _calling(method) for function, method in methods.items()})


def control_flow_as_operators() -> AbstractContextManager[None]:
    """Undo that, for `torch.export`."""
    return codes_replaced(_OWN_CODES)


@contextmanager
def codes_replaced(codes: dict[Any, CodeType]) -> Iterator[None]:
    """Give functions other code while the block runs, which reaches them under any name."""
    with ExitStack() as stack:
        for function, code in codes.items():
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield


def _calling(target: Callable[..., Any]) -> CodeType:
    """Return the code of a function that passes its arguments on, and reads no global."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        function: Any = "__onnxport_target__"
        return function(*args, **kwargs)

    constants = (target if value == _TARGET else value for value in forward.__code__.co_consts)
    return forward.__code__.replace(co_consts=tuple(constants))
