"""The plugins of one run: one typed method per hook."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from onnxport import hookspec
from onnxport.errors import ExportError, InputError, OnnxportError, brief, did_you_mean
from onnxport.host import discovery
from onnxport.host.discovery import Plugin
from onnxport.host.merging import merged_options
from onnxport.options import Options
from onnxport.spec import Input, Inputs, Model

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

ADAPTER_HOOKS = ("build_model", "make_dummy_inputs")
HOOKS = (*ADAPTER_HOOKS, "patch_for_export", "post_process", "import_framework")


class Host:
    def __init__(self, adapter: Plugin, others: Sequence[Plugin] = ()) -> None:
        self.adapter = adapter
        self.plugins = [adapter, *others]
        for name, count in Counter(plugin.name for plugin in self.plugins).items():
            if count > 1:
                raise InputError(
                    f"Two plugins of this run are named {name}.", "Drop or rename one."
                )
        self._hooks = {plugin.name: implementations(plugin) for plugin in self.plugins}
        for hook in ADAPTER_HOOKS:
            if hook not in self._hooks[adapter.name]:
                raise InputError(
                    f"The plugin {adapter.name} is not an adapter: it has no {hook} hook.",
                    "Mark the hook with @onnxport.hookimpl, or use the plugin with --with.",
                )
            for plugin in others:
                if hook in self._hooks[plugin.name]:
                    raise InputError(
                        f"The plugin {plugin.name} is an adapter, and a run has only one.",
                        "Name it with --plugin, not --with.",
                    )
        self.options_class = merged_options(self.plugins)

    @classmethod
    def load(cls, adapter: str | Path, others: Sequence[str | Path] = ()) -> Host:
        return cls(discovery.load(str(adapter)), [discovery.load(str(name)) for name in others])

    @property
    def folders(self) -> list[Path]:
        """Of the plugins that are plain files, whose hooks may import their siblings."""
        return [plugin.folder for plugin in self.plugins if plugin.folder]

    def implements(self, hook: str) -> bool:
        return any(hook in hooks for hooks in self._hooks.values())

    def build_model(self, options: Options) -> Model:
        from torch import nn

        built = self._call(self.adapter, "build_model", options=options)
        model = built if isinstance(built, Model) else Model(built)
        _expect(self.adapter, "build_model", model.module, nn.Module)
        return model

    def make_dummy_inputs(self, options: Options, model: Model) -> Any:
        from numpy import ndarray
        from torch import Tensor

        arguments = {"options": options, "model": model.module, "context": model.context}
        inputs = self._call(self.adapter, "make_dummy_inputs", **arguments)
        described = inputs.inputs if isinstance(inputs, Inputs) else inputs
        items = described.values() if isinstance(described, Mapping) else described
        for item in items if isinstance(described, Mapping | list | tuple) else [described]:
            if not isinstance(item, Input | Tensor | ndarray):
                raise InputError(
                    f"make_dummy_inputs of the plugin {self.adapter.name} gave a "
                    f"{type(item).__name__} for an input.",
                    "Inputs must be tensors or onnxport.Input objects.",
                )
        return inputs

    def import_framework(self, options: Options | None) -> str | None:
        if "import_framework" not in self._hooks[self.adapter.name]:
            return None
        return self._call(self.adapter, "import_framework", options=options)

    def patch_for_export(
        self, options: Options, module: nn.Module, context: Any, stack: ExitStack
    ) -> nn.Module:
        from torch import nn

        arguments = {"options": options, "context": context, "stack": stack}
        return self._chain("patch_for_export", "model", module, nn.Module, arguments)

    def post_process(self, options: Options, proto: ModelProto, context: Any) -> ModelProto:
        arguments = {"options": options, "context": context}
        return self._chain("post_process", "onnx_model", proto, type(proto), arguments)

    def _chain(self, hook: str, name: str, value: Any, kind: type, rest: dict[str, Any]) -> Any:
        """Pluggy gives every plugin the same arguments; these hooks build on each other."""
        for plugin in self.plugins:
            if hook not in self._hooks[plugin.name]:
                continue
            if (returned := self._call(plugin, hook, **rest, **{name: value})) is not None:
                _expect(plugin, hook, returned, kind)
                value = returned
        return value

    def _call(self, plugin: Plugin, hook: str, **arguments: Any) -> Any:
        try:
            with chdir(Path.cwd()):
                return next(iter(self._hooks[plugin.name][hook](**arguments)), None)
        except OnnxportError:
            raise
        except ModuleNotFoundError as error:
            raise InputError(
                f"The plugin {plugin.name} needs the module {error.name}, which is not installed.",
                f"Install the package that provides it, most likely with: pip install {error.name}",
            ) from error
        except Exception as error:
            kind = InputError if hook in ADAPTER_HOOKS else ExportError
            raise kind(
                f"The plugin {plugin.name} failed in {hook}: {brief(error)}",
                "Check its options and files. -v shows the traceback.",
            ) from error


def implementations(plugin: Plugin) -> dict[str, pluggy.HookCaller]:
    """The hooks that a plugin implements, checked against their specifications."""
    manager = pluggy.PluginManager("onnxport")
    manager.add_hookspecs(hookspec)
    try:
        manager.register(plugin.module, plugin.name)
    except pluggy.PluginValidationError as error:
        reason = " ".join(str(error).split())
        fix = "Give each hook only arguments that its specification has."
        raise InputError(f"The plugin {plugin.name} is broken: {reason}", fix) from error
    callers = {caller.name: caller for caller in manager.get_hookcallers(plugin.module) or []}
    for name in callers.keys() - set(HOOKS):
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
    return callers


def _expect(plugin: Plugin, hook: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(
            f"{hook} of the plugin {plugin.name} returned {type(value).__name__}.",
            f"It must return a {kind.__name__}.",
        )
