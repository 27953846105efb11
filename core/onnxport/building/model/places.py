"""The places in which a model keeps things: attributes, entries of dicts, and variables."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxport.building.model.containers import contents_of, put_back

ABSENT: Any = object()
"""What a place holds before anything is put there."""


@dataclass(frozen=True, eq=False)
class Place:
    get: Callable[[], Any]
    set: Callable[[Any], None]
    default: Any = ABSENT
    """What the model finds while the place is empty: the attribute of the class."""

    @property
    def value(self) -> Any:
        return self.default if (own := self.get()) is ABSENT else own

    def fill(self, value: Any) -> Callable[[], None]:
        """Put a value here, and return a function that undoes that and any later assignment."""
        own = self.get()
        if not (isinstance(own, dict | list | deque) and type(own) is type(value)):
            self.set(value)
            return partial(self.set, own)
        # Several layers may share the container.
        contents = contents_of(own)
        put_back(own, contents_of(value))

        def undo() -> None:
            self.set(own)
            put_back(own, contents)

        return undo


def entry(container: dict[Any, Any], key: Any) -> Place:
    return Place(partial(container.get, key, ABSENT), partial(_set_entry, container, key))


def attribute(owner: Any, name: str) -> Place:
    """Return an attribute of an object, which in a module may be a buffer or a parameter."""

    def holder() -> dict[str, Any]:
        # An exporter may swap these dicts, so they are looked up each time.
        own = vars(owner)
        return next((own[k] for k in ("_buffers", "_parameters") if name in own.get(k, ())), own)

    default = inspect.getattr_static(type(owner), name, ABSENT)
    return Place(
        lambda: holder().get(name, ABSENT),
        lambda value: _set_entry(holder(), name, value),
        ABSENT if hasattr(type(default), "__get__") else default,
    )


def variable(owner: Any, name: str) -> Place:
    """Return a global, a slot, the cell of a closure, or an attribute of a class."""
    return Place(partial(value_of, owner, name), partial(set_variable, owner, name))


def value_of(owner: Any, name: str) -> Any:
    try:
        return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    except (AttributeError, KeyError, ValueError):  # The last is that of an empty cell.
        return ABSENT


def set_variable(owner: Any, name: str, value: Any) -> None:
    if value_of(owner, name) is not value:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def _set_entry(container: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        container.pop(key, None)
    else:
        container[key] = value
