"""Sends every operator of torch's test table through onnxport, and judges each written file.

usage: operators.py [--only REGEX] [--exporter NAME] [--opset N] [--no-verify] [--resume FILE]

torch's table imports `expecttest`, which has to be installed.
It exits with 1 if a file was verified and is wrong. docs/figures.md describes the method.
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import onnx
import torch
import verdicts
from operator_cases import OPERATORS, Case, cases
from operator_judge import DOES_NOT_LOAD, fault, why_not_judged

import onnxport
from onnxport._support.children import Resident
from onnxport.exporting import jobs
from onnxport.exporting.strategies import Constraints
from onnxport.optimizing import process
from onnxport.pipeline import stages
from onnxport.pipeline.attempts import Attempt
from onnxport.pipeline.search import History

TIME_LIMIT_SECONDS = 120
WRONG, UNFINISHED, RIGHT, REFUSED = "verified and wrong", "crashed or hung", "right", "refused"
FALSE_ALARM, CAUGHT, NOT_JUDGED = "refused though right", "refused as wrong", "not judged"
WORST_FIRST = (WRONG, UNFINISHED, FALSE_ALARM, CAUGHT, RIGHT, REFUSED, NOT_JUDGED)
"""An operator gets the first of these that one of its calls got."""

Outcome = dict[str, Any]


class Mismatches(Exception):
    """onnxport found every exported file wrong. The judge gets its own look at them."""

    def __init__(self, attempts: list[Attempt]) -> None:
        super().__init__("; ".join(f"{a.strategy.export}: {a.reason}" for a in attempts))
        self.paths = [Path(f"refused{number}.onnx") for number in range(len(attempts))]
        for attempt, path in zip(attempts, self.paths, strict=True):
            onnx.save(onnx.load(attempt.outcome.candidate.file.path), path)


def judge_case(case: Case, options: dict[str, Any]) -> Outcome:
    """The verdict and the reason for it. For a written file, also its exporter and nodes."""
    if why := why_not_judged(case):
        return {"verdict": NOT_JUDGED, "why": why}
    try:
        result = onnxport.export(case, case.inputs(), "model.onnx", **options)
    except Mismatches as error:
        problems = [fault(case, path, at_every_size=True) for path in error.paths]
        if all(problems):
            return {"verdict": CAUGHT, "why": str(problems[0])}
        return {"verdict": FALSE_ALARM, "why": str(error)}
    except onnxport.OnnxportError as error:
        return {"verdict": REFUSED, "why": error.message.splitlines()[0][:160]}
    problem = fault(case, Path("model.onnx"))
    if problem and problem.startswith(DOES_NOT_LOAD) and options.get("verify") is False:
        return {"verdict": REFUSED, "why": problem}
    made = {"exporter": result.exporter, "nodes": result.nodes_after}
    return {"verdict": WRONG if problem else RIGHT, "why": problem or "", **made}


def judge_operators(names: list[str], samples: int, options: dict[str, Any], pipe: Any) -> None:
    """Sends each outcome at once in case the next call crashes, and None after each operator."""
    faulthandler.register(signal.SIGALRM, chain=True)
    for name in names:
        signal.alarm(TIME_LIMIT_SECONDS)
        for case in cases(name, samples):
            outcome = judge_case(case, options)
            pipe.send(outcome | {"call": str(case)})
            if outcome["why"].startswith("The operator"):
                # No exporter has a translation, so the other calls would be refused as slowly.
                break
        pipe.send(None)


def run_all(
    names: list[str], samples: int, options: dict[str, Any]
) -> Iterator[tuple[str, list[Outcome]]]:
    """One worker process takes the operators in turn. It is replaced if it crashes or hangs."""
    waiting = list(names)
    while waiting:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(
            target=judge_operators, args=(waiting, samples, options, sender), daemon=True
        )
        worker.start()
        sender.close()
        outcomes: list[Outcome] = []
        with suppress(EOFError):
            while True:
                if outcome := receiver.recv():
                    outcomes.append(outcome)
                else:
                    yield waiting.pop(0), outcomes
                    outcomes = []
        worker.join()
        if waiting:
            why = f"exit code {worker.exitcode}"
            yield waiting.pop(0), [*outcomes, {"verdict": UNFINISHED, "call": "", "why": why}]


def prepare() -> None:
    """Pay for every import before forking, and cut off the work that only explains a refusal."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    process.import_passes()
    # Child processes guard against crashes, which the worker does here at a fraction of the cost.
    jobs._is_forked = lambda strategy: False
    Resident.start = lambda self: None
    Resident.serves_as = lambda self, child: True
    Resident.call = lambda self, work, seconds: work()
    for exporter in ("torchscript", "dynamo"):
        with tempfile.TemporaryDirectory() as folder, suppress(onnxport.InputError):
            path = Path(folder, "model.onnx")
            onnxport.export(torch.nn.Linear(2, 2), torch.ones(1, 2), path, exporter=exporter)

    def short_refusal(history: History) -> tuple[onnxport.OnnxportError, None]:
        if wrong := [a for a in history.exports if a.outcome and a.outcome.wrong_on]:
            raise Mismatches(wrong)
        last = history.last.error if history.attempts else None
        return last or onnxport.ExportError("No exporter can trace it."), None

    def without_strict(self: Constraints, *strategies: Any) -> list[Any]:
        # The strict capture translates the same operators as the one before it, only slower.
        return [s for s in untried(self, *strategies) if not s.strict and self.are_met_by(s)]

    untried = Constraints.untried
    stages.refusal, Constraints.untried = short_refusal, without_strict
    # Otherwise the forked worker copies all memory as soon as it collects garbage.
    gc.freeze()


