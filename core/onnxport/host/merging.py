"""Joins the options of a run's plugins into one class."""

from __future__ import annotations

from collections.abc import Sequence

from onnxport.errors import InputError, did_you_mean
from onnxport.host.discovery import Plugin
from onnxport.options import Options, flag_of

COMMAND_FLAGS = (
    *("--plugin", "--with", "--recipe", "--json", "--quiet", "--verbose", "--timeout"),
    *("--help", "--help-all", "-q", "-v", "-o"),
)


def merged_options(plugins: Sequence[Plugin]) -> type[Options]:
    owners = dict.fromkeys([*COMMAND_FLAGS, *map(flag_of, Options.model_fields)], "the core")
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
                    "Rename it. To change only a core default, keep the field's type.",
                )
            owners[flag] = f"the plugin {plugin.name}"
        classes.append(declared)
        aliases |= declared.aliases
    if len(classes) < 2:
        return classes[0] if classes else Options
    return type("Options", tuple(classes), {"aliases": aliases, "__module__": __name__})


def _new_flags(declared: type[Options]) -> list[str]:
    core = Options.model_fields
    names = [
        name
        for name, field in declared.model_fields.items()
        if name not in core or field.annotation != core[name].annotation
    ]
    return [*map(flag_of, names), *(flag.replace("_", "-") for flag in declared.aliases)]
