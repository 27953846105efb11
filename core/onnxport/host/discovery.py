"""Finds a plugin by its entry point or its path, and imports no other."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points, requires
from pathlib import Path
from types import ModuleType

from onnxport.errors import InputError, OnnxportError, brief, did_you_mean
from onnxport.host.usercode import import_code, imports_restored

GROUP = "onnxport.plugins"


@dataclass(frozen=True)
class Plugin:
    name: str
    module: ModuleType
    version: str | None = None
    folder: Path | None = None
    """Of a plugin that is a plain file, whose hooks may import its siblings."""


def installed() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        found.setdefault(entry.name, []).append(entry)
    return found


def load(name: str) -> Plugin:
    if name.lower().endswith(".py"):
        with imports_restored():
            return Plugin(Path(name).stem, import_code(name), folder=Path(name).resolve().parent)
    entries = installed().get(name)
    if not entries:
        raise _unknown(name)
    if len(entries) > 1:
        owners = " and ".join(entry.dist.name for entry in entries if entry.dist)
        raise InputError(f"{owners} both provide the plugin {name}.", "Uninstall one of them.")
    try:
        module = entries[0].load()
    except OnnxportError:
        raise
    except Exception as error:
        raise InputError(
            f"The plugin {name} is broken: {brief(error)}", "Install it again, or tell its author."
        ) from error
    return Plugin(name, module, entries[0].dist.version if entries[0].dist else None)


def _unknown(name: str) -> InputError:
    present, ours = list(installed()), _shipped()
    fix = "" if name in ours else did_you_mean(name, present + ours)
    if absent := [name] if name in ours else [other for other in ours if other not in present]:
        paths = " ".join(f"./plugins/{plugin}" for plugin in absent)
        fix += f"In the onnxport checkout, run: pip install . {paths}"
    return InputError(
        f"There is no plugin named {name}. Installed: {', '.join(present) or 'none'}.", fix.strip()
    )


def _shipped() -> list[str]:
    """The project's own plugins, which its extras name."""
    lines = requires("onnxport") or []
    names = (line.split(";")[0].strip() for line in lines if line.startswith("onnxport-"))
    return [name.removeprefix("onnxport-") for name in names]
