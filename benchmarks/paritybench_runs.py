"""Takes one case through the exporters. Each step has a fork, so that none can affect another."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from paritybench_cases import Case, Survey, Unusable, build, survey
from paritybench_corpus import Entry
from paritybench_exporters import EXPORTERS
from paritybench_judge import fault
from paritybench_limits import confine, no_other_programs

from onnxport._support.children import NOWHERE, Child, Crashed, TimedOut

RIGHT, WRONG, REFUSED = "Right", "Wrong, and called done", "Refused"
LEFT_OUT = "left out"

Result = dict[str, Any]
"""For each exporter its verdict, the reason and its seconds. Or else why the case is `LEFT_OUT`."""


def start(entry: Entry, exporters: Sequence[str], seconds: int, is_quiet: bool) -> Child:
    work = partial(_run_case, entry, exporters, seconds)
    return Child(work, fork=True, is_job=True, log=NOWHERE if is_quiet else None)


def result_of(child: Child) -> Result:
    """Only building the module can crash this child, since all else is in further forks."""
    with child:
        try:
            return child.result(0)
        except Crashed as crash:
            return {LEFT_OUT: f"it does not run: {crash}"}


def _run_case(entry: Entry, exporters: Sequence[str], seconds: int) -> Result:
    confine()
    try:
        with no_other_programs():
            signal.alarm(seconds)
            case = build(entry)
            signal.alarm(0)
            found = _in_fork(partial(survey, case), seconds)
    except Unusable as error:
        return {LEFT_OUT: str(error)}
    except Exception as error:
        return {LEFT_OUT: f"it does not run: {_first_line(error)}"}
    return {name: _outcome(name, case, found, seconds) for name in exporters}


def _outcome(exporter: str, case: Case, found: Survey, seconds: int) -> dict[str, Any]:
    path = Path(f"{exporter}.onnx").absolute()
    try:
        refusal, made = _in_fork(partial(_export, exporter, case, found, path), seconds)
    except (Crashed, TimedOut) as error:
        return {"verdict": REFUSED, "why": _first_line(error), "seconds": None}
    if refusal:
        return {"verdict": REFUSED, "why": refusal, **made}
    try:
        problem = _in_fork(partial(fault, case, found.trials, path), seconds)
    except (Crashed, TimedOut) as error:
        problem = f"the file does not finish: {_first_line(error)}"
    return {"verdict": WRONG if problem else RIGHT, "why": problem or "", **made}


def _export(exporter: str, case: Case, found: Survey, path: Path) -> tuple[str | None, Result]:
    """The refusal if there is one, with the CPU time of this fork and its children.

    For a file of onnxport's, also its exporter and its number of nodes.
    """
    refusal, made = None, {}
    try:
        if result := EXPORTERS[exporter](case, found.axes, path):
            made = {"exporter": result.exporter, "nodes": result.nodes_after}
    except Exception as error:
        print(f"{exporter}, with {', '.join(found.axes) or 'no axis'} free: {error}", flush=True)
        refusal = _first_line(error)
    return refusal, made | {"seconds": round(sum(os.times()[:4]), 2)}


def _in_fork(work: Callable[[], Any], seconds: int) -> Any:
    with Child(work, fork=True) as child:
        return child.result(seconds)


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:240]}"
