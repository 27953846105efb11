"""A run as a YAML file. It runs in its own folder, or one relative to that, and so do its paths."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from onnxport._support.files import writing
from onnxport._support.files.documents import read_mapping
from onnxport._support.files.relocating import rebased, relative
from onnxport.errors import InputError, did_you_mean
from onnxport.host.host import Host
from onnxport.options import Options, as_typed, field_named, nearest_option, style_of

FORMAT_VERSION = 1
KEYS = ("plugin", "with", "options")
SUFFIXES = (".yaml", ".yml")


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
    """The later ones win."""

    def over(self, earlier: Recipe) -> Recipe:
        """This one's settings on top of another's, to run in this one's folder."""
        return earlier.moved_to(self.folder).under(self)

    def under(self, later: Recipe) -> Recipe:
        """Another's settings on top of this one's, to run in this one's folder."""
        later = later.moved_to(self.folder)
        others = dict.fromkeys([*self.with_plugins, *later.with_plugins])
        layers = [*self.layers, *later.layers]
        return Recipe(self.folder, later.plugin or self.plugin, list(others), layers)

    def moved_to(self, folder: Path) -> Recipe:
        def moved(name: str) -> str:
            return relative(name, self.folder, folder) if name.lower().endswith(".py") else name

        plugin, others = self.plugin and moved(self.plugin), list(map(moved, self.with_plugins))
        return replace(self, folder=folder, plugin=plugin, with_plugins=others)

    def host(self) -> Host:
        if not self.plugin:
            raise InputError("The recipe names no plugin.", "Add a line like `plugin: generic`.")
        with chdir(self.folder):
            return Host.load(self.plugin, self.with_plugins)

    def values(self, options: type[Options]) -> dict[str, Any]:
        """By field, with each path as seen from the recipe's folder. `null` unsets an option."""
        merged: dict[str, Any] = {}
        for layer in self.layers:
            for key, value in layer.options.items():
                if (name := field_named(options, key)) is None:
                    where = place(layer.source, layer.options, key)
                    raise UnknownKey(
                        f"{where}There is no option {key}.", nearest_option(options, key)
                    )
                is_path = _is_path(options, name, value, layer.folder)
                is_as_typed = layer.source is None and layer.folder == self.folder
                value = value if is_as_typed else rebased(value, layer.folder, self.folder, is_path)
                merged[name] = _joined(options, name, merged.get(name), value)
        return {name: value for name, value in merged.items() if value is not None}


class UnknownKey(InputError):
    """A slip in a file, which a batch reports before it starts."""


def read(path: Path) -> Recipe:
    document = read_mapping(path, strict=True)
    if "models" in document:
        raise InputError(f"{path} lists several models.", f"Run: onnxport batch {path}")
    require_format(path, document)
    require_keys(path, document, ("format", "folder", *KEYS))
    return from_mapping(path, document)


def typed(
    file: Path | None, plugin: str | None, others: Sequence[str], options: Mapping[str, Any]
) -> Recipe:
    """What the user gave as flags or keywords, on top of a recipe if they named one."""
    given = {key: value for key, value in options.items() if value is not None}
    own = Recipe(Path.cwd(), plugin, others, [Values(given, Path.cwd())])
    return read(file).under(own) if file else own


def from_mapping(path: Path, entry: Mapping[str, Any]) -> Recipe:
    folder = path.resolve().parent / (expect(path, entry, "folder", str, "a path") or "")
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise InputError(f"{place(path, entry, 'folder')}{folder} is no folder.", "Mend the line.")
    folder = folder.resolve()
    options = expect(path, entry, "options", dict, "names and their values") or {}
    plugin = expect(path, entry, "plugin", str, "a name or a .py file")
    return Recipe(folder, plugin, names(path, entry, "with"), [Values(options, folder, path)])


def place(path: Path | None, mapping: Mapping[str, Any], key: object) -> str:
    line = getattr(mapping, "lines", {}).get(str(key))
    return "" if path is None else f"{path}, line {line}: " if line else f"{path}: "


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
    if (value := entry.get(key)) is not None and not isinstance(value, kind):
        raise InputError(f"{place(path, entry, key)}{key} must hold {what}.")
    return value


def names(path: Path, entry: Mapping[str, Any], key: str) -> list[str]:
    value = expect(path, entry, key, str | list, "a name or a list of them") or []
    return [value] if isinstance(value, str) else list(map(str, value))


def save(path: Path, host: Host, options: Options) -> None:
    """The values stay as they were typed, since only the model's own code knows which are paths."""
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
    text = yaml.safe_dump(
        {k: v for k, v in document.items() if v}, sort_keys=False, allow_unicode=True
    )
    with writing.replacing(path) as stream:
        stream.write(text.encode())


def _joined(options: type[Options], name: str, earlier: Any, later: Any) -> Any:
    """A plugin's pairs of keys and values add up, so that one can be changed alone."""
    if not earlier or not later or name in Options.model_fields:
        return later
    parts = [as_typed(options, name, value) for value in (earlier, later)]
    if not all(isinstance(part, list) for part in parts):
        return later
    words = [word for part in parts for word in part]
    are_pairs = style_of(options, name) == "rest" or all("=" in str(word) for word in words)
    return words if are_pairs else later


def _is_path(options: type[Options], name: str, value: Any, folder: Path) -> bool:
    """A plugin's own option may also take a name, such as that of a config which it ships."""
    is_word = isinstance(value, str) and re.fullmatch(r"[^/\\.]+(\.py)?", value)
    is_name = is_word and name not in Options.model_fields and not os.path.exists(folder / value)  # noqa: PTH110
    return "Path" in str(options.model_fields[name].annotation) and not is_name
