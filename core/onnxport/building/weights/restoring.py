"""Restores a framework's pickled objects without ever handing its classes to the pickle.

A pickle can call any class or object that it holds, with arguments of its choice, and a framework's
constructors evaluate configs and download files. So while the file is read, each object is a blank
that only keeps its state. It gets its class afterwards, if that state brings no behaviour with it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

from torch import Tensor, nn

from onnxport._torch.layers import FUNCTIONAL_MODULES


class NotNeeded:
    """Takes the place of an object that inference has no use for, such as a loss."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...


class _Blank:
    real: ClassVar[Any]


@dataclass(frozen=True)
class _Method:
    owner: Any
    name: Any


def member(owner: Any, name: Any) -> Any:
    """Stand in for `getattr`, by which the members of enums and bound methods are pickled."""
    if _is_blank_class(owner) and issubclass(owner.real, Enum):
        return owner.real[name]
    return _Method(owner, name)


class Restorer:
    """Hands out stand-ins for classes, and later turns their instances into the real thing."""

    def __init__(self, refusal: Callable[[str], Exception]) -> None:
        self._refusal = refusal
        self._states: dict[Any, Any] = {}

    def stand_in_for(self, real: type) -> type:
        def new(cls: type, *args: Any) -> Any:
            return (
                real(*args[:1]) if issubclass(real, Enum) else self._keep(object.__new__(cls), {})
            )

        def refuse(*args: Any) -> None:
            raise self._refusal(f"a call of {real.__name__}")

        methods = {"__new__": new, "__init__": refuse, "__setstate__": lambda *a: self._keep(*a)}
        return type(real.__name__, (_Blank,), {"real": real, **methods})

    def restore(self) -> None:
        """Give each blank its class and its attributes, or raise before any has them."""
        seen = set[int]()
        ready = [(b, b.real, self._checked(b, state, seen)) for b, state in self._states.items()]
        for blank, real, state in ready:
            blank.__class__, blank.__dict__ = real, {}
            getattr(blank, "__setstate__", vars(blank).update)(state)
        self._states.clear()

    def _keep(self, blank: Any, state: Any) -> Any:
        self._states[blank] = state
        return blank

    def _checked(self, blank: _Blank, state: Any, seen: set[int]) -> dict[str, Any]:
        """Return the attributes to set. Raises if one would change what the object does."""
        real, checked = blank.real, {}
        for name, value in dict(state).items():
            if isinstance(value, dict) and (name == "_modules" or name.endswith("_hooks")):
                for key in [key for key in value if isinstance(value[key], NotNeeded)]:
                    # Nothing would miss a layer of a list, whereas an attribute's use would raise.
                    if issubclass(real, nn.Sequential | nn.ModuleList) and name == "_modules":
                        raise self._refusal(f"its own layer {key} of a {real.__name__}")
                    del value[key]
            # A text may hide a method, as a layer's `type` often does, since it cannot be called.
            if name == "forward" and (method := _own_forward(blank, value)):
                checked[name] = method
            elif (
                name.startswith("__")
                or (_is_method(real, name) and not isinstance(value, str))
                or (name.endswith("_hooks") and value)
                or any(map(_is_foreign_code, _all_within(value, seen)))
            ):
                raise self._refusal(f"its own {real.__name__}.{name}")
            else:
                checked[name] = value
        return checked


def _is_method(real: type, name: str) -> bool:
    return inspect.isroutine(inspect.getattr_static(real, name, None))


def _own_forward(blank: _Blank, value: Any) -> Any:
    """Return the variant of its own `forward` that a layer is set to, as once fused, or None."""
    if (
        isinstance(value, _Method)
        and value.owner is blank
        and str(value.name).startswith("forward")
    ):
        method = inspect.getattr_static(blank.real, value.name, None)
        return method.__get__(blank) if inspect.isfunction(method) else None
    return None


def _all_within(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield a value and all that it holds. Blanks are checked by themselves, and not entered."""
    yield value
    if isinstance(value, dict | list | tuple | set | Tensor) and id(value) not in seen:
        seen.add(id(value))
        items = () if isinstance(value, Tensor) else value
        entries = value.values() if isinstance(value, dict) else ()
        for item in (*items, *entries, *getattr(value, "__dict__", {}).values()):
            yield from _all_within(item, seen)


def _is_foreign_code(value: Any) -> bool:
    """Return whether a value can be called, and is neither a stand-in nor a function of layers."""
    is_functional = getattr(value, "__module__", None) in FUNCTIONAL_MODULES
    return isinstance(value, _Method) or (
        callable(value) and not (is_functional or _is_blank_class(value))
    )


def _is_blank_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, _Blank)
