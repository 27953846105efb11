"""The `--help` page of `run`, `verify` and `bench`: the options in groups, then an example."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from typer.core import TyperCommand

from onnxport.cli.flags import flags_of, negated
from onnxport.errors import InputError, did_you_mean
from onnxport.host.discovery import Plugin
from onnxport.host.host import Host
from onnxport.options import Options, flag_of, holds_paths, style_of, value_types

Row = tuple[str, str]
"""A flag as it is typed, and its description."""

# A name that ends in an underscore is a parameter of the command. The others are fields of Options.
_FIRST_GROUPS = {
    "Timing": "batches_ threads_ axes_ seconds_",
    "Plugins": "plugin_ with_ recipe_",
}
_GROUPS_AFTER_PLUGINS = {
    "Weights": "weights weights_key ignore_weights random_weights trust_pickle",
    "Inputs and outputs": "dynamic static input_names outputs output_names pixels input_format",
    "Export": "opset exporter optimize forbid_op",
    "Verification": "verify samples tolerance accept measure target provider custom_ops",
    "Precision": "precision quantization symmetric min_agreement held_out trials",
    "Files to write": "output clobber report save_recipe keep_failed triton",
}
_ONLY_FOR_RUN = {
    *("output", "opset", "exporter", "optimize", "verify", "clobber", "keep_failed", "triton"),
    *("precision", "quantization", "symmetric", "min_agreement", "held_out", "trials"),
}
_NOT_FOR_BENCH = {"samples", "measure", "tolerance", "accept", "forbid_op", "report", "save_recipe"}
_HIDDEN = {"run": set(), "verify": _ONLY_FOR_RUN, "bench": _ONLY_FOR_RUN | _NOT_FOR_BENCH}
"""These are still accepted, so that the command line of a run can be reused."""

_DEFAULT_EXAMPLE = "--plugin generic --model net.py:Net --weights best.pt --input x:1x3x224x224"
_FLAG_COLUMN_WIDTH = 24


def command_class(command: str, host: Host | None) -> type[TyperCommand]:
    """Typer groups options only in its rich mode, which is slow to import and draws boxes."""

    # The context and formatter come from click, or in a newer typer from its own copy of click.
    class GroupedCommand(TyperCommand):
        def collect_usage_pieces(self, ctx: Any) -> list[str]:
            # Spelt out here, because each version of typer has its own notation for arguments.
            options = _options_class(host)
            positional = [n for n in options.model_fields if style_of(options, n) == "positional"]
            files = {"verify": ["FILE"], "bench": ["FILE..."]}.get(command, [])
            return [*files, "[OPTIONS]", *(f"[{name.upper()}]" for name in positional)]

        def format_options(self, ctx: Any, formatter: Any) -> None:
            fields = _options_class(host).model_fields
            own_rows = {
                parameter.name: row
                for parameter in self.get_params(ctx)
                if parameter.name and parameter.name not in (*fields, "file_")
                if (row := parameter.get_help_record(ctx))
            }
            for heading, rows in _sections(command, host, own_rows):
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=_FLAG_COLUMN_WIDTH)

        def format_epilog(self, ctx: Any, formatter: Any) -> None:
            with formatter.section("Example"):
                formatter.write(_wrapped(_example(command, host), formatter.width))

    return GroupedCommand


def _options_class(host: Host | None) -> type[Options]:
    return host.options_class if host else Options


def _declared_by(plugin: Plugin) -> type[Options]:
    """A plugin's own options, before they were merged with those of the other plugins."""
    return getattr(plugin.module, "Options", Options)


def _sections(
    command: str, host: Host | None, own_rows: dict[str, Row]
) -> list[tuple[str, list[Row]]]:
    options, plugins = _options_class(host), host.plugins if host else []
    legacy = {plugin.name: _legacy_flags(plugin) for plugin in plugins}
    legacy_flags = {flag for flags in legacy.values() for flag in flags}
    shown = [name for name in options.model_fields if name not in _HIDDEN[command]]
    unplaced = {
        name: _row(options, name, flags)
        for name in shown
        if (flags := [flag for flag in flags_of(options, name) if flag not in legacy_flags])
    }
    unplaced |= own_rows

    def take(names: Iterable[str]) -> list[Row]:
        return [unplaced.pop(name) for name in names if name in unplaced]

    sections = [(heading, take(names.split())) for heading, names in _FIRST_GROUPS.items()]
    for plugin in plugins:
        added = [n for n in _declared_by(plugin).model_fields if n not in Options.model_fields]
        sections.append((f"Options of the plugin {plugin.name}", take(added)))
    sections += [(heading, take(names.split())) for heading, names in _GROUPS_AFTER_PLUGINS.items()]
    sections.append(("General", list(unplaced.values())))
    for plugin_name, fields in legacy.items():
        rows = [_legacy_row(options, name, flag) for flag, name in fields.items() if name in shown]
        sections.append((f"Flags of the script that {plugin_name} replaces", rows))
    return [(heading, rows) for heading, rows in sections if rows]


