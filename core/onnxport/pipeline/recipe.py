"""Recipes: the plugins and options of a run, as a YAML file.

A recipe runs in the file's folder, or in the one that its `folder` key names, and its relative
paths start there. Flags, keywords and a zoo's defaults are further layers of options, each with
its own folder, so their paths are rewritten when the layers are merged.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import chdir
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from onnxport._support.files.names import rebased, relative
from onnxport._support.files.reading import read_mapping
from onnxport._support.files.replacing import replacing_file, stamped
from onnxport.errors import InputError, did_you_mean
from onnxport.host.host import Host
from onnxport.options import Options, as_typed, field_named, holds_paths, nearest_option, style_of

FORMAT_VERSION = 1
KEYS = ("plugin", "with", "options")
SUFFIXES = (".yaml", ".yml")
_FORMER_NAMES = {"target_runtimes": "target", "target-runtimes": "target"}


@dataclass(frozen=True)
class Values:
    """Options from one place, with the folder that their paths start from."""

    options: Mapping[str, Any]
    folder: Path
    source: Path | None = None


@dataclass(frozen=True)
class Recipe:
    folder: Path
    plugin: str | None = None
    with_plugins: Sequence[str] = ()
    layers: Sequence[Values] = field(default_factory=tuple)
    """A later layer overrides an earlier one."""

    def with_defaults(self, defaults: Recipe) -> Recipe:
        """Return this recipe on top of `defaults`. The result runs in this recipe's folder."""
        return defaults._moved_to(self.folder).overridden_by(self)

    def overridden_by(self, later: Recipe) -> Recipe:
        """Return `later` on top of this recipe. The result runs in this recipe's folder."""
        later = later._moved_to(self.folder)
        others = dict.fromkeys([*self.with_plugins, *later.with_plugins])
        layers = [*self.layers, *later.layers]
        return Recipe(self.folder, later.plugin or self.plugin, list(others), layers)

    def _moved_to(self, folder: Path) -> Recipe:
        def moved(name: str) -> str:
            is_file = name.lower().endswith(".py")
            return relative(name, self.folder, folder) if is_file else name

        plugin = moved(self.plugin) if self.plugin else None
        others = [moved(name) for name in self.with_plugins]
        return replace(self, folder=folder, plugin=plugin, with_plugins=others)

    def host(self) -> Host:
        if not self.plugin:
            raise InputError("The recipe names no plugin.", "Add a line like `plugin: generic`.")
        with chdir(self.folder):
            return Host.load(self.plugin, self.with_plugins)

    def values(self, options: type[Options]) -> dict[str, Any]:
        """Merge the layers by field, with paths relative to `folder`. `null` unsets an option."""
        merged: dict[str, Any] = {}
        for layer in self.layers:
            for key, value in layer.options.items():
                if (name := field_named(options, key)) is None:
                    where = place(layer.source, layer.options, key)
                    raise UnknownKey(
                        f"{where}There is no option {key}.", nearest_option(options, key)
                    )
                # Flags that were typed in this very folder stay exactly as they were typed.
                if layer.source is not None or layer.folder != self.folder:
                    is_path = _is_path(options, name, value, layer.folder)
                    value = rebased(value, layer.folder, self.folder, is_path)
                merged[name] = _joined(options, name, merged.get(name), value)
        return {name: value for name, value in merged.items() if value is not None}


class UnknownKey(InputError):
    """A misspelt key in a file. It stops a whole batch before any model starts."""


def read(path: Path) -> Recipe:
    document = read_mapping(path, strict=True)
    if "models" in document:
        raise InputError(f"{path} lists several models.", f"Run: onnxport batch {path}")
    require_format(path, document)
    require_keys(path, document, ("format", "folder", *KEYS))
    return from_mapping(path, document)


def from_arguments(
    file: Path | None, plugin: str | None, others: Sequence[str], options: Mapping[str, Any]
) -> Recipe:
    """Make a recipe of the user's flags or keywords, on top of the recipe in `file` if any."""
    given = {key: value for key, value in options.items() if value is not None}
    own = Recipe(Path.cwd(), plugin, others, [Values(given, Path.cwd())])
    return read(file).overridden_by(own) if file else own


