"""benchmarks/paritybench.py, on a tiny corpus in ParityBench's layout."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "paritybench.py"

SOURCE = """
from _paritybench_helpers import _mock_config, _mock_layer
import socket, torch, an_absent_package
from an_absent_package.tools import Base
from torch import nn

an_undefined_name


class Plain(nn.Module, Base):
    def __init__(self, config, layer):
        super().__init__()
        self.layer = layer(config.width, 3)

    def forward(self, pair, gain):
        return {"sum": self.layer(pair[0]) + gain * self.layer(pair[1]), "batch": len(pair[0])}


class FrozenHeight(nn.Module):
    def forward(self, x):
        return x.sum(2) / int(x.shape[2])


class FrozenBranch(nn.Module):
    def forward(self, x):
        return x * 1.001 if x.min() < 0 else x * 1


class Noisy(nn.Module):
    def forward(self, x):
        return (x + 1000).mean((2, 3)) - 1000


class Untranslatable(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


class Random(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


class Crashes(nn.Module):
    def __init__(self):
        import os, signal
        os.kill(os.getpid(), signal.SIGKILL)


class Downloads(FrozenHeight):
    def __init__(self):
        super().__init__()
        socket.create_connection(("127.0.0.1", PORT))


TESTCASES = [
    (Plain,
     lambda: ([_mock_config(width=4), _mock_layer], {}),
     lambda: ([(torch.rand(4, 4, 4), torch.rand(4, 4, 4))], {"gain": 2}),
     True),
"""
ROW = "    ({}, lambda: ([], {{}}), lambda: ([torch.rand(4, 4, 4, 4)], {{}}), True),\n"
OTHERS = [
    "FrozenHeight",
    "FrozenBranch",
    "Noisy",
    "Untranslatable",
    "Random",
    "Crashes",
    "Downloads",
]


@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark forks.")
def test_the_verdicts_on_a_tiny_corpus(write):
    # onnxport takes long to give up on a module, so an earlier run is said to have tried these.
    earlier = {"onnxport": {"verdict": "Refused", "why": "an earlier run", "seconds": 1}}
    resumed = ("FrozenHeight", "FrozenBranch", "Noisy", "Untranslatable")
    saved = write("saved.jsonl", "".join(json.dumps([f"own:{n}", earlier]) + "\n" for n in resumed))
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = SOURCE.replace("PORT", str(server.getsockname()[1]))
        write("corpus/generated/test_own.py", source + "".join(map(ROW.format, OTHERS)) + "]\n")
        flags = ["--exporters", "torchscript", "onnxport", "--resume", saved, "-j", "2"]
        run = subprocess.run(
            [sys.executable, SCRIPT, "corpus", *flags], capture_output=True, text=True, timeout=300
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

    assert run.returncode == 0, run.stderr
    assert "| torchscript | 2 | 2 | 1 |\n| onnxport | 1 | 0 | 4 |" in run.stdout
    assert "onnxport: Refused: own:Noisy: an earlier run" in run.stdout
    results = dict(map(json.loads, saved.read_text().splitlines()))
    assert results["own:FrozenHeight"]["torchscript"]["why"].startswith("height=5: output 0 has")
    assert results["own:FrozenBranch"]["torchscript"]["why"].startswith("normal values: output 0")
    assert results["own:Noisy"]["torchscript"]["verdict"] == "Right"
    assert "random" in results["own:Random"]["left out"]
    assert "Killed" in results["own:Crashes"]["left out"]
    assert "may not use the network" in results["own:Downloads"]["left out"]
