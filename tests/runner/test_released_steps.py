"""Format 1 of a file's steps and of `parts.json` keeps working.

The files in `tests/core/released/steps` were written by the first release that had steps, so never
make them again with newer code. `answers.json` has what its runner answered, and `settings.json`
the settings that it wrote for each kind of step.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import onnxport_runner
from onnxport_runner.steps import KINDS

RELEASED = Path(__file__).parents[1] / "core/released/steps"
ANSWERS = json.loads((RELEASED / "answers.json").read_text())
TEXT = "Zürich is far away"


@pytest.mark.parametrize(
    ("name", "source"), [("pixels.onnx", RELEASED / "cat.png"), ("text.onnx", TEXT)]
)
def test_a_classifier_gives_the_same_answer(name, source, cli):
    answer = onnxport_runner.load(RELEASED / name)(source)
    assert answer.keys() >= ANSWERS[name].keys()
    assert answer["top"] == [pytest.approx(entry, abs=1e-5) for entry in ANSWERS[name]["top"]]
    assert "verified, by its own record" in cli(f"inspect {RELEASED / name}")[1]


def test_a_folder_of_parts_generates_the_same_text():
    answer = onnxport_runner.load(RELEASED / "parts", max_new_tokens=np.int64(6))(TEXT)
    assert answer.items() >= ANSWERS["parts"].items()


def test_every_kind_of_step_takes_its_old_settings_and_needs_no_others():
    for kind, old in json.loads((RELEASED / "settings.json").read_text()).items():
        fields = dataclasses.fields(KINDS[kind])
        defaults = {field.name: (field.default, field.default_factory) for field in fields}
        needed = {name for name, both in defaults.items() if both == (dataclasses.MISSING,) * 2}
        assert needed <= set(old) <= set(defaults), kind
