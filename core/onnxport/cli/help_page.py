"""The help of `run`, `verify`, `eval` and `bench`.

`--help` fits a screen, with the options that most people need. `--help-all` has every option, in
groups. Both end with an example.
"""

from __future__ import annotations

import re
import shlex
import textwrap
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
Section = tuple[str, list[Row]]
"""A heading and its options."""

# A name that ends in an underscore is a parameter of the command. The others are fields of Options.
_FIRST_GROUPS = {
    "Timing": "batches_ threads_ axes_ seconds_",
    "Plugins": "plugin_ with_ recipe_",
}
_GROUPS_AFTER_PLUGINS = {
    "Weights": "weights weights_key ignore_weights random_weights trust_pickle",
    "Inputs and outputs": "dynamic static input_names outputs output_names pixels input_format",
    "Export": "end_to_end opset exporter optimize forbid_op",
    "Verification": "verify samples tolerance accept measure target provider custom_ops",
    "Precision": "precision quantization symmetric data max_drop min_agreement held_out trials",
    "Files to write": "output clobber report save_recipe keep_failed triton",
}
_ONLY_FOR_RUN = {
    *("output", "opset", "exporter", "optimize", "verify", "clobber", "keep_failed", "triton"),
    *("precision", "quantization", "symmetric", "min_agreement", "held_out", "trials"),
    *("end_to_end", "data", "max_drop"),
}
_NOT_FOR_BENCH = {"samples", "measure", "tolerance", "accept", "forbid_op", "report", "save_recipe"}
_HIDDEN = {
    "run": set(),
    "verify": _ONLY_FOR_RUN,
    "bench": _ONLY_FOR_RUN | _NOT_FOR_BENCH,
    "eval": (
        _ONLY_FOR_RUN | _NOT_FOR_BENCH | {"target", "custom_ops", "max_drop", "max_perplexity"}
    )
    - {"data", "report"},
}
"""These are still accepted, so that the command line of a run can be reused."""

_COMMON = {
    "run": "weights output dynamic static samples pixels precision target opset report",
    "verify": "weights dynamic static samples pixels tolerance target report",
    "eval": "data labels_ report threads_ provider json_",
    "bench": "batches_ threads_ axes_ seconds_ target provider json_",
}
"""What `--help` shows of each command, beside the plugins' own options."""
_ROWS_OF_EVAL = {
    "data": ("--data PATH", "Class folders, a table, or a file of annotations. Required."),
    "report": ("--report PATH", "Write .json, or .html with the answers that changed."),
}
_COMMON_OF_A_PLUGIN = 8
"""How many of a plugin's options `--help` shows. Required ones are always among them."""

_DEFAULT_EXAMPLE = "--plugin generic --model net.py:Net --weights best.pt --input x:1x3x224x224"
_FLAG_COLUMN_WIDTH = 24
_LONGEST_CHOICES = 40


def command_class(command: str, host: Host | None, shows_all: bool) -> type[TyperCommand]:
    """Return a typer command that writes this help.

    Typer groups options only in its rich mode, which is slow to import and draws boxes.
    """

    # The context and formatter come from click, or in a newer typer from its own copy of click.
    class GroupedCommand(TyperCommand):
        def collect_usage_pieces(self, ctx: Any) -> list[str]:
            # Spelt out here, because each version of typer has its own notation for arguments.
            options = _options_class(host)
            positional = [n for n in options.model_fields if style_of(options, n) == "positional"]
            files = {"verify": ["FILE"], "bench": ["FILE..."], "eval": ["FILE..."]}.get(command, [])
            return [*files, "[OPTIONS]", *(f"[{name.upper()}]" for name in positional)]

        def format_options(self, ctx: Any, formatter: Any) -> None:
            fields = _options_class(host).model_fields
            own_rows = {
                parameter.name: row
                for parameter in self.get_params(ctx)
                if parameter.name and parameter.name not in (*fields, "file_")
                if (row := parameter.get_help_record(ctx))
            }
            sections = _all_sections if shows_all else _common_sections
            for heading, rows in sections(command, host, own_rows):
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=_FLAG_COLUMN_WIDTH)

        def format_epilog(self, ctx: Any, formatter: Any) -> None:
            with formatter.section("Example"):
                formatter.write(_wrapped(_example(command, host), formatter.width))
            if not shows_all:
                formatter.write_paragraph()
                formatter.write(_pointer_to_the_rest(host, formatter.width))

    return GroupedCommand


def _options_class(host: Host | None) -> type[Options]:
    return host.options_class if host else Options


def _declared_by(plugin: Plugin) -> type[Options]:
    """Return a plugin's own options, before they were merged with those of the other plugins."""
    return getattr(plugin.module, "Options", Options)


def _added_by(plugin: Plugin) -> list[str]:
    return [name for name in _declared_by(plugin).model_fields if name not in Options.model_fields]


