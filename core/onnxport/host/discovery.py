"""Finds a plugin by its entry point or its path, and imports no other."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points, requires
from pathlib import Path
from types import ModuleType

from onnxport.errors import InputError, OnnxportError, brief, did_you_mean
from onnxport.host.environment import surroundings_restored
from onnxport.host.usercode import import_code, imports_restored
from onnxport.version import API_VERSION, __version__

GROUP = "onnxport.plugins"
_HEAVY_MODULES = {"torch", "onnx", "onnxruntime", "tensorflow", "jax"}


@dataclass(frozen=True)
class Plugin:
    name: str
    module: ModuleType
    version: str | None = None
    folder: Path | None = None
    """Set for a plugin that is a plain file, so that its hooks can import its siblings."""

    @property
    def reference(self) -> str:
        """The name or path with which `--plugin` finds this plugin again."""
        return os.path.relpath(str(self.module.__file__)) if self.folder else self.name


def installed() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        found.setdefault(entry.name, []).append(entry)
    return found


def load(name: str) -> Plugin:
    plugin = _from_file(Path(name)) if name.lower().endswith(".py") else _from_entry_point(name)
    if (wanted := getattr(plugin.module, "API_VERSION", API_VERSION)) != API_VERSION:
        is_later = isinstance(wanted, int) and wanted > API_VERSION
        raise InputError(
            f"The plugin {plugin.name} is written for plugin API {wanted!r}, "
            f"and this onnxport has {API_VERSION}.",
            "Install a newer onnxport." if is_later else "Install a newer version of the plugin.",
        )
    return plugin


def heavy_imports_of(name: str) -> list[str]:
    """Load a plugin, and return the slow libraries that came with it. Call it in a new process."""
    load(name)
    return sorted(_HEAVY_MODULES & sys.modules.keys())


def _from_file(path: Path) -> Plugin:
    with surroundings_restored(), imports_restored():
        return Plugin(path.stem, import_code(str(path)), folder=path.resolve().parent)


def _from_entry_point(name: str) -> Plugin:
    entries = installed().get(name)
    if not entries:
        raise _unknown(name)
    if len(entries) > 1:
        owners = " and ".join(entry.dist.name for entry in entries if entry.dist)
        raise InputError(
            f"{owners} both provide the plugin {name}.", "Remove one with pip uninstall."
        )
    try:
        module = entries[0].load()
    except OnnxportError:
        raise
    except (Exception, SystemExit) as error:
        requirements = (entries[0].dist and entries[0].dist.requires) or []
        on_core = [line for line in requirements if re.match(r"onnxport\b[^-_]", line)]
        versions = f" It asks for {on_core[0]}, and this is {__version__}." if on_core else ""
        raise InputError(
            f"The plugin {name} is broken: {brief(error)}",
            f"Install it again, or tell its author.{versions}",
        ) from error
    return Plugin(name, module, entries[0].dist.version if entries[0].dist else None)


def _unknown(name: str) -> InputError:
    present, shipped = list(installed()), _shipped()
    if name in shipped:
        fix, to_install = "", [name]
    else:
        fix = did_you_mean(name, present + shipped)
        to_install = [other for other in shipped if other not in present]
    if to_install:
        paths = " ".join(f"./plugins/{plugin}" for plugin in to_install)
        fix += f"In the onnxport checkout, run: pip install . {paths}"
    return InputError(
        f"There is no plugin named {name}. Installed: {', '.join(present) or 'none'}.", fix.strip()
    )


def _shipped() -> list[str]:
    """Return the project's own plugins, which are listed as extras of its distribution."""
    lines = requires("onnxport") or []
    names = (line.split(";")[0].strip() for line in lines if line.startswith("onnxport-"))
    return [name.removeprefix("onnxport-") for name in names]
