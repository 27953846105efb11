"""Compares two files of verdicts, and lists each case that got worse or better.

usage: verdicts.py BEFORE.tsv AFTER.tsv

The operator, census and ParityBench benchmarks write such a file with `--verdicts`, and
benchmarks/verdicts/ has the current ones. It exits with 1 if a case got worse.
"""

from __future__ import annotations

import argparse
import csv
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

GOOD = ("right", "verified")
WRONG = ("verified and wrong", "wrong, and called done")


class Verdict(NamedTuple):
    verdict: str
    exporter: str = ""
    nodes: int = 0

    def __str__(self) -> str:
        made = f" ({self.exporter}, {self.nodes} nodes)" if self.exporter else ""
        return self.verdict + made

    @property
    def rank(self) -> tuple[bool, bool, bool, int]:
        """Lower is better. dynamo counts as worse, since it takes several times as long."""
        verdict = self.verdict.lower()
        if verdict in GOOD:
            return False, False, self.exporter == "dynamo", self.nodes
        return verdict in WRONG, True, False, 0


def of_outcome(outcome: Mapping) -> Verdict:
    return Verdict(outcome["verdict"], outcome.get("exporter", ""), outcome.get("nodes", 0))


def of_batch_model(model: Mapping) -> Verdict:
    """The verdict on one model of `onnxport batch --json`, with its parts taken together."""
    if model["status"] != "verified":
        return Verdict(model["status"])
    parts = list(model["result"]["parts"].values()) or [model["result"]]
    exporter = min(part["exporter"] for part in parts)
    return Verdict("verified", exporter, sum(part["nodes_after"] for part in parts))


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verdicts", type=Path, metavar="FILE", help="for verdicts.py to compare")


def write(path: Path | None, verdicts: Mapping[str, Verdict]) -> None:
    if path:
        with path.open("w", newline="") as file:
            rows = [(name, *verdict) for name, verdict in sorted(verdicts.items())]
            csv.writer(file, "excel-tab", lineterminator="\n").writerows(rows)


def read(path: Path) -> dict[str, Verdict]:
    rows = csv.reader(path.read_text().splitlines(), "excel-tab")
    return {name: Verdict(verdict, exporter, int(nodes)) for name, verdict, exporter, nodes in rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs=2, type=Path, metavar="FILE")
    before, after = map(read, parser.parse_args().files)
    shared = [name for name in before if name in after]
    worse = [name for name in shared if after[name].rank > before[name].rank]
    better = [name for name in shared if after[name].rank < before[name].rank]
    for word, names in (("better", better), ("worse", worse)):
        for name in names:
            print(f"{word}: {name}: {before[name]} -> {after[name]}")
    print(f"{len(shared)} cases in both files: {len(better)} better, {len(worse)} worse.")
    return bool(worse)


if __name__ == "__main__":
    sys.exit(main())
