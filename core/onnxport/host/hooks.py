"""Finds the hooks that a plugin implements, and calls one hook across the plugins of a run.

pluggy gives every implementation the same arguments, but `patch_for_export` and `post_process`
pass a model from one to the next. So the plain implementations are called from here, and pluggy
runs the wrappers around them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from onnxport import hookspec
from onnxport.errors import ExportError, InputError, OnnxportError, brief, did_you_mean
from onnxport.hookspec import hookimpl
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
        """Return the place in the order of calls. Lower ones are called earlier."""
        return 1 if self.options.trylast else -1 if self.options.tryfirst else 0

    def call(self, arguments: Mapping[str, Any]) -> Any:
        # pluggy passes no argument that has a default, and every part would then be the same.
        part = arguments.get("part")
        named = {"part": part} if part and "part" in self.options.kwargnames else {}
        return self.options.function(*(arguments[name] for name in self.options.argnames), **named)


def find_implementations(plugin: Plugin) -> list[Implementation]:
    """Return a plugin's hooks. Raise `InputError` if one does not fit its specification."""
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
    for name in sorted(set(HOOKS) - callers.keys()):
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


@dataclass
class HookCall:
    """One call of a hook, whose errors name the plugin at fault."""

    hook: str
    implementations: Sequence[Implementation]
    """In the order of the plugins: the adapter's, then those of each `--with`."""
    arguments: dict[str, Any]
    result_type: type = object
    chained_argument: str | None = None
    """The argument that each implementation's result replaces for the next one."""
    _failures: list[tuple[Exception, str]] = field(default_factory=list, init=False)

    def run(self) -> Any:
        """Call the hook. Return its result, or None if no implementation returned one."""
        ordered = sorted(self.implementations, key=lambda found: found.priority)
        plain = [found for found in ordered if not found.is_wrapper]
        wrappers = [found for found in ordered if found.is_wrapper]
        try:
            return self._call_wrapped(plain, wrappers) if wrappers else self._call_all(plain)
        except OnnxportError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        finally:
            self._failures.clear()  # their tracebacks would keep the hook's variables alive

    def _call_wrapped(
        self, plain: Sequence[Implementation], wrappers: Sequence[Implementation]
    ) -> Any:
        manager = pluggy.PluginManager("onnxport")
        self._register(manager, hookimpl(lambda: self._call_all(plain)))
        for wrapper in reversed(wrappers):  # pluggy makes the last one the outermost
            for function in self._wrapping(wrapper):
                self._register(manager, function)
        with chdir(Path.cwd()):
            return next(iter(getattr(manager.hook, self.hook)()), None)

    def _register(self, manager: pluggy.PluginManager, function: Callable[[], Any]) -> None:
        holder = ModuleType(f"hooks_{len(manager.get_plugins())}")
        setattr(holder, self.hook, function)
        manager.register(holder)

    def _call_all(self, plain: Sequence[Implementation]) -> Any:
        arguments, result = dict(self.arguments), None
        for implementation in plain:
            with self._blaming(implementation), chdir(Path.cwd()):
                returned = implementation.call(arguments)
            if returned is None:
                continue
            self._require_type(implementation, returned)
            if self.chained_argument:
                result = arguments[self.chained_argument] = returned
            elif result is None:
                result = returned
        return result

    def _wrapping(self, wrapper: Implementation) -> list[Callable[[], Any]]:
        """Return the functions to register for a wrapper, the innermost first."""

        def new_style() -> Generator[None, Any, Any]:
            with self._blaming(wrapper):
                results = yield from wrapper.call(self.arguments)
            return self._checked(wrapper, results)

        def old_style() -> Generator[None, Any, None]:
            with self._blaming(wrapper):
                yield from wrapper.call(self.arguments)

        def check_old_style() -> Generator[None, Any, Any]:
            return self._checked(wrapper, (yield))  # it may have called `force_result`

        if wrapper.options.wrapper:
            return [hookimpl(wrapper=True)(new_style)]
        return [hookimpl(hookwrapper=True)(old_style), hookimpl(wrapper=True)(check_old_style)]

    def _checked(self, wrapper: Implementation, results: Any) -> Sequence[Any]:
        if not isinstance(results, list | tuple):
            raise InputError(
                f"The wrapper of {self.hook} in the plugin {wrapper.plugin} gave "
                f"{type(results).__name__}, not a list.",
                "Give back the list that `yield` produced, or [result] to replace the result.",
            )
        if results and results[0] is not None:
            self._require_type(wrapper, results[0])
        return results

    def _require_type(self, implementation: Implementation, value: object) -> None:
        if not isinstance(value, self.result_type):
            raise wrong_type(implementation.plugin, self.hook, value, self.result_type)

    @contextmanager
    def _blaming(self, implementation: Implementation) -> Iterator[None]:
        """Note whose exception it is, but pass it on unchanged, since a wrapper may catch it."""
        try:
            yield
        except Exception as error:
            self._failures.append((error, implementation.plugin))
            raise

    def _explain(self, error: Exception) -> OnnxportError:
        culprits = [plugin for failure, plugin in self._failures if failure is error]
        # What no implementation raised is pluggy's complaint about a wrapper.
        wrappers = [found.plugin for found in self.implementations if found.is_wrapper]
        plugin = culprits[0] if culprits else " or ".join(dict.fromkeys(wrappers))
        if isinstance(error, ModuleNotFoundError):
            return InputError(
                f"The plugin {plugin} needs the module {error.name}, which is not installed.",
                f"Install the package that provides it, most likely with: pip install {error.name}",
            )
        kind = InputError if self.hook in ADAPTER_HOOKS else ExportError
        return kind(
            f"The plugin {plugin} failed in {self.hook}: {brief(error)}",
            "Check its options and files. -v shows the traceback.",
        )


def wrong_type(plugin: str, hook: str, value: object, expected: type) -> InputError:
    return InputError(
        f"{hook} of the plugin {plugin} returned {type(value).__name__}.",
        f"It must return a {expected.__name__}.",
    )
