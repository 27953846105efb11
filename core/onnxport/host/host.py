"""The plugins of one run: one typed method per hook."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport.errors import InputError
from onnxport.host import discovery
from onnxport.host.calling import HookCall, wrong_type
from onnxport.host.discovery import Plugin
from onnxport.host.implementations import ADAPTER_HOOKS, Implementation, find_implementations
from onnxport.host.merging import merged_options
from onnxport.options import Options
from onnxport.spec import Model, Reference

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

CONSTANTS = (int, float, str, type(None))
"""Values that can hold no input."""


class Host:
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
        """Those of a model that has several, once `with_parts` has asked."""
        self.part: str | None = None
        """The one that `build_model` gives."""

    @classmethod
    def load(cls, adapter: str | Path, others: Sequence[str | Path] = ()) -> Host:
        return cls(discovery.load(str(adapter)), [discovery.load(str(name)) for name in others])

    @property
    def folders(self) -> list[Path]:
        """The folders of plugins that are plain files, whose hooks may import their siblings."""
        return [plugin.folder for plugin in self.plugins if plugin.folder]

    def implements(self, hook: str) -> bool:
        return bool(self._of(hook))

    def with_parts(self, options: Options) -> Host:
        # The runner imports NumPy, which `onnxport run --help` must not.
        from onnxport._runner.parts import is_valid_name

        host = copy.copy(self)
        host.parts = (
            HookCall("list_parts", self._of("list_parts"), {"options": options}).run() or ()
        )
        is_list = isinstance(host.parts, list | tuple) and all(map(is_valid_name, host.parts))
        if not is_list or len({name.lower() for name in host.parts}) < len(host.parts):
            raise InputError(
                f"list_parts of the plugin {self.adapter.name} gave {host.parts!r}.",
                "Return a list of distinct names, made of letters, digits, _ and -.",
            )
        return host

    def for_part(self, name: str | None) -> Host:
        host = copy.copy(self)
        host.part = name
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
    """The hooks that a plugin implements, not counting those that it only wraps.

    Raises `InputError` if any of them does not fit its specification.
    """
    return {found.hook for found in find_implementations(plugin) if not found.is_wrapper}
