"""`onnxport batch`: runs a zoo, and shows its progress and outcome."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from onnxport._support.files.replacing import (
    is_junit_xml,
    replacing_file,
    require_distinct,
    require_replaceable_file,
    require_writable,
)
from onnxport.batch import cluster, local, state, zoo
from onnxport.batch.job import Job, Limits, Outcome, as_json, as_junit
from onnxport.cli.display import Board, board
from onnxport.cli.tables import print_table
from onnxport.report.text import one_line, printable


@dataclass(frozen=True)
class Settings:
    jobs: int
    limits: Limits
    force: bool
    scheduler: str | None
    junit: Path | None
    as_json: bool
    quiet: bool


def run_batch(path: Path, settings: Settings) -> int:
    """Export the models of a zoo that have changed, and return the exit code."""
    models = zoo.read(path)
    if settings.junit:
        require_writable(settings.junit, "--junit")
        in_use = [path, *models.read, *models.written]
        require_distinct([settings.junit], in_use, "this batch")
        require_replaceable_file(settings.junit, "--junit", "JUnit XML", is_junit_xml)
    done = {name: Outcome(name, "failed", str(error)) for name, error in models.faults.items()}
    is_interrupted, cluster_error = False, None
    try:
        with board(settings.quiet) as shown:
            for job in [] if settings.force else models.jobs:
                if cached := state.unchanged(job):
                    done[job.name] = cached
            jobs = [job for job in models.jobs if job.name not in done]
            with closing(_outcomes(jobs, models.preload, settings, shown)) as coming:
                for outcome in coming:
                    done[outcome.name] = outcome
                    shown.say(f"[{len(done)}/{len(models.names)}] {outcome.name}: {outcome.status}")
    except KeyboardInterrupt:
        is_interrupted = True
    except cluster.ClusterUnavailable as error:
        cluster_error = error
    why_not_run = str(cluster_error or "The batch was interrupted. Run it again to resume.")
    outcomes = [done.get(name) or Outcome(name, "not run", why_not_run) for name in models.names]
    _show(outcomes, settings)
    if cluster_error:
        print(f"\nError: {printable(str(cluster_error))}", file=sys.stderr)
    if settings.junit:
        with replacing_file(settings.junit) as stream:
            stream.write(as_junit(path.stem, outcomes).encode())
    if is_interrupted:
        return 130
    return 0 if all(outcome.is_good for outcome in outcomes) else 1


def _outcomes(
    jobs: list[Job], preload: list[str], settings: Settings, shown: Board
) -> Generator[Outcome]:
    if jobs and settings.scheduler:
        yield from cluster.run(jobs, settings.scheduler, settings.limits, shown.show)
    elif jobs:
        shown.show({"all": "Loading PyTorch"})
        forked = local.share_imports(jobs, preload)
        yield from local.run(jobs, settings.jobs, settings.limits, shown.show, forked)


def _show(outcomes: list[Outcome], settings: Settings) -> None:
    if settings.as_json:
        print(as_json(outcomes))
    elif not settings.quiet:
        print_table(["model", "outcome", "seconds", "file"], list(map(_row, outcomes)), numbers=[2])
        counts = Counter("unchanged" if o.unchanged else o.status for o in outcomes)
        print(", ".join(f"{count} {status}" for status, count in counts.items()), flush=True)
    for outcome in outcomes:
        if not outcome.is_good and outcome.status != "not run":
            print(f"\n{one_line(outcome.name)}: {printable(outcome.message)}", file=sys.stderr)


def _row(outcome: Outcome) -> list[str]:
    path = outcome.result["path"] if outcome.is_good and outcome.result else None
    seconds = "unchanged" if outcome.unchanged else f"{outcome.seconds:.1f}"
    return [outcome.name, outcome.status, seconds, os.path.relpath(path) if path else ""]
