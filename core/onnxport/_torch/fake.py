"""Runs a model on tensors that have a shape and no values."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from onnxport._torch.dispatch import OperatorMode, map_tensors, tensors_in
from onnxport._torch.lookup import optional

_MODULE = "torch._subclasses.fake_tensor"
_NEEDS_VALUES = (
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "UnsupportedOperatorException",
)
_MAX_REAL_ELEMENTS = 2**22


class CannotFake(Exception):
    """The model needs real values, or this torch has no fake tensors."""


class ShapesOnly(OperatorMode):
    """What derives from `inputs` is fake. Small tensors that derive from sizes alone are real.

    So a position that lies past the end of its table raises, as it does in a real run.
    """

    def __init__(self) -> None:
        super().__init__()
        mode, self._fake_type = (
            optional(f"{_MODULE}:{n}") for n in ("FakeTensorMode", "FakeTensor")
        )
        if mode is None or self._fake_type is None:
            raise CannotFake
        self._mode = mode(allow_non_fake_inputs=True)
        self.cost = 0
        """The elements that a real run would read and write."""

    def inputs(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> list[Any]:
        with self._mode:
            return [torch.empty(s, dtype=dtype) for s, dtype in zip(shapes, dtypes, strict=True)]

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        sources = tensors_in((args, kwargs))
        is_fake = any(isinstance(tensor, self._fake_type) for tensor in sources)
        try:
            with self._mode, _logs_off():
                fake_args, fake_kwargs = map_tensors(self._faked, (args, kwargs))
                result = func(*fake_args, **fake_kwargs)
        except Exception as error:
            if not is_fake:
                return func(*args, **kwargs)
            if type(error).__name__ in _NEEDS_VALUES or isinstance(error, NotImplementedError):
                raise CannotFake from error
            raise
        sizes = [tensor.numel() for tensor in tensors_in(result)]
        if not getattr(func, "is_view", False):
            self.cost += sum(sizes) + sum(tensor.numel() for tensor in sources)
        is_small = max(sizes, default=0) <= _MAX_REAL_ELEMENTS
        return func(*args, **kwargs) if is_small and not is_fake else result

    def _faked(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, self._fake_type):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


@contextmanager
def _logs_off() -> Iterator[None]:
    """torch logs a traceback for each operator that raises on fake tensors."""
    logger = logging.getLogger(_MODULE)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
