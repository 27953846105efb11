"""`run`, `verify` and `bench`, whose flags include those of the chosen plugins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from onnxport._support.context import RunContext
from onnxport.cli import flags
from onnxport.errors import InputError
from onnxport.host import discovery
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.pipeline import recipe

_CHOOSERS = ("--plugin", "--recipe")
_ONLY_FOR_RUN = (
    *("output", "opset", "exporter", "optimize", "verify", "clobber", "keep_failed", "triton"),
    *("precision", "quantization", "symmetric", "min_agreement", "held_out", "trials"),
)
_HIDDEN = {
    "run": (),
    "verify": _ONLY_FOR_RUN,
    "bench": (*_ONLY_FOR_RUN, "samples", "measure", "tolerance", "accept", "forbid_op", "report"),
}


def plugin_command(name: str, arguments: list[str]) -> tuple[Callable[..., None], list[str]]:
    """The command's function, and its arguments as typer can parse them."""
    adapter, file = (next(reversed(flags.values_of(arguments, flag)), None) for flag in _CHOOSERS)
    if name == "run" and not adapter and not file and _is_recipe(arguments[:1]):
        file, *arguments = arguments
    if not adapter and not file and name != "bench" and "--help" not in arguments:
        installed = ", ".join(discovery.installed()) or "none"
        raise InputError("--plugin NAME or --recipe FILE is required.", f"Installed: {installed}.")
    others = flags.values_of(arguments, "--with")
    chosen = recipe.typed(Path(file) if file else None, adapter, others, {})
    host = chosen.host() if adapter or file else None
    options_class = host.options_class if host else Options
    files: list[Path] = []
    if name == "bench":
        files, arguments = _leading_files(arguments)

    def command(**values: Any) -> None:
        given = {key: values[key] for key in options_class.model_fields}
        wanted = chosen.under(recipe.typed(None, None, (), given))
        if name == "bench":
            from onnxport.cli.timings import bench

            options = options_class._parse(wanted.values(options_class))
            return bench(files, host, options, wanted.folder, values)
        assert host is not None
        _export_or_verify(wanted, host, values)

    own = flags.parameters(options_class, _HIDDEN[name])
    parameters = [*_command_parameters(name), *own, *_output_parameters()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command, flags.rewritten(arguments, options_class)


def _is_recipe(words: list[str]) -> bool:
    return any(word.lower().endswith(recipe.SUFFIXES) and word[0] != "-" for word in words)


def _export_or_verify(wanted: recipe.Recipe, host: Host, values: dict[str, Any]) -> None:
    from onnxport.cli.display import displayed
    from onnxport.cli.summary import show_result
    from onnxport.pipeline.runs import run_recipe

    with displayed(values["quiet_"], values["verbose_"]) as progress:
        result = run_recipe(wanted, host, RunContext(progress), values.get("file_"))
    show_result(result, values["json_"], values["quiet_"])


def _leading_files(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """Taken out here, since typer could not tell them from a plugin's positional options."""
    count = next((i for i, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    later = [word for word in arguments[count:] if word.lower().endswith(".onnx")]
    rest = [word for word in arguments[count:] if word not in later]
    return list(map(Path, [*arguments[:count], *later])), rest


def _command_parameters(name: str) -> list[inspect.Parameter]:
    adapter = "The adapter: a name or a .py file. With --help, shows its options."
    others = "A further plugin that patches or post-processes. Repeatable."
    parameters = [
        _option("--plugin", str, "", "NAME", adapter),
        _option("--with", list[str] | None, None, "NAME", others),
        _option("--recipe", str, "", "FILE", "A saved run, which other flags override."),
    ]
    if name == "verify":
        parameters.insert(0, _parameter("file_", Path, typer.Argument(metavar="FILE")))
    if name == "bench":
        parameters[:0] = [
            _option("--batches", str, "1,8", "N,N", "The batch sizes."),
            _option("--threads", str, "", "N,N", "The thread counts. Default: 1 and all cores."),
            _option("--axes", str, "", "NAME=N,NAME=N", "The sizes of other free axes."),
            _option("--seconds", float, 2.0, "X", "How long each row is timed."),
        ]
    return parameters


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
    return _parameter(f"{flag[2:]}_", kind, typer.Option(default, flag, metavar=metavar, help=text))


def _parameter(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
