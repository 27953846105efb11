"""Exports a sample of ParityBench's modules with torch and with onnxport, and judges each file.

usage: paritybench.py CHECKOUT [--seed N] [--count N] [--case NAME...] [--exporters NAME...]
                      [--resume FILE] [-j N]

It runs the code in CHECKOUT, and needs Linux. It exits with 1 if a file of onnxport's is wrong.
docs/figures.md describes the method.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import paritybench_corpus as corpus
import paritybench_runs as runs
import torch
import verdicts
from paritybench_exporters import EXPORTERS, warm_up
from paritybench_judge import DOES_NOT_LOAD
from paritybench_runs import LEFT_OUT, REFUSED, RIGHT, WRONG, Result

from onnxport._support.children import Child
from onnxport.errors import did_you_mean

FEW_CASES = 10
"""Up to this many, imports that only some cases need are not worth making beforehand."""


def run_sample(
    order: list[str],
    count: int,
    jobs: int,
    known: dict[str, Result],
    exporters: list[str],
    start: Callable[[str, list[str]], Child],
) -> Iterator[tuple[str, Result]]:
    """The cases in `order`, until `count` were usable. The number of jobs does not change which."""
    waiting, usable = order[::-1], 0
    running: dict[str, Child] = {}
    try:
        while running or (waiting and usable < count):
            finished: dict[str, Result] = {}
            if waiting and len(running) < min(jobs, count - usable):
                name = waiting.pop()
                result = known.get(name, {})
                missing = [exporter for exporter in exporters if exporter not in result]
                if missing and LEFT_OUT not in result:
                    running[name] = start(name, missing)
                else:
                    finished[name] = result
            else:
                for name in [name for name, child in running.items() if child.is_done(0.02)]:
                    finished[name] = known.get(name, {}) | runs.result_of(running.pop(name))
            usable += sum(LEFT_OUT not in result for result in finished.values())
            yield from finished.items()
    finally:
        for child in running.values():
            child.stop()


def prepare(entries: dict[str, corpus.Entry], exporters: list[str], count: int) -> None:
    """Set what holds for all exporters alike, and pay for the imports before forking."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # No exporter can translate the fused attention that torch uses when gradients are off.
    torch.backends.mha.set_fastpath_enabled(False)
    # The first call imports torch's compiler.
    torch.use_deterministic_algorithms(False)
    if count > FEW_CASES:
        corpus.import_common_packages({entry.path for entry in entries.values()})
    warm_up(exporters, with_fallback=count > FEW_CASES)


def report(results: dict[str, Result], exporters: list[str], listed: list[str]) -> None:
    judged = {name: result for name, result in sorted(results.items()) if LEFT_OUT not in result}
    print(f"| | {RIGHT} | {WRONG} | {REFUSED} |\n|---|---|---|---|")
    for exporter in exporters:
        counts = Counter(result[exporter]["verdict"] for result in judged.values())
        print(f"| {exporter} | {counts[RIGHT]} | {counts[WRONG]} | {counts[REFUSED]} |")
    print()
    for exporter in exporters:
        outcomes = [result[exporter] for result in judged.values()]
        seconds = [outcome["seconds"] for outcome in outcomes if outcome["seconds"] is not None]
        unloadable = sum(outcome["why"].startswith(DOES_NOT_LOAD) for outcome in outcomes)
        print(
            f"{exporter}: {unloadable} of the wrong files do not load, and "
            f"{len(outcomes) - len(seconds)} of the refusals are crashes or timeouts. "
            f"CPU seconds per export: median {statistics.median(seconds or [0]):.2f}, "
            f"mean {statistics.mean(seconds or [0]):.2f}."
        )
    reasons = (result[LEFT_OUT] for result in results.values() if LEFT_OUT in result)
    for reason, count in Counter(reason.partition(":")[0] for reason in reasons).most_common():
        print(f"{count} left out: {reason}")
    for exporter in listed:
        for verdict in (WRONG, REFUSED):
            for name, result in judged.items():
                if result[exporter]["verdict"] == verdict:
                    print(f"{exporter}: {verdict}: {name}: {result[exporter]['why']}")


def parse_arguments() -> tuple[argparse.Namespace, dict[str, corpus.Entry]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a copy of jansel/pytorch-jit-paritybench")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument("--count", type=int, default=300, help="usable modules in the sample")
    parser.add_argument("--case", nargs="+", metavar="PROJECT:CLASS", help="instead of a sample")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--time-limit", type=int, default=300, help="seconds for each step")
    parser.add_argument("--verbose", action="store_true", help="show whole errors and all output")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keeps the results so far")
    parser.add_argument("-j", "--jobs", type=int, default=1, help="cases that run at once")
    verdicts.add_flag(parser)
    arguments = parser.parse_args()
    if min(arguments.count, arguments.jobs, arguments.time_limit) < 1:
        parser.error("--count, --jobs and --time-limit must be at least 1.")
    if not (entries := corpus.entries(arguments.checkout)):
        parser.error(f"{arguments.checkout} has no cases in generated/. Give the checkout's root.")
    for name in arguments.case or ():
        if name not in entries:
            parser.error(f"There is no case {name}. {did_you_mean(name, entries)}")
    return arguments, entries


def main() -> int:
    arguments, entries = parse_arguments()
    exporters = arguments.exporters
    if arguments.case:
        order, count = list(dict.fromkeys(arguments.case)), len(arguments.case)
    else:
        order, count = list(entries), arguments.count
        random.Random(arguments.seed).shuffle(order)
    known: dict[str, Result] = {}
    if arguments.resume and arguments.resume.exists():
        known = dict(map(json.loads, arguments.resume.read_text().splitlines()))
    prepare(entries, exporters, count)

    def start(name: str, missing: list[str]) -> Child:
        return runs.start(entries[name], missing, arguments.time_limit, not arguments.verbose)

    results: dict[str, Result] = {}
    began = time.monotonic()
    with (arguments.resume or Path(os.devnull)).open("a", buffering=1) as saved:
        for name, result in run_sample(order, count, arguments.jobs, known, exporters, start):
            results[name] = result
            if result != known.get(name):
                news = result.get(LEFT_OUT) or "; ".join(result[e]["verdict"] for e in exporters)
                print(f"{time.monotonic() - began:5.0f} s {name}: {news}", file=sys.stderr)
                print(json.dumps([name, result]), file=saved)
    # The faults of torch's exporters are many, so they are listed only when they were asked for.
    is_comparison = "onnxport" in exporters and not arguments.case
    report(results, exporters, listed=["onnxport"] if is_comparison else exporters)
    ours = {name: result["onnxport"] for name, result in results.items() if "onnxport" in result}
    verdicts.write(arguments.verdicts, {name: verdicts.of_outcome(ours[name]) for name in ours})
    return "onnxport" in exporters and any(outcome["verdict"] == WRONG for outcome in ours.values())


if __name__ == "__main__":
    sys.exit(main())
