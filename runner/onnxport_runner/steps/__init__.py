"""The kinds of step that the runner has by itself. docs/steps.md defines each."""

from __future__ import annotations

from importlib import import_module
from pkgutil import iter_modules

from ..step import Step

KINDS: dict[str, type[Step]] = {
    value.kind: value
    for module in iter_modules(__path__)
    for value in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, type) and issubclass(value, Step) and hasattr(value, "kind")
}