def _common_sections(command: str, host: Host | None, own_rows: dict[str, Row]) -> list[Section]:
    """Return the sections of `--help`, where each option has only its first sentence."""
    options = _options_class(host)
    rows = {name: (usage, _first_sentence(text)) for name, (usage, text) in own_rows.items()}
    rows |= {
        name: _row(options, name, flags, is_brief=True)
        for name, flags in _current_flags(host).items()
    }
    if command == "eval":
        rows |= _ROWS_OF_EVAL
    sections = [
        (f"Options of the plugin {plugin.name}", [rows[name] for name in _common_of(plugin)])
        for plugin in (host.plugins if host else [])
    ]
    names = [*([] if host else ["plugin_", "recipe_"]), *_COMMON[command].split()]
    sections.append(("Common options", [rows[name] for name in names if name in rows]))
    return [(heading, rows) for heading, rows in sections if rows]


def _common_of(plugin: Plugin) -> list[str]:
    """Return those of a plugin's fields that `--help` shows."""
    fields, legacy = _declared_by(plugin).model_fields, _legacy_flags(plugin)
    current = [name for name in _added_by(plugin) if flag_of(name) not in legacy]
    first = current[:_COMMON_OF_A_PLUGIN]
    return [name for name in current if name in first or fields[name].is_required()]


def _pointer_to_the_rest(host: Host | None, width: int) -> str:
    """Return the last lines of `--help`, which name the plugins' flags that it left out."""
    if host is None:
        return "--help-all lists every option. With --plugin NAME, both add that plugin's.\n"
    left_out = []
    for plugin in host.plugins:
        shown = _common_of(plugin)
        left_out += [flag_of(name) for name in _added_by(plugin) if name not in shown]
    more = f" The plugin also takes {', '.join(left_out)}." if left_out else ""
    text = f"--help-all lists every option.{more}"
    return textwrap.fill(text, width, break_on_hyphens=False) + "\n"


def _all_sections(command: str, host: Host | None, own_rows: dict[str, Row]) -> list[Section]:
    """Return the sections of `--help-all`."""
    options, plugins = _options_class(host), host.plugins if host else []
    legacy = {plugin.name: _legacy_flags(plugin) for plugin in plugins}
    shown = [name for name in options.model_fields if name not in _HIDDEN[command]]
    current = _current_flags(host)
    unplaced = {name: _row(options, name, current[name]) for name in shown if name in current}
    unplaced |= own_rows | (_ROWS_OF_EVAL if command == "eval" else {})

    def take(names: Iterable[str]) -> list[Row]:
        return [unplaced.pop(name) for name in names if name in unplaced]

    sections = [(heading, take(names.split())) for heading, names in _FIRST_GROUPS.items()]
    for plugin in plugins:
        sections.append((f"Options of the plugin {plugin.name}", take(_added_by(plugin))))
    sections += [(heading, take(names.split())) for heading, names in _GROUPS_AFTER_PLUGINS.items()]
    sections.append(("General", list(unplaced.values())))
    for plugin_name, fields in legacy.items():
        rows = [_legacy_row(options, name, flag) for flag, name in fields.items() if name in shown]
        sections.append((f"Flags of the script that {plugin_name} replaces", rows))
    return [(heading, rows) for heading, rows in sections if rows]


def _current_flags(host: Host | None) -> dict[str, list[str]]:
    """Map each field to its flags, less those that are only there for a replaced script."""
    options = _options_class(host)
    legacy = {flag for plugin in (host.plugins if host else []) for flag in _legacy_flags(plugin)}
    return {
        name: flags
        for name in options.model_fields
        if (flags := [flag for flag in flags_of(options, name) if flag not in legacy])
    }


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


def _row(options: type[Options], name: str, flags: list[str], is_brief: bool = False) -> Row:
    field = options.model_fields[name]
    # A plugin that declares a core field again, for another default, need not describe it again.
    core_field = Options.model_fields.get(name, field)
    description = field.description or core_field.description or ""
    if is_brief:
        description = _first_sentence(description)
    elif len("|".join(choices := _choices(options, name))) > _LONGEST_CHOICES:
        description += f" One of: {', '.join(choices)}."
    if field.is_required():
        description += " Required."
    elif field.default not in (None, False, [], "") and field.default_factory is None:
        description += f" Default: {'on' if field.default is True else field.default}."
    return _usage(options, name, flags), description.strip()


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[^.]\.) +(?=[A-Z\[])", text, maxsplit=1)[0]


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
    if choices := "|".join(_choices(options, name)):
        return choices if len(choices) <= _LONGEST_CHOICES else "NAME"
    return "N" if int in kinds else "X" if float in kinds else "TEXT"


def _choices(options: type[Options], name: str) -> list[str]:
    kind = value_types(options.model_fields[name].annotation)[0]
    return list(map(str, get_args(kind))) if get_origin(kind) is Literal else []


def _example(command: str, host: Host | None) -> str:
    model = _model_flags(host) if host else _DEFAULT_EXAMPLE
    if command == "run":
        return f"onnxport run {model} -o model.onnx"
    if command == "verify":
        return f"onnxport verify model.onnx {model}"
    if command == "eval":
        return f"onnxport eval model.onnx int8.onnx --data val/ {model if host else ''}".strip()
    return f"onnxport bench model.onnx --batches 1,4 {model if host else ''}".strip()


def _model_flags(host: Host) -> str:
    """Return each plugin's own example, or else the options that it requires."""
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
