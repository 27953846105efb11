"""`onnxport run` and `onnxport verify`, with the flags of the chosen plugins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from onnxport.cli import flags
from onnxport.errors import InputError
from onnxport.host import discovery
from onnxport.host.host import Host
from onnxport.options import Options

_ONLY_FOR_RUN = (
    "output",
    "opset",
    "exporter",
    "optimize",
    "verify",
    "clobber",
    "keep_failed",
    "triton",
)


def plugin_command(name: str, arguments: list[str]) -> tuple[Callable[..., None], list[str]]:
    """The command's function, and its arguments as typer can parse them."""
    adapters = flags.values_of(arguments, "--plugin")
    if not adapters and "--help" not in arguments:
        installed = ", ".join(discovery.installed()) or "none"
        raise InputError("--plugin NAME is required.", f"Installed: {installed}.")
    host = Host.load(adapters[-1], flags.values_of(arguments, "--with")) if adapters else None
    options_class = host.options_class if host else Options

    def command(**values: Any) -> None:
        from onnxport.cli.display import displayed
        from onnxport.cli.summary import show_result
        from onnxport.session import execute

        assert host is not None
        options = options_class._parse({key: values[key] for key in options_class.model_fields})
        with displayed(values["quiet_"], values["verbose_"]) as progress:
            result = execute(host, options, progress, values.get("file_"))
        show_result(result, values["json_"], values["quiet_"])

    first = [_parameter("file_", Path, typer.Argument(metavar="FILE"))] if name == "verify" else []
    own = flags.parameters(options_class, _ONLY_FOR_RUN if name == "verify" else ())
    parameters = [*first, *_choosing_parameters(), *own, *_output_parameters()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command, flags.rewritten(arguments, options_class)


def _choosing_parameters() -> list[inspect.Parameter]:
    adapter = "The adapter: a name or a .py file. With --help, shows its options."
    others = "A further plugin that patches or post-processes. Repeatable."
    return [
        _parameter("plugin_", str, typer.Option("", "--plugin", metavar="NAME", help=adapter)),
        _parameter(
            "with_", list[str] | None, typer.Option(None, "--with", metavar="NAME", help=others)
        ),
    ]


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


def _parameter(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
