"""The commands whose flags depend on no plugin. Each imports its work only when it runs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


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
    from onnxport.cli.listing import list_plugins

    list_plugins()


def doctor(as_json: AsJson = False) -> None:
    """Check the libraries, the providers and each plugin's framework."""
    from onnxport.cli.listing import show_health

    raise typer.Exit(show_health(as_json))


def new_plugin(
    name: Annotated[str, Argument(metavar="NAME")],
    folder: Annotated[Path | None, Option(metavar="PATH", help="Default: onnxport-NAME.")] = None,
) -> None:
    """Write a plugin package to start from."""
    import shlex

    from onnxport.tools.scaffold.writing import write_plugin

    written = shlex.quote(str(write_plugin(name, folder)))
    print(
        f"Wrote {written}. Next:\n\n"
        f"    cd {written}\n"
        "    pip install -e '.[test]'\n"
        f"    onnxport run --plugin {name} --random-weights\n"
        "    pytest"
    )


COMMANDS: list[Callable[..., None]] = [batch, inspect, plugins, doctor, new_plugin]