def from_mapping(path: Path, entry: Mapping[str, Any]) -> Recipe:
    folder = path.resolve().parent / (expect(path, entry, "folder", str, "a path") or "")
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise InputError(f"{place(path, entry, 'folder')}{folder} is no folder.", "Correct it.")
    folder = folder.resolve()
    options = expect(path, entry, "options", dict, "names and their values") or {}
    plugin = expect(path, entry, "plugin", str, "a name or a .py file")
    values = Values(_with_current_names(options), folder, path)
    return Recipe(folder, plugin, names(path, entry, "with"), [values])


def _with_current_names(options: dict[str, Any]) -> dict[str, Any]:
    """Rename the options that stored files have under a former name.

    If a file has both names, the former one stays and is reported as unknown, so that neither value
    is dropped in silence.
    """
    renamed = copy(options)  # keeps the line numbers of a `Located` mapping
    for former, name in _FORMER_NAMES.items():
        if former in renamed and name not in renamed:
            renamed[name] = renamed.pop(former)
    return renamed


def place(path: Path | None, mapping: Mapping[str, Any], key: object) -> str:
    """Return the start of a message about a key, such as "zoo.yaml, line 8: "."""
    if path is None:
        return ""
    line = getattr(mapping, "lines", {}).get(str(key))
    return f"{path}, line {line}: " if line else f"{path}: "


def require_format(path: Path, document: Mapping[str, Any]) -> None:
    if str(found := document.get("format", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(
            f"{place(path, document, 'format')}This onnxport reads format {FORMAT_VERSION}, "
            f"not {found}.",
            "Install a newer onnxport.",
        )


def require_keys(path: Path, entry: Mapping[str, Any], known: Collection[str]) -> None:
    for key in entry:
        if key not in known:
            raise UnknownKey(
                f"{place(path, entry, key)}There is no key {key}.",
                f"{did_you_mean(str(key), known)}The keys here are {', '.join(known)}."
                + (" Flags go under options." if "options" in known else ""),
            )


def expect(path: Path, entry: Mapping[str, Any], key: str, kind: Any, what: str) -> Any:
    """Return the value of an optional key. It must be of type `kind`, which `what` describes."""
    if (value := entry.get(key)) is not None and not isinstance(value, kind):
        raise InputError(f"{place(path, entry, key)}{key} must hold {what}.")
    return value


def names(path: Path, entry: Mapping[str, Any], key: str) -> list[str]:
    value = expect(path, entry, key, str | list, "a name or a list of them") or []
    return [value] if isinstance(value, str) else list(map(str, value))


def save(path: Path, host: Host, options: Options) -> None:
    with replacing_file(path) as stream:
        stream.write(stamped(text_of(path, host, options)).encode())


def text_of(path: Path, host: Host, options: Options) -> str:
    """Return a run as YAML, with a `folder` key that leads back to the working directory.

    The values are not rewritten, because only the model's own code knows which of them are paths.
    """
    here = Path.cwd()
    checked = options.model_dump(mode="json", include=options.model_fields_set)
    given = {
        name: checked[name] if name in checked else to_jsonable_python(value)
        for name, value in options._given.items()
        if name != "save_recipe"
    }
    adapter, *others = (plugin.reference for plugin in host.plugins)
    folder = Path(os.path.relpath(here, path.resolve().parent)).as_posix()
    document = {
        "format": FORMAT_VERSION,
        "folder": folder if folder != "." else None,
        "plugin": adapter,
        "with": others,
        "options": Recipe(here, layers=[Values(given, here, path)]).values(host.options_class),
    }
    return yaml.safe_dump(
        {k: v for k, v in document.items() if v}, sort_keys=False, allow_unicode=True
    )


def _joined(options: type[Options], name: str, earlier: Any, later: Any) -> Any:
    """Return the value of an option that two layers set.

    `later` replaces `earlier`, but a plugin's KEY=VALUE lists are joined
    so that one key can be changed alone.
    """
    if not earlier or not later or name in Options.model_fields:
        return later
    parts = [as_typed(options, name, value) for value in (earlier, later)]
    if not all(isinstance(part, list) for part in parts):
        return later
    words = [word for part in parts for word in part]
    are_pairs = style_of(options, name) == "rest" or all("=" in str(word) for word in words)
    return words if are_pairs else later


def _is_path(options: type[Options], name: str, value: Any, folder: Path) -> bool:
    if not holds_paths(options, name):
        return False
    # A plugin's path option may also take a bare name, such as that of a config which it ships.
    is_bare_name = isinstance(value, str) and re.fullmatch(r"[^/\\.]+(\.py)?", value)
    if is_bare_name and name not in Options.model_fields:
        return os.path.exists(folder / value)  # noqa: PTH110 (never raises)
    return True
