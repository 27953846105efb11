import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import Lambda, Net, assert_matches, export, operators
from onnxport.optimizing import passes
from onnxport.optimizing.process import shared_process


@pytest.fixture
def fresh_optimizer(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with shared_process() as process:
        process.stop()
        yield
        process.stop()


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("raises", "failed (RuntimeError: no)"),
        ("kills", "crashed"),
        ("bloats", "much larger"),
        ("freezes", "froze the axis batch"),
        ("changes", "changed the results"),
    ],
)
def test_a_bad_pass_is_dropped_and_the_others_still_run(fresh_optimizer, monkeypatch, name, says):
    monkeypatch.setattr(passes, "PASSES", {name: f"bad_passes:{name}", **passes.PASSES})
    model = Net()
    result = export(model, exporter="dynamo", opset=18)
    (notice,) = result.notices
    assert name in notice and says in notice
    assert "BatchNormalization" not in operators("model.onnx")
    assert_matches("model.onnx", model, torch.randn(3, 3, 16, 16))


def test_constants_are_folded():
    result = export(Lambda(lambda x: x * torch.arange(x.shape[3]).float().exp()))
    assert operators("model.onnx") == ["Mul"]
    assert result.nodes_before > result.nodes_after == 1


def test_before_torch_is_imported_the_process_is_a_fork_that_ends_with_the_run():
    code = """
import psutil
from onnxport._support.children import can_fork
from onnxport.optimizing.process import shared_process, start_early

with shared_process() as process:
    start_early(process)
    (child,) = psutil.Process().children()
    assert (child.cmdline() == psutil.Process().cmdline()) == can_fork()
assert not (can_fork() and child.is_running())
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_process_is_kept_between_runs_and_replaced_if_it_died():
    code = """
import psutil
from onnxport.optimizing.process import shared_process

def child():
    with shared_process() as process:
        process.start().result(60)
    (only,) = psutil.Process().children()
    return only

first = child()
assert child() == first
first.kill()
psutil.wait_procs([first])
assert child() != first
"""
    subprocess.run([sys.executable, "-c", code], check=True)
