"""Calls one hook across the plugins of a run, in pluggy's order and inside its wrappers.

pluggy gives every implementation the same arguments, but `patch_for_export` and `post_process`
pass a model from one to the next. So the plain implementations are called from here, and pluggy
runs the wrappers around them.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from onnxport.errors import ExportError, InputError, OnnxportError, brief
from onnxport.hookspec import hookimpl
from onnxport.host.implementations import ADAPTER_HOOKS, Implementation


@dataclass
class HookCall:
    hook: str
    implementations: Sequence[Implementation]
    """In the order of the plugins: the adapter's, then those of each `--with`."""
    arguments: dict[str, Any]
    result_type: type = object
    chained_argument: str | None = None
    """The argument that each implementation's result replaces for the next one."""
    _failures: list[tuple[Exception, str]] = field(default_factory=list, init=False)

    def run(self) -> Any:
        """The hook's result, or None if no implementation returned one."""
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
        """The functions to register for a wrapper, the innermost first."""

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
