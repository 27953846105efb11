"""Saves and restores the items of a dict, a list, a set or a deque in place."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from typing import Any

_ABSENT = object()


def contents_of(container: Any) -> Any:
    """Return a shallow copy of a dict, list, set or deque, for `put_back`."""
    return dict(container) if isinstance(container, dict) else list(container)


def put_back(container: Any, contents: Any) -> None:
    if not is_unchanged(container, contents):
        container.clear()
        fill = container.extend if isinstance(container, list | deque) else container.update
        fill(contents)


def is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    # This runs for every dict of every module before each probe, so it avoids loops in Python.
    if isinstance(contents, dict):
        held = map(container.get, contents, itertools.repeat(_ABSENT))
        return not contents or all(map(operator.is_, held, contents.values()))
    return all(map(operator.is_, container, contents))
