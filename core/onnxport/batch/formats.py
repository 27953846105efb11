"""A batch's outcomes as JSON and as JUnit XML."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree import ElementTree

from onnxport.batch.job import Outcome
from onnxport.report.text import one_line, printable

FORMAT_VERSION = 1


def as_json(outcomes: Sequence[Outcome]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "models": list(map(asdict, outcomes))}, indent=2)


def as_junit(suite_name: str, outcomes: Sequence[Outcome]) -> str:
    """A model that is unchanged has passed. One that was not run is skipped."""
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
