"""A stand-in for an array of values or sizes, which follows it through NumPy."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onnxport.following.numbers import Followed, Method, Use, apply, followed_in


class FollowedArray(Followed, NDArrayOperatorsMixin):
    """An array of values should be read-only, so that a write into the tensor's memory raises."""

    own_shape: tuple[Any, ...] | None = None
    """That of the tensor. The shape of what is computed from it may depend on values."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def shape(self) -> Any:
        return self.taken(Use.NUMBER).shape if self.own_shape is None else self.own_shape

    def __len__(self) -> Any:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return apply(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.taken(Use.ARRAY)[index] = value

    def __bool__(self) -> bool:
        return bool(apply(bool, self))

    def __repr__(self) -> str:
        return repr(self.plain)

    def __format__(self, spec: str) -> str:
        return format(self.plain, spec)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.taken(Use.ARRAY), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **kwargs: Any) -> Any:
        return _applied(getattr(ufunc, method), *operands, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _applied(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("dtype", "ndim"):
            return getattr(self.plain, name)
        if callable(getattr(self.plain, name)):
            return partial(_applied, getattr(np.ndarray, name, Method(name)), self)
        return apply(getattr, self, name)


def _applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    result = apply(lambda own, keywords: function(*own, **keywords), args, kwargs)
    is_mixed = any(type(argument) is np.ndarray for argument in args)
    if kwargs.get("out") is not None or (result is None and is_mixed):
        # The values went into another array, where nothing follows them.
        for value in followed_in((args, kwargs)):
            value.taken(Use.ARRAY)
    return result
