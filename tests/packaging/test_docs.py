"""Runs the manual's `sh` and `python` blocks, and holds its list of public names to the code."""

import re
from pathlib import Path

import pytest
import torch

import onnxport
from helpers import NET_LINE

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "line", [line for page in sorted(DOCS.glob("*.md")) for line in blocks(page.name, "sh")]
)
def test_the_commands_work(cli, net, line):
    Path("mine.py").write_text(blocks("plugins.md", "python")[0])
    if " verify " in line:
        cli(f"{NET_LINE} -o net.onnx")
    code, out, _ = cli(line.removeprefix("onnxport"))
    assert (code, out.split()[0]) == (0, "Verified")


def test_the_python_example_works(net):
    exec(blocks("usage.md", "python")[0], {"model": net, "example": torch.rand(1, 3, 32, 32)})
    assert Path("net.onnx").exists()


def test_every_public_name_is_listed_and_importable():
    listed = (DOCS / "plugins.md").read_text().partition("## The public API")[2].partition("##")[0]
    assert set(re.findall(r"`(\w+)`", listed)) - {"onnxport"} == set(onnxport.__all__)
    assert all(hasattr(onnxport, name) for name in onnxport.__all__)
