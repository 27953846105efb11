"""`run`, `verify`, `eval` and `bench`, whose flags include those of the chosen plugins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from onnxport._support.context import RunContext
from onnxport.cli import flags
from onnxport.cli.help_page import command_class
from onnxport.errors import InputError
from onnxport.host import discovery
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.pipeline import recipe

_HELP_ALL = {"--help-all", "--help_all"}
_ON_FILES = ("bench", "eval")
"""These take several files, and need no plugin."""


@dataclass(frozen=True)
class PluginCommand:
    function: Callable[..., None]
    command_class: type[TyperCommand]
    arguments: list[str]
    """The rest of the command line, in a form that typer can parse."""


def plugin_command(name: str, arguments: list[str]) -> PluginCommand:
    """Load the plugins that the line names, and build the command that has their flags."""
    shows_all = not _HELP_ALL.isdisjoint(arguments)
    arguments = ["--help" if word in _HELP_ALL else word for word in arguments]
    adapter, file = _last_value(arguments, "--plugin"), _last_value(arguments, "--recipe")
    if name == "run" and not adapter and not file and _starts_with_recipe(arguments):
        file, *arguments = arguments
    if not adapter and not file and name not in _ON_FILES and "--help" not in arguments:
        installed = ", ".join(discovery.installed()) or "none"
        raise InputError("--plugin NAME or --recipe FILE is required.", f"Installed: {installed}.")
    others = flags.values_of(arguments, "--with")
    chosen = recipe.from_arguments(Path(file) if file else None, adapter, others, {})
    host = chosen.host() if adapter or file else None
    options_class = host.options_class if host else Options
    files: list[Path] = []
    if name in _ON_FILES:
        files, arguments = _split_off_files(arguments)

    def command(**values: Any) -> None:
        given = {key: values[key] for key in options_class.model_fields}
        wanted = chosen.overridden_by(recipe.from_arguments(None, None, (), given))
        if name in _ON_FILES:
            from onnxport.cli.bench import bench
            from onnxport.cli.evaluation import evaluate

            options = options_class._parse(wanted.values(options_class))
            return (bench if name == "bench" else evaluate)(
                files, host, options, wanted.folder, values
            )
        assert host is not None
        _export_or_verify(wanted, host, values)

    own = flags.parameters(options_class)
    parameters = [*_command_parameters(name), *own, *_output_parameters()]
    if name == "eval" and "labels" not in options_class.model_fields:
        text = "The data's name for each of the model's classes, in order."
        parameters.append(_option("--labels", str, "", "PATH", text))
    if name not in _ON_FILES:
        parameters.append(_timeout_parameter())
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return PluginCommand(
        command, command_class(name, host, shows_all), flags.rewritten(arguments, options_class)
    )


def _last_value(arguments: list[str], flag: str) -> str | None:
    values = flags.values_of(arguments, flag)
    return values[-1] if values else None


def _starts_with_recipe(arguments: list[str]) -> bool:
    first = arguments[0] if arguments else ""
    return first.lower().endswith(recipe.SUFFIXES) and not first.startswith("-")


def _export_or_verify(wanted: recipe.Recipe, host: Host, values: dict[str, Any]) -> None:
    from onnxport.cli.display import displayed, show_result
    from onnxport.pipeline.runs import run_recipe
    from onnxport.pipeline.time_limit import run_within

    existing = values.get("file_")
    with displayed(values["quiet_"], values["verbose_"]) as progress:
        if seconds := values.get("timeout_"):
            result = run_within(seconds, wanted, host, progress, existing)
        else:
            result = run_recipe(wanted, host, RunContext(progress), existing)
    show_result(result, values["json_"], values["quiet_"])


def _split_off_files(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """Take out the files, which typer could not tell from a plugin's positional options."""
    count = next((i for i, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    later = [word for word in arguments[count:] if word.lower().endswith(".onnx")]
    rest = [word for word in arguments[count:] if word not in later]
    return list(map(Path, [*arguments[:count], *later])), rest


def _command_parameters(name: str) -> list[inspect.Parameter]:
    adapter = "What builds the model: a plugin, or a .py file."
    others = "A further plugin that patches or post-processes. Repeatable."
    parameters = [
        _option("--plugin", str, "", "NAME", adapter),
        _option("--with", list[str] | None, None, "NAME", others),
        _option("--recipe", str, "", "FILE", "A saved run, which other flags override."),
    ]
    if name == "verify":
        parameters.insert(0, _parameter("file_", Path, typer.Argument(metavar="FILE")))
    if name == "eval":
        parameters.insert(0, _option("--threads", int, 0, "N", "By default, one for each core."))
    if name == "bench":
        parameters[:0] = [
            _option("--batches", str, "1,8", "N,N", "The batch sizes, by default 1,8."),
            _option("--threads", str, "", "N,N", "The thread counts, by default 1 and all cores."),
            _option("--axes", str, "", "NAME=N,NAME=N", "The sizes of other dynamic axes."),
            _option("--seconds", float, 2.0, "X", "How long each row is timed, by default 2."),
        ]
    return parameters


def _timeout_parameter() -> inspect.Parameter:
    text = "Stop the run after this long, and leave the outputs as they were. 0 is no limit."
    option = typer.Option(
        None, "--timeout", min=0, metavar="SECONDS", help=text, show_default=False
    )
    return _parameter("timeout_", float | None, option)


def _output_parameters() -> list[inspect.Parameter]:
    switches = {
        "json_": (["--json"], "Print the result as JSON."),
        "quiet_": (["-q", "--quiet"], "Print errors only."),
        "verbose_": (["-v", "--verbose"], "Show the frameworks' own logs, and tracebacks."),
    }
    return [
        _parameter(name, bool, typer.Option(False, *spellings, help=text))
        for name, (spellings, text) in switches.items()
    ]


def _option(flag: str, kind: Any, default: Any, metavar: str, text: str) -> inspect.Parameter:
    option = typer.Option(default, flag, metavar=metavar, help=text, show_default=False)
    return _parameter(f"{flag[2:]}_", kind, option)


def _parameter(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
