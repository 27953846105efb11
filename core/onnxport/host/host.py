"""The plugins of one run, with their merged options and one typed method for each hook."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport.errors import InputError, did_you_mean
from onnxport.host import discovery
from onnxport.host.discovery import Plugin
from onnxport.host.hooks import (
    ADAPTER_HOOKS,
    HookCall,
    Implementation,
    find_implementations,
    wrong_type,
)
from onnxport.options import Options, flag_of
from onnxport.spec import Folder, Model, Reference

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

_COMMAND_FLAGS = (
    *("--plugin", "--with", "--recipe", "--json", "--quiet", "--verbose", "--timeout"),
    *("--help", "--help-all", "-q", "-v", "-o"),
)
CONSTANTS = (int, float, str, type(None))
"""Values that can hold no input."""


class Host:
    """The adapter of a run, which builds the model, and the plugins that `--with` adds."""

    def __init__(self, adapter: Plugin, others: Sequence[Plugin] = ()) -> None:
        self.adapter = adapter
        self.plugins = [adapter, *others]
        for name, count in Counter(plugin.name for plugin in self.plugins).items():
            if count > 1:
                raise InputError(
                    f"Two plugins of this run are named {name}.", "Drop or rename one."
                )
        self._implementations = [
            found for plugin in self.plugins for found in find_implementations(plugin)
        ]
        for hook in ADAPTER_HOOKS:
            if not any(found.plugin == adapter.name for found in self._of(hook)):
                raise InputError(
                    f"The plugin {adapter.name} is not an adapter: it has no {hook} hook.",
                    "Mark the hook with @onnxport.hookimpl, or use the plugin with --with.",
                )
            for found in self._of(hook):
                if found.plugin != adapter.name and not found.is_wrapper:
                    raise InputError(
                        f"The plugin {found.plugin} is an adapter, and a run has only one.",
                        "Name it with --plugin, not --with.",
                    )
        self.options_class = merged_options(self.plugins)
        self.parts: Sequence[str] = ()
        """The names of the model's parts, if it is written as a folder. `with_parts` sets them."""
        self.layout: Folder | None = None
        """That folder's layout, if the plugin chooses it."""
        self.part: str | None = None
        """The name of the part that `build_model` builds."""

    @classmethod
    def load(cls, adapter: str | Path, others: Sequence[str | Path] = ()) -> Host:
        return cls(discovery.load(str(adapter)), [discovery.load(str(name)) for name in others])

    @property
    def folders(self) -> list[Path]:
        """The folders of the plugins that are plain files. Their hooks may import from there."""
        return [plugin.folder for plugin in self.plugins if plugin.folder]

    def implements(self, hook: str, model: Model | None = None) -> bool:
        """Return whether any plugin does. The adapter does not, if its `model` says so."""
        unused_by = self.adapter.name if model and hook in model.unused_hooks else None
        return any(found.plugin != unused_by for found in self._of(hook))

    def with_parts(self, options: Options) -> Host:
        """Return a copy that knows the model's parts, from the `list_parts` hook."""
        # The runner imports NumPy, which `onnxport run --help` must not.
        from onnxport._runner.parts import is_valid_name, is_valid_path

        host = copy.copy(self)
        listed = HookCall("list_parts", self._of("list_parts"), {"options": options}).run() or ()
        if isinstance(listed, Folder):
            host.layout, paths = listed, list(listed.parts.values())
            is_usable = all(is_valid_path(path) and path.endswith(".onnx") for path in paths)
            if not (paths and is_usable and len(set(paths)) == len(paths)):
                raise InputError(
                    f"list_parts of the plugin {self.adapter.name} gave the paths {paths!r}.",
                    "Give each part a path of its own inside the folder, such as onnx/model.onnx.",
                )
        host.parts = list(listed.parts) if isinstance(listed, Folder) else listed
        is_list = isinstance(host.parts, list | tuple) and all(map(is_valid_name, host.parts))
        if not is_list or len({name.lower() for name in host.parts}) < len(host.parts):
            raise InputError(
                f"list_parts of the plugin {self.adapter.name} gave {host.parts!r}.",
                "Return a list of distinct names, made of letters, digits, _ and -.",
            )
        return host

    @property
    def has_sole_part(self) -> bool:
        """Whether the folder holds a whole model in one file."""
        return self.layout is not None and len(self.parts) == 1

    def for_part(self, name: str | None) -> Host:
        host = copy.copy(self)
        host.part = None if self.has_sole_part else name
        return host

    def build_model(self, options: Options) -> Model:
        from torch import nn

        arguments = {"options": options, "part": self.part}
        built = HookCall("build_model", self._of("build_model"), arguments).run()
        model = built if isinstance(built, Model) else Model(built)
        if not isinstance(model.module, nn.Module):
            raise wrong_type(self.adapter.name, "build_model", model.module, nn.Module)
        return model

    def make_dummy_inputs(self, options: Options, model: Model) -> Any:
        arguments = {"options": options, "model": model.module, "context": model.context}
        inputs = HookCall("make_dummy_inputs", self._of("make_dummy_inputs"), arguments).run()
        if isinstance(inputs, CONSTANTS):
            raise InputError(
                f"make_dummy_inputs of the plugin {self.adapter.name} gave a "
                f"{type(inputs).__name__} for the inputs.",
                "Return tensors or onnxport.Input objects, alone or in tuples, lists and dicts.",
            )
        return inputs

    def import_framework(self, options: Options | None) -> str | None:
        called = [
            found
            for found in self._of("import_framework")
            if found.plugin == self.adapter.name or found.is_wrapper
        ]
        return HookCall("import_framework", called, {"options": options}).run()

    def patch_for_export(
        self, options: Options, module: nn.Module, context: Any, stack: ExitStack
    ) -> nn.Module:
        from torch import nn

        arguments = {"options": options, "context": context, "stack": stack}
        return self._chain("patch_for_export", "model", module, nn.Module, arguments)

    def post_process(self, options: Options, proto: ModelProto, context: Any) -> ModelProto:
        arguments = {"options": options, "context": context}
        return self._chain("post_process", "onnx_model", proto, type(proto), arguments)

    def infer_with_framework(self, options: Options, model: Model, path: Path) -> Reference | None:
        hook = "infer_with_framework"
        arguments = {"options": options, "model": model.module, "context": model.context}
        return HookCall(hook, self._of(hook), {**arguments, "path": path}, Reference).run()

    def _chain(self, hook: str, name: str, value: Any, kind: type, rest: dict[str, Any]) -> Any:
        """Pass `value` through each implementation, as the argument `name`."""
        result = HookCall(hook, self._of(hook), {**rest, name: value}, kind, name).run()
        return value if result is None else result

    def _of(self, hook: str) -> list[Implementation]:
        return [found for found in self._implementations if found.hook == hook]


