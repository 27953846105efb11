"""Reads the file that lists a zoo's models."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import chdir
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxport._support.files.reading import read_mapping
from onnxport._support.files.replacing import require_distinct
from onnxport.batch.job import Job
from onnxport.errors import InputError, OnnxportError
from onnxport.host.host import Host
from onnxport.pipeline import preflight, recipe
from onnxport.pipeline.recipe import Recipe, UnknownKey, Values

_ENTRY_KEYS = ("name", "each", "recipe", *recipe.KEYS)


@dataclass(frozen=True)
class Zoo:
    jobs: list[Job]
    faults: dict[str, OnnxportError]
    """The models, by name, that cannot even start."""
    names: list[str]
    preload: list[str]
    written: list[Path]
    read: list[Path]
    """The files that the jobs' options name, to check that no job overwrites another's."""


def read(path: Path) -> Zoo:
    """Read a zoo into a job for each model.

    A mistake in the file's structure raises. A missing plugin or a bad value fails only its model.
    """
    path = path.resolve() if path.is_symlink() else path
    document = read_mapping(path, strict=True)
    recipe.require_format(path, document)
    if "models" not in document and "plugin" in document:
        raise InputError(f"{path} is the recipe of one model.", f"Run: onnxport run {path}")
    recipe.require_keys(path, document, ("format", "defaults", "models", "preload"))
    defaults = recipe.expect(path, document, "defaults", dict, "a plugin and options") or {}
    recipe.require_keys(path, defaults, recipe.KEYS)
    if not (entries := recipe.expect(path, document, "models", list, "a list")):
        raise InputError(f"{path} lists no models.", "Add `models:` with an entry for each.")
    zoo = Zoo([], {}, [], recipe.names(path, document, "preload"), [], [])
    hosts: dict[Any, Host] = {}
    for entry in entries:
        for name, wanted in _expanded(path, defaults, entry):
            if name in zoo.names:
                raise InputError(
                    f"{_place(path, entry)}Two models are named {name}.",
                    'Give each a name, such as "{folder}-{stem}" for a pattern.',
                )
            zoo.names.append(name)
            try:
                _add(zoo, path, name, wanted, hosts)
            except UnknownKey:
                raise
            except OnnxportError as error:
                zoo.faults[name] = error
    require_distinct(zoo.written, [path, *zoo.read], "this batch")
    return zoo


def _place(path: Path, entry: Any) -> str:
    return recipe.place(path, entry, next(iter(entry), None) if isinstance(entry, dict) else None)


def _expanded(path: Path, defaults: Mapping[str, Any], entry: Any) -> Iterator[tuple[str, Recipe]]:
    """Yield the name and recipe of each model that one entry stands for."""
    entry = {"recipe": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        raise InputError(
            f"{path}: {entry!r} is not a model.", "Give its name and options, or a recipe."
        )
    recipe.require_keys(path, entry, _ENTRY_KEYS)
    each = recipe.expect(path, entry, "each", str, "a pattern")
    saved = recipe.expect(path, entry, "recipe", str, "a pattern")
    # The text as it is written comes first, so that `name: 1.10` does not become 1.1.
    template = getattr(entry, "texts", {}).get("name") or recipe.expect(
        path, entry, "name", str, 'text. Put quotes around braces: "{stem}"'
    )
    if (each and saved) or not (each or saved or template):
        raise InputError(f"{_place(path, entry)}A model needs a name, or one of each and recipe.")
    for match in _matches(path, entry, each or saved) if each or saved else [None]:
        placeholders = {}
        if match:
            folder = (path.parent / match).resolve().parent.name
            placeholders = {"path": match.as_posix(), "stem": match.stem, "folder": folder}
        placeholders["name"] = name = _filled(template or "{stem}", placeholders)
        if not name.strip() or "\0" in name or Path(name).anchor or ".." in Path(name).parts:
            raise InputError(
                f"{_place(path, entry)}{name!r} cannot be a name.",
                "A name becomes a file in onnx/, so it must be a relative path without `..`.",
            )
        base = recipe.from_mapping(path, _filled(defaults, placeholders))
        if match and saved:
            base = recipe.read(path.parent / match).with_defaults(base)
        yield name, base.overridden_by(recipe.from_mapping(path, _filled(entry, placeholders)))


def _matches(path: Path, entry: Any, pattern: str) -> list[Path]:
    # An existing path is taken as it is, because glob would read brackets in it as a pattern.
    is_plain = os.path.exists(path.parent / pattern)  # noqa: PTH110 (never raises)
    found = [pattern] if is_plain else glob.glob(pattern, root_dir=path.parent, recursive=True)  # noqa: PTH207
    matches = sorted(Path(m) for m in found if Path(path.parent, m).resolve() != path.resolve())
    if not matches:
        raise InputError(
            f"{_place(path, entry)}Nothing matches {pattern}.",
            f"Patterns are relative to the folder of {path}.",
        )
    return matches


def _filled(value: Any, placeholders: Mapping[str, str]) -> Any:
    """Replace `{stem}` and the like throughout a value. Other braces are left alone."""
    if isinstance(value, str):
        return re.sub(r"\{(\w+)\}", lambda found: placeholders.get(found[1], found[0]), value)
    if isinstance(value, list):
        return [_filled(item, placeholders) for item in value]
    if isinstance(value, dict):
        filled = copy(value)  # keeps the line numbers of a `Located` mapping
        filled.update({key: _filled(item, placeholders) for key, item in value.items()})
        return filled
    return value


def _add(zoo: Zoo, path: Path, name: str, wanted: Recipe, hosts: dict[Any, Host]) -> None:
    key = (wanted.folder, wanted.plugin, *wanted.with_plugins)
    host = hosts[key] = hosts.get(key) or wanted.host()
    home, options_class = path.parent.resolve(), host.options_class
    values = wanted.values(options_class)
    # A batch replaces its own earlier files, and names each after its model unless told otherwise.
    implied: dict[str, Any] = {"clobber": True}
    if "output" not in options_class._parse(values).model_fields_set:
        implied["output"] = f"onnx/{name}.onnx"
    values = replace(wanted, layers=[Values(implied, home, path)]).values(options_class) | values
    options = options_class._parse(values)
    written = [wanted.folder / file for file in preflight.destinations(options, True).values()]
    sources = [layer.source.resolve() for layer in wanted.layers if layer.source]
    state = home / ".onnxport" / path.stem / f"{name}.json"
    assert wanted.plugin is not None
    zoo.jobs.append(
        Job(name, wanted.folder, wanted.plugin, list(wanted.with_plugins), values, sources, state)
    )
    zoo.written.extend(written)
    with chdir(wanted.folder):
        zoo.read.extend([*sources, *(file.absolute() for file in preflight.sources(options))])
