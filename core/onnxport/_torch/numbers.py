"""What torch's C++ asks of a symbolic number."""

from __future__ import annotations

from typing import Any


class ConstantNode:
    """The node of a `SymInt` or a `SymFloat` whose value is known."""

    def __init__(self, number: Any) -> None:
        self._number = number

    def _value(self, *place: Any) -> Any:
        return self._number

    def _no(self) -> bool:
        return False

    guard_int = guard_float = int_ = maybe_as_int = constant_int = _value
    is_bool = is_nested_int = is_symbolic = _no

    def is_int(self) -> bool:
        return not self.is_float()

    def is_float(self) -> bool:
        return isinstance(self._number, float)

    def is_constant(self) -> bool:
        return True

    has_hint = is_constant

    def str(self) -> Any:
        return repr(self._number)

    _graph_repr = str