def _legacy_flags(plugin: Plugin) -> dict[str, str]:
    """Map each of a plugin's `LEGACY_FLAGS` to its field."""
    options = _declared_by(plugin)
    fields = {flag: name for name in options.model_fields for flag in flags_of(options, name)}
    flags = [flag.replace("_", "-") for flag in options.LEGACY_FLAGS]
    for flag in flags:
        if flag not in fields:
            raise InputError(
                f"LEGACY_FLAGS of the plugin {plugin.name} lists {flag}, which is not a flag.",
                f"{did_you_mean(flag, fields)}Give a tuple of its flags and aliases, with dashes.",
            )
    return {flag: fields[flag] for flag in flags}


def _legacy_row(options: type[Options], name: str, flag: str) -> Row:
    usage, description = _row(options, name, [flag])
    return usage, description if flag == flag_of(name) else f"The same as {flag_of(name)}."


def _row(options: type[Options], name: str, flags: list[str]) -> Row:
    field = options.model_fields[name]
    # A plugin that declares a core field again, for another default, need not describe it again.
    core_field = Options.model_fields.get(name, field)
    description = field.description or core_field.description or ""
    if field.is_required():
        description += " Required."
    elif field.default not in (None, False, [], "") and field.default_factory is None:
        description += f" Default: {'on' if field.default is True else field.default}."
    return _usage(options, name, flags), description.strip()


def _usage(options: type[Options], name: str, flags: list[str]) -> str:
    field, style = options.model_fields[name], style_of(options, name)
    if style == "positional":
        return name.upper()
    if field.annotation is bool:
        is_on = field.default is not False
        return ", ".join(f"{flag}, {negated(flag)}" if is_on else flag for flag in flags)
    return f"{', '.join(flags)} {_metavar(options, name)}{'...' if style else ''}"


def _metavar(options: type[Options], name: str) -> str:
    kinds = value_types(options.model_fields[name].annotation)
    if holds_paths(options, name):
        return "PATH"
    if get_origin(kinds[0]) is Literal:
        return "|".join(map(str, get_args(kinds[0])))
    return "N" if int in kinds else "X" if float in kinds else "TEXT"


def _example(command: str, host: Host | None) -> str:
    model = _model_flags(host) if host else _DEFAULT_EXAMPLE
    if command == "run":
        return f"onnxport run {model} -o model.onnx"
    if command == "verify":
        return f"onnxport verify model.onnx {model}"
    return f"onnxport bench model.onnx --batches 1,4 {model if host else ''}".strip()


def _model_flags(host: Host) -> str:
    """Each plugin's own example, or else the options that it requires."""
    words = []
    for plugin in host.plugins:
        options, is_adapter = _declared_by(plugin), plugin is host.adapter
        words.append(f"{'--plugin' if is_adapter else '--with'} {shlex.quote(plugin.reference)}")
        if options.HELP_EXAMPLE:
            words.append(options.HELP_EXAMPLE)
            continue
        required = [name for name, field in options.model_fields.items() if field.is_required()]
        words += [_usage(options, name, [flag_of(name)]) for name in required]
        if is_adapter and "weights" not in required:
            words.append("--weights best.pt")
    return " ".join(words)


def _wrapped(command_line: str, width: int) -> str:
    """Break a long command with backslashes, and only before a flag, so that it can be pasted."""
    first, *flags = re.split(r" (?=--?[A-Za-z])", command_line)
    lines = [f"  {first}"]
    for flag in flags:
        if len(f"{lines[-1]} {flag} \\") > width:
            lines.append(f"      {flag}")
        else:
            lines[-1] += f" {flag}"
    return " \\\n".join(lines) + "\n"
