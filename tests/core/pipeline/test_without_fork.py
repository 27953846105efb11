"""The paths that macOS and Windows take."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import NET_LINE, assert_matches

WITHOUT_FORK = "import os; del os.fork; from onnxport.cli.process import console; console()"


def run_without_fork(line):
    command = [sys.executable, "-c", WITHOUT_FORK, *line.split()]
    environment = os.environ | {"ONNXPORT_NO_FORK": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("more", ["", "--precision fp16"])
def test_an_export_gives_the_same_bytes(cli, net, more):
    done = run_without_fork(f"{NET_LINE} {more} -o spawned.onnx")
    assert done.returncode == 0, done.stderr
    assert cli(f"{NET_LINE} {more}")[0] == 0
    assert Path("spawned.onnx").read_bytes() == Path("model.onnx").read_bytes()


def test_a_batch_survives_a_crash(net, write):
    write("crash.py", "import os\nos.abort()")
    write(
        "zoo.yaml",
        """
        defaults: {plugin: generic, options: {weights: best.pt, input: "1x3x8x8"}}
        models:
          - {name: bad, options: {model: "crash.py:Net"}}
          - {name: good, options: {model: "net.py:Net"}}
        """,
    )
    models = json.loads(run_without_fork("batch zoo.yaml --json").stdout)["models"]
    assert [model["status"] for model in models] == ["crashed", "verified"]
    assert_matches("onnx/good.onnx", net, torch.randn(2, 3, 8, 8))
