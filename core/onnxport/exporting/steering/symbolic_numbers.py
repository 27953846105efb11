"""What `.item()` returns while a model is steered: a number that still knows its tensor.

Comparisons, simple arithmetic and torch functions use the tensor, so the value stays in the graph.
So do the common functions of `math` and NumPy (see `stand_ins`). Anything else gets the plain
number, and the trace analysis finds that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Decide = Callable[[Callable[[Any, Any], Tensor], Any, Any, bool], bool]
"""Takes a comparison, its operands and whether they are sizes. Returns what the model is to see."""


def symbolic(number: float, tensor: Tensor, is_size: bool, decide: Decide) -> Any:
    result: SymbolicNumber = (
        _SymbolicInt(number) if isinstance(number, int) else _SymbolicFloat(number)
    )
    result.plain, result.tensor, result.is_size, result.decide = number, tensor, is_size, decide
    return result


def derived(number: float, tensor: Tensor, operands: Sequence[Any]) -> Any:
    """Return the result of a computation on `operands`, of which at least one is symbolic."""
    decide = next(operand.decide for operand in operands if isinstance(operand, SymbolicNumber))
    return symbolic(number, tensor, _are_sizes(*operands), decide)


def from_numpy(number: Any) -> Any:
    """Return the same number with the methods of a NumPy scalar."""
    result = (_NumpyInt if isinstance(number.plain, int) else _NumpyFloat)(number.plain)
    vars(result).update(vars(number))
    return result


def as_tensor(value: Any) -> Any:
    return value.tensor if isinstance(value, SymbolicNumber) else value


def as_operand(value: Any) -> Any:
    """Return the value for a torch function, which a mere number must not make float64."""
    is_float = isinstance(value, SymbolicNumber) and isinstance(value, float)
    return value.tensor.to(torch.float32) if is_float else as_tensor(value)


def as_plain(value: Any) -> Any:
    return value.plain if isinstance(value, SymbolicNumber) else value


def _are_sizes(*operands: Any) -> bool:
    return all(operand.is_size for operand in operands if isinstance(operand, SymbolicNumber))


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: SymbolicNumber, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = [*others, self] if reflected else [self, *others]
        number = function(*map(as_plain, operands))
        # A path may be forced with a value that it never sees, such as a negative one for a root.
        number = math.nan if isinstance(number, complex) else number
        tensors = list(map(as_tensor, operands))
        if isinstance(number, float):
            # Python computes in float64, and its last digits may decide how a size is rounded.
            tensors = [t.to(torch.float64) if isinstance(t, Tensor) else t for t in tensors]
        return derived(number, function(*tensors), operands)

    return method


def _rounding(of_number: Callable[..., Any], of_tensor: Callable[[Tensor], Tensor]) -> Any:
    def method(self: SymbolicNumber, *digits: Any) -> Any:
        if digits:
            return of_number(self.plain, *digits)
        # The trace analysis tries NaN and infinity, and would take an error for a use of the value.
        number = of_number(self.plain) if math.isfinite(self.plain) else 0
        whole = of_tensor(self.tensor.to(torch.float64)).to(torch.int64)
        return symbolic(number, whole, self.is_size, self.decide)

    return method


def _comparison(function: Callable[[Any, Any], Tensor]) -> Any:
    def method(self: SymbolicNumber, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        # Python compares in float64, in which a float32 0.1 is larger than 0.1.
        left = self.tensor.to(torch.float64)
        return self.decide(function, left, as_tensor(other), _are_sizes(self, other))

    return method


class SymbolicNumber:
    plain: float
    tensor: Tensor
    is_size: bool
    decide: Decide

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __floor__, __ceil__ = _rounding(math.floor, torch.floor), _rounding(math.ceil, torch.ceil)
    __round__ = _rounding(round, torch.round)
    __trunc__ = _rounding(math.trunc, torch.trunc)
    __pos__ = _arithmetic(operator.pos)
    __neg__, __abs__ = _arithmetic(operator.neg), _arithmetic(abs)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Make each copy a plain number."""
        return type(self.plain), (self.plain,)


class _SymbolicInt(SymbolicNumber, int):
    pass


class _SymbolicFloat(SymbolicNumber, float):
    pass


class _NumpyScalar(SymbolicNumber):
    def item(self) -> Any:
        return symbolic(self.plain, self.tensor, self.is_size, self.decide)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # The protocols of arrays would make it pass for one.
            raise AttributeError(name)
        return getattr(np.asarray(self.plain)[()], name)


class _NumpyInt(_NumpyScalar, int):
    pass


class _NumpyFloat(_NumpyScalar, float):
    pass
