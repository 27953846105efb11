"""The `onnxport` command. Each subcommand imports its work only when it runs."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from onnxport.errors import InputError, OnnxportError
from onnxport.version import __version__

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
_PLUGIN_COMMANDS = {
    "run": "Export a model, verify the file and write it.",
    "verify": "Compare an ONNX file, made by any tool, with its model.",
    "eval": "Measure ONNX files on labelled data, and PyTorch too if a plugin names the model.",
    "bench": "Time ONNX files, and PyTorch too if a plugin names the model.",
}


def build_app(arguments: Sequence[str]) -> tuple[typer.Typer, list[str]]:
    """Return the app for one command line, and that line in a form that typer can parse.

    The flags of some commands depend on the plugin, so the app is built anew for each line.
    """
    app = typer.Typer(
        help="Turn a trained PyTorch model into an ONNX file that you can trust.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_root)
    line = list(arguments)
    for name, summary in _PLUGIN_COMMANDS.items():
        if line[:1] == [name]:
            from onnxport.cli.commands import plugin_command

            built = plugin_command(name, line[1:])
            line[1:] = built.arguments
            app.command(name, help=summary, cls=built.command_class)(built.function)
        else:
            app.command(name, help=summary)(_placeholder)
    for command in (quantize, batch, inspect, plugins, doctor, new_plugin):
        app.command()(command)
    return app, line


def _root(
    version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        print(f"onnxport {__version__}")
        raise typer.Exit


def _placeholder() -> None:
    """Stand for a command that is only listed in `onnxport --help`."""


def main(arguments: Sequence[str] | None = None) -> None:
    line = sys.argv[1:] if arguments is None else arguments
    with _signals_as_interrupts():
        try:
            app, rewritten = build_app(line)
            with _unencodable_names_explained():
                app(rewritten, prog_name="onnxport")
        except OnnxportError as error:
            from onnxport.cli.display import show_error

            show_error(error, "--json" in line, verbose=bool({"-v", "--verbose"} & set(line)))
            sys.exit(error.exit_code)


@contextmanager
def _unencodable_names_explained() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        raise InputError(
            f"{error.object[-200:]!a} is not in this locale's encoding, {error.encoding}.",
            "Use a UTF-8 locale, or set PYTHONUTF8=1.",
        ) from error


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Turn a signal into KeyboardInterrupt, so that temporary files are removed on the way out."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        # A second signal during the clean-up is ignored, because it would cut that short.
        if not received or not isinstance(sys.exception(), KeyboardInterrupt):
            received.append(number)
            raise KeyboardInterrupt

    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    # A signal that is being ignored, as SIGHUP is under nohup, stays ignored.
    before = {
        n: signal.signal(n, interrupt) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield
    except BaseException as ending:
        # An import or a native call may turn the interrupt into an error of its own.
        if not received or (isinstance(ending, SystemExit) and not ending.code):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + received[0])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def quantize(
    file: Annotated[Path, Argument(metavar="FILE")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="Default: FILE-PRECISION.onnx.")
    ] = None,
    precision: Annotated[str, Option(metavar="int4|int8|fp16")] = "int4",
    samples: Annotated[
        Path | None, Option(metavar="PATH", help="Texts. Without them, the model writes its own.")
    ] = None,
    held_out: Annotated[
        Path | None, Option(metavar="PATH", help="Texts for the gate. Default: some of --samples.")
    ] = None,
    max_perplexity: Annotated[
        float | None, Option(metavar="X", help="The limit over float32's, by default 1.05.")
    ] = None,
    min_agreement: Annotated[
        float | None, Option(metavar="X", help="The share of likeliest tokens that must stay.")
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="The most files to try.")] = None,
    fuse: Annotated[bool | None, Option(help="Fuse attention. That is the default.")] = None,
    provider: Annotated[str | None, Option(metavar="NAME", help="Such as cuda.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seeds the model's own text.")] = None,
    report: Annotated[Path | None, Option(metavar="PATH", help="As .json or .html.")] = None,
    clobber: Annotated[bool | None, Option(help="Replace an ONNX file at the output.")] = None,
    as_json: AsJson = False,
    quiet: Annotated[bool, Option("-q", "--quiet", help="Print errors only.")] = False,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Show tracebacks.")] = False,
) -> None:
    """Make a language model's verified file smaller, without exporting again."""
    options = {
        k: v for k, v in locals().items() if k not in ("file", "as_json", "quiet", "verbose")
    }
    from onnxport import api
    from onnxport.cli.display import displayed, show_result

    options["output"] = output or file.parent / f"{file.stem}-{precision}.onnx"
    with displayed(quiet, verbose) as progress:
        result = api.quantize(file, progress=progress, **options)
    show_result(result, as_json, quiet)


def batch(
    zoo: Annotated[Path, Argument(metavar="ZOO.yaml")],
    jobs: Annotated[int, Option("--jobs", "-j", min=1, metavar="N", help="Models at a time.")] = 1,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="The time limit for each model.")
    ] = None,
    memory: Annotated[
        float | None, Option(min=0, metavar="GB", help="The memory limit for each model.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Export unchanged models too.")] = False,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Use a Dask cluster.")] = None,
    junit: Annotated[Path | None, Option(metavar="PATH", help="Also write JUnit XML.")] = None,
    as_json: AsJson = False,
    quiet: Annotated[bool, Option("-q", "--quiet", help="Print errors only.")] = False,
) -> None:
    """Export the models of a YAML file, each in its own process."""
    from onnxport.batch.job import Limits
    from onnxport.cli.batch import Settings, run_batch

    limits = Limits(timeout, memory and memory * 1e9)
    raise typer.Exit(
        run_batch(zoo, Settings(jobs, limits, force, scheduler, junit, as_json, quiet))
    )


def inspect(file: Annotated[Path, Argument(metavar="FILE")], as_json: AsJson = False) -> None:
    """Show an ONNX file's inputs, outputs, operators and metadata."""
    from onnxport.cli.inspection import show_file

    show_file(file, as_json)


def plugins() -> None:
    """List the installed plugins."""
    from onnxport.cli.tables import list_plugins

    list_plugins()


def doctor(as_json: AsJson = False) -> None:
    """Check the libraries, the providers and each plugin's framework."""
    from onnxport.cli.tables import show_health

    raise typer.Exit(show_health(as_json))


def new_plugin(
    name: Annotated[str, Argument(metavar="NAME")],
    folder: Annotated[Path | None, Option(metavar="PATH", help="Default: onnxport-NAME.")] = None,
) -> None:
    """Write a plugin package to start from."""
    import shlex

    from onnxport.tools.new_plugin import write_plugin

    written = shlex.quote(str(write_plugin(name, folder)))
    print(
        f"Wrote {written}. Next:\n\n"
        f"    cd {written}\n"
        "    pip install -e '.[test]'\n"
        f"    onnxport run --plugin {name} --random-weights\n"
        "    pytest"
    )