def verdict_of(outcomes: list[Outcome]) -> str:
    given = (outcome["verdict"] for outcome in outcomes)
    return min(given, key=WORST_FIRST.index, default=NOT_JUDGED)


def report(results: dict[str, list[Outcome]]) -> None:
    operators = Counter(map(verdict_of, results.values()))
    calls = Counter(outcome["verdict"] for outcomes in results.values() for outcome in outcomes)
    print(f"{'':20}{'operators':>10}{'calls':>8}")
    for verdict in WORST_FIRST:
        print(f"{verdict:20}{operators[verdict]:10}{calls[verdict]:8}")
    for name, outcomes in sorted(results.items()):
        for outcome in outcomes:
            if outcome["verdict"] in (WRONG, UNFINISHED, FALSE_ALARM, CAUGHT):
                print(f"{outcome['verdict']}: {name}{outcome['call']}: {outcome['why']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="REGEX", help="operators to run, by name")
    parser.add_argument("--exporter", default="auto", choices=["auto", "torchscript", "dynamo"])
    parser.add_argument("--opset", type=int)
    parser.add_argument("--samples", type=int, default=1, help="calls on floats per operator")
    parser.add_argument(
        "--no-verify", action="store_true", help="judge the translations alone, which is faster"
    )
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keeps the results so far")
    verdicts.add_flag(parser)
    arguments = parser.parse_args()

    names = [name for name in OPERATORS if re.search(arguments.only, name)]
    results: dict[str, list[Outcome]] = {}
    if arguments.resume and arguments.resume.exists():
        results = dict(map(json.loads, arguments.resume.read_text().splitlines()))
    options = {"exporter": arguments.exporter}
    if arguments.opset:
        options["opset"] = arguments.opset
    if arguments.no_verify:
        options |= {"verify": False, "optimize": False}
    prepare()
    start, waiting = time.monotonic(), [name for name in names if name not in results]
    saved = (arguments.resume or Path(os.devnull)).open("a", buffering=1)
    with saved, tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, outcomes in run_all(waiting, arguments.samples, options):
            results[name], seconds = outcomes, time.monotonic() - start
            print(f"{seconds:5.0f} s {name}: {verdict_of(outcomes)}", file=sys.stderr)
            print(json.dumps([name, outcomes]), file=saved)
    calls = {
        f"{name} {number}": verdicts.of_outcome(outcome)
        for name in names
        for number, outcome in enumerate(results[name], 1)
    }
    verdicts.write(arguments.verdicts, calls)
    report({name: results[name] for name in names})
    return any(verdict_of(results[name]) == WRONG for name in names)


if __name__ == "__main__":
    sys.exit(main())
