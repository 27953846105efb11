"""Finds the hooks that a plugin implements, and checks them against their specifications."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pluggy

from onnxport import hookspec
from onnxport.errors import InputError, did_you_mean
from onnxport.host.discovery import Plugin

ADAPTER_HOOKS = ("build_model", "make_dummy_inputs")
HOOKS = (
    *ADAPTER_HOOKS,
    "list_parts",
    "patch_for_export",
    "post_process",
    "infer_with_framework",
    "import_framework",
)


@dataclass(frozen=True)
class Implementation:
    hook: str
    plugin: str
    options: pluggy.HookImpl
    """The function, with the options that `@hookimpl` was given."""

    @property
    def is_wrapper(self) -> bool:
        return self.options.wrapper or self.options.hookwrapper

    @property
    def priority(self) -> int:
        """Lower ones are called earlier."""
        return 1 if self.options.trylast else -1 if self.options.tryfirst else 0

    def call(self, arguments: Mapping[str, Any]) -> Any:
        # pluggy passes no argument that has a default, and every part would then be the same.
        part = arguments.get("part")
        named = {"part": part} if part and "part" in self.options.kwargnames else {}
        return self.options.function(*(arguments[name] for name in self.options.argnames), **named)


def find_implementations(plugin: Plugin) -> list[Implementation]:
    manager = pluggy.PluginManager("onnxport")
    manager.add_hookspecs(hookspec)
    try:
        manager.register(plugin.module, plugin.name)
    except pluggy.PluginValidationError as error:
        reason = " ".join(str(error).split())
        fix = "Give each hook only arguments that its specification has."
        if "wrapper=True" in reason:
            fix = "Mark a wrapper with either wrapper=True or hookwrapper=True, and let it yield."
        raise InputError(f"The plugin {plugin.name} is broken: {reason}", fix) from error
    callers = {caller.name: caller for caller in manager.get_hookcallers(plugin.module) or []}
    if name := min(callers.keys() - set(HOOKS), default=None):
        raise InputError(
            f"The plugin {plugin.name} implements {name}, which is not a hook.",
            f"{did_you_mean(name, HOOKS)}The hooks are {', '.join(HOOKS)}.",
        )
    # A plugin from before there were parts may have a function of that name for its own use.
    for name in sorted(set(HOOKS) - callers.keys() - {"list_parts"}):
        if getattr(vars(plugin.module).get(name), "__module__", None) == plugin.module.__name__:
            raise InputError(
                f"{name} of the plugin {plugin.name} is not marked as a hook, so it would not run.",
                "Put @onnxport.hookimpl above it, or rename it.",
            )
    found = [
        Implementation(name, plugin.name, options)
        for name, caller in callers.items()
        for options in reversed(caller.get_hookimpls())  # pluggy calls them from the last
    ]
    for implementation in found:
        _require_wrapper_mark(implementation)
    return found


def _require_wrapper_mark(found: Implementation) -> None:
    if inspect.isgeneratorfunction(found.options.function) and not found.is_wrapper:
        raise InputError(
            f"{found.hook} of the plugin {found.plugin} yields, but is not marked as a wrapper.",
            "Mark it with @onnxport.hookimpl(wrapper=True), or return the result.",
        )
