"""The closing summary, and errors."""

from __future__ import annotations

import json
import traceback

from rich.console import Console
from rich.text import Text

from onnxport.errors import OnnxportError
from onnxport.report.saving import failure_of
from onnxport.report.text import VERDICTS, printable, rows_of, target_rows
from onnxport.result import Result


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
