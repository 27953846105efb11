"""Observes the ATen operators that a model runs, and the memory that they touch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from onnxport._torch.lookup import optional, required

_DispatchMode: Any = required("torch.utils._python_dispatch:TorchDispatchMode")
_without_function_modes = required("torch._C:DisableTorchFunction")
_without_operator_modes = required("torch._C:_DisableTorchDispatch")
_StorageWeakRef = required("torch.multiprocessing.reductions:StorageWeakRef")
READ_NO_VALUES = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "is_contiguous"}
"""The torch calls that only ask what a tensor is like."""
_NESTING = (tuple, list, dict, slice)


class OperatorMode(_DispatchMode):
    """Sees every operator, also those inside scripted code and C++ extensions."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _without_function_modes():
            return self.operator(func, args, kwargs or {})

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def is_control_flow(func: Any) -> bool:
    """Whether this is a higher-order operator such as `torch.cond`, which has no schema."""
    return not hasattr(func, "_schema")


def result_count(func: Any) -> int:
    return len(func._schema.returns)


def written_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator changes in place."""
    return [
        tensor
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))
    ]


def address(tensor: torch.Tensor) -> int:
    """A number that is the same for all views of one storage."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def reserve_address(tensor: torch.Tensor) -> object:
    """While the result lives, no other tensor gets this address, even after this one is freed."""
    return _StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else tensor


def version_of(tensor: torch.Tensor) -> int | None:
    """How often it was changed in place. None in inference mode, where torch does not count."""
    with _without_function_modes():
        return None if tensor.is_inference() else tensor._version


@contextmanager
def unobserved() -> Iterator[None]:
    """Inside, no mode sees a call or an operator."""
    with _without_function_modes(), _without_operator_modes():
        yield


@contextmanager
def without_modes() -> Iterator[None]:
    """Inside, the modes that were active see nothing, and others may be entered."""
    pop, push = (required(f"torch.overrides:_{verb}_mode") for verb in ("pop", "push"))
    with ExitStack() as stack:
        for _ in active_function_modes():
            stack.callback(push, pop())
        with _without_operator_modes():
            yield


def active_function_modes() -> list[Any]:
    stack = optional("torch.overrides:_get_current_function_mode_stack")
    return stack() if stack else []


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of nested arguments, with `function` applied to each tensor."""
    return required("torch.utils._pytree:tree_map_only")(torch.Tensor, function, value)


def leaves_of(value: Any) -> list[Any]:
    """The items of nested arguments, including the bounds of slices."""
    leaves: list[Any] = []
    _add_leaves((value,), leaves)
    return leaves


def _add_leaves(items: Iterable[Any], leaves: list[Any]) -> None:
    """Each call that a model makes comes here several times, so this builds only one list."""
    for item in items:
        if not isinstance(item, _NESTING):
            leaves.append(item)
        elif isinstance(item, slice):
            _add_leaves((item.start, item.stop, item.step), leaves)
        else:
            _add_leaves(item.values() if isinstance(item, dict) else item, leaves)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]
