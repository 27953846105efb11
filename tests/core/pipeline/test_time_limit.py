import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from helpers import NET_LINE, assert_matches

# The pattern backtracks for ever inside C code, which no signal handler of Python can interrupt
# once the signals are blocked.
HANGS = """
import os, re, signal
from pathlib import Path
from onnxport import hookimpl

@hookimpl
def build_model():
    Path("pid").write_text(str(os.getpid()))
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    re.match("(a*)*b", "a" * 99)

@hookimpl
def make_dummy_inputs(): ...
"""


def test_a_run_that_hangs_in_native_code_is_stopped_and_leaves_nothing(write):
    write("hangs.py", HANGS)
    write("model.onnx", "old")
    Path("tmp").mkdir()
    line = "run --plugin hangs.py --timeout 25 --report r.json"
    done = subprocess.run(
        [sys.executable, "-m", "onnxport", *line.split()],
        env=os.environ | {"TMPDIR": str(Path("tmp").resolve())},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "passed --timeout 25 at this step: Building the model" in done.stderr
    assert "--timeout 25" in json.loads(Path("r.json").read_text())["failure"]["message"]
    assert Path("model.onnx").read_text() == "old"
    assert not list(Path("tmp").glob("onnxport*"))
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.parametrize(("more", "code"), [("", 0), ("--arg classes=7", 2)])
def test_a_run_within_its_limit_ends_as_it_would_without_one(cli, net, more, code):
    limited = cli(f"{NET_LINE} -q --timeout 600 {more}")
    if code == 0:
        assert_matches("model.onnx", net, torch.randn(3, 3, 32, 32))
    written = list(map(Path.read_bytes, Path().glob("*.onnx")))
    plain = cli(f"{NET_LINE} -q {more}")
    assert limited == plain and limited[0] == code
    assert written == list(map(Path.read_bytes, Path().glob("*.onnx")))


def test_a_run_that_dies_while_a_cure_is_tested_keeps_its_error(cli, write):
    write(
        "dies.py",
        """
        import os, torch
        from onnxport import Input, hookimpl

        class FindsNothing(torch.nn.Module):
            def forward(self, x):
                return x + 1, x[x > 1e9]

        @hookimpl
        def build_model(options):
            return os._exit(3) if options.outputs else FindsNothing()

        @hookimpl
        def make_dummy_inputs():
            return Input((2, 4))
        """,
    )
    code, _, output = cli("run --plugin dies.py -q --timeout 600")
    assert code == 1
    assert "empty on every probe" in output and "Testing a possible cure" in output
