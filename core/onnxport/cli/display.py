"""Progress on stderr: a live line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from onnxport.quiet import output_sent_to
from onnxport.text import printable


@contextmanager
def displayed(quiet: bool, verbose: bool) -> Iterator[Callable[[str], None] | None]:
    """Meanwhile all other output is hidden, or with `verbose` sent to stderr."""
    with ExitStack() as stack:
        stream = stack.enter_context(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
        stack.enter_context(output_sent_to(sys.stderr if verbose else None))
        if quiet:
            yield None
        elif verbose or not stream.isatty():
            yield lambda step: print(f"{printable(step)}...", file=stream, flush=True)
        else:
            live = Progress(
                SpinnerColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False),
                console=Console(
                    file=stream, width=os.get_terminal_size(stream.fileno()).columns or 80
                ),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            task = stack.enter_context(live).add_task("Starting")
            yield lambda step: live.update(task, description=printable(step))
