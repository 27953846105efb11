"""One model of a zoo and its outcome, which can be written as JSON or JUnit XML."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from onnxport.pipeline.recipe import Recipe, Values
from onnxport.report.text import one_line, printable

FORMAT_VERSION = 1
GOOD = ("verified", "approximation", "unverified")


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    plugin: str
    with_plugins: list[str]
    options: dict[str, Any]
    sources: list[Path]
    """The zoo and recipe files that define it."""
    state: Path
    """The file that records a success, so that the next batch can skip the job."""

    @property
    def recipe(self) -> Recipe:
        layers = [Values(self.options, self.folder)]
        return Recipe(self.folder, self.plugin, self.with_plugins, layers)


@dataclass(frozen=True)
class Limits:
    seconds: float | None = None
    memory_bytes: float | None = None


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    """One of `GOOD`, or failed, crashed, timed out, out of memory, or not run."""
    message: str = ""
    seconds: float = 0.0
    result: dict[str, Any] | None = None
    unchanged: bool = False

    @property
    def is_good(self) -> bool:
        return self.status in GOOD


def as_json(outcomes: Sequence[Outcome]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "models": list(map(asdict, outcomes))}, indent=2)


def as_junit(suite_name: str, outcomes: Sequence[Outcome]) -> str:
    """Return JUnit XML, in which an unchanged model has passed and one not run is skipped."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=one_line(suite_name))
    for outcome in outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname=one_line(suite_name))
        case.attrib.update(name=one_line(outcome.name), time=str(outcome.seconds))
        if not outcome.is_good:
            tag = {"failed": "failure", "not run": "skipped"}.get(outcome.status, "error")
            words = printable(outcome.message)  # XML has no way to hold a control character
            fault = ElementTree.SubElement(case, tag, message=words.partition("\n")[0])
            fault.set("type", outcome.status)
            fault.text = words
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"*/{tag}"))))
    suite.attrib.update(tests=str(len(outcomes)), time=f"{sum(o.seconds for o in outcomes):.2f}")
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=False)
