"""What a run shows: its progress on stderr, live on a terminal, and its summary or error."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

from rich.console import Console
from rich.live import Live
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    Task,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

from onnxport._support.context import Advance, Announcement, Setback
from onnxport._support.this_process import output_sent_to, repeating
from onnxport.cli.streams import open_output
from onnxport.errors import OnnxportError
from onnxport.report.saving import failure_of
from onnxport.report.text import VERDICTS, one_line, printable, rows_of, target_rows
from onnxport.result import Result

_SECONDS_PER_FRAME = 0.1


@contextmanager
def _own_stderr(verbose: bool) -> Iterator[IO[str]]:
    """Yield a private copy of stderr. Other output is hidden, or with `verbose` goes to stderr."""
    with (
        open_output(os.dup(2)) as stream,
        output_sent_to(sys.stderr if verbose else None),
    ):
        yield stream


def _console(stream: IO[str]) -> Console:
    return Console(file=stream, width=os.get_terminal_size(stream.fileno()).columns or 80)


@contextmanager
def displayed(quiet: bool, verbose: bool) -> Iterator[Callable[[str], None]]:
    """Yield the function that shows each step of one run."""
    with ExitStack() as stack:
        stream = stack.enter_context(_own_stderr(verbose))
        if quiet:
            yield partial(_log_announcement, stream)
        elif verbose or not stream.isatty():
            yield partial(_log_tenths, stream, set())
        else:
            live = Progress(
                SpinnerColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False),
                _Bar(),
                console=_console(stream),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            task = stack.enter_context(live).add_task("Starting")
            stack.enter_context(repeating(live.refresh, _SECONDS_PER_FRAME))
            yield partial(_show_step, live, task)


def _log_step(stream: IO[str], step: str) -> None:
    ending = "" if isinstance(step, Setback) else "..."
    print(printable(step) + ending, file=stream, flush=True)


def _log_tenths(stream: IO[str], logged: set[int], step: str) -> None:
    """Log each step, but counted work only once in each tenth."""
    if not isinstance(step, Advance):
        logged.clear()
    elif (tenth := int(10 * step.share)) in logged:
        return
    else:
        logged.add(tenth)
    _log_step(stream, step)


class _Bar(BarColumn):
    """A bar that shows only while the work is counted."""

    def render(self, task: Task) -> Any:
        return super().render(task) if task.fields.get("is_counted") else Text()


def _log_announcement(stream: IO[str], step: str) -> None:
    if isinstance(step, Announcement):
        _log_step(stream, step)


def _show_step(live: Progress, task: TaskID, step: str) -> None:
    if isinstance(step, Setback):
        live.console.print(Text(printable(step)), soft_wrap=True)
    else:
        is_counted, share = isinstance(step, Advance), getattr(step, "share", 0)
        live.update(task, description=printable(step), completed=100 * share, is_counted=is_counted)


class Board:
    """A batch's progress: a line for each finished job, and on a terminal each running one."""

    def __init__(self, stream: IO[str] | None, live: Live | None) -> None:
        self.stream, self.live = stream, live
        self.steps: dict[str, str] = {}

    def say(self, line: str) -> None:
        if self.live:
            self.live.console.print(Text(one_line(line)))
        elif self.stream:
            print(one_line(line), file=self.stream, flush=True)

    def show(self, steps: dict[str, str]) -> None:
        lines = {name: one_line(f"{name}: {step}...") for name, step in steps.items()}
        if self.live and steps != self.steps:
            self.live.update(Text("\n".join(lines.values())), refresh=True)
        elif not self.live:
            for name in (name for name in steps if name not in self.steps):
                self.say(lines[name])
        self.steps = steps


@contextmanager
def board(quiet: bool) -> Iterator[Board]:
    with ExitStack() as stack:
        stream, live = stack.enter_context(_own_stderr(verbose=False)), None
        if stream.isatty() and not quiet:
            # It is redrawn on each change, so that no thread is running when a job is forked.
            live = Live(
                console=_console(stream),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            stack.enter_context(live)
        yield Board(None if quiet else stream, live)


def show_result(result: Result, as_json: bool, quiet: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif not quiet:
        verdict = VERDICTS[result.status], "bold green" if result.verified else "bold yellow"
        console = Console(soft_wrap=True)
        console.print(Text.assemble(verdict, printable(f" {result.path}")))
        for label, text in rows_of(result):
            console.print(Text.assemble((f"  {label:9}", "dim"), printable(text)))


def show_error(error: OnnxportError, as_json: bool, verbose: bool) -> None:
    if verbose:
        traceback.print_exception(error)
    console = Console(stderr=True, soft_wrap=True)
    console.print(Text.assemble(("Error: ", "bold red"), printable(str(error))))
    result = error.result or Result("", failure=failure_of(error))
    unharmed = [check for check in result.targets if check.verdict != "failed"]
    for _, text in target_rows(unharmed, result.approximation):
        console.print(Text.assemble(("Target ", "dim"), text))
    for notice in result.notices:
        console.print(Text.assemble(("Note: ", "dim"), printable(notice)))
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