def implementations(plugin: Plugin) -> set[str]:
    """Return the names of the hooks that a plugin implements, less those that it only wraps.

    Raise `InputError` if any of them does not fit its specification.
    """
    return {found.hook for found in find_implementations(plugin) if not found.is_wrapper}


def merged_options(plugins: Sequence[Plugin]) -> type[Options]:
    """Return one class with the options of all plugins. Raise `InputError` if two flags clash."""
    owners = dict.fromkeys([*_COMMAND_FLAGS, *map(flag_of, Options.model_fields)], "the core")
    classes: list[type[Options]] = []
    aliases: dict[str, str] = {}
    for plugin in plugins:
        declared = getattr(plugin.module, "Options", Options)
        if not (isinstance(declared, type) and issubclass(declared, Options)):
            raise InputError(
                f"Options of the plugin {plugin.name} does not extend onnxport.Options.",
                "Declare it as `class Options(onnxport.Options)`.",
            )
        if declared is Options:
            continue
        for flag, name in declared.aliases.items():
            if name not in declared.model_fields:
                raise InputError(
                    f"The alias {flag} of the plugin {plugin.name} stands for no option: {name}.",
                    f"{did_you_mean(name, declared.model_fields)}Map it to the name of a field.",
                )
        for flag in _new_flags(declared):
            if flag in owners:
                raise InputError(
                    f"The option {flag} of the plugin {plugin.name} clashes with {owners[flag]}.",
                    "Rename it in the plugin's Options. To change only the default of a core "
                    "option, keep that field's type.",
                )
            owners[flag] = f"the plugin {plugin.name}"
        classes.append(declared)
        aliases |= declared.aliases
    if len(classes) < 2:
        return classes[0] if classes else Options
    return type("Options", tuple(classes), {"aliases": aliases, "__module__": __name__})


def _new_flags(declared: type[Options]) -> list[str]:
    """Return the flags that a plugin adds, as opposed to core ones that it declares again."""
    core = Options.model_fields
    names = [
        name
        for name, field in declared.model_fields.items()
        if name not in core or field.annotation != core[name].annotation
    ]
    return [*map(flag_of, names), *(flag.replace("_", "-") for flag in declared.aliases)]
