import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import distributed
import numpy as np
import psutil
import pytest
import torch

from helpers import NET_LINE, Net, assert_matches, operators

DEFAULTS = """\
format: 1
defaults:
  plugin: generic
  options: {model: "net.py:Net", weights: best.pt, input: "images:1x3x32x32", static: true}
models:
"""
TROUBLE = """
import os, time
from pathlib import Path
from net import Net

def crashes(): os.abort()
def hangs(): time.sleep(600)
def swells(): return [bytearray(b"x") * 2**26 for _ in range(40)], time.sleep(600)
def shouts(): raise ValueError("<b>\\x1b[2J</b>")
def waits():
    if Path("wait").exists():
        Path("wait").rename(f"waiting.{os.getpid()}")
        time.sleep(600)
    return Net()
"""


def start(*arguments, **options):
    command = [sys.executable, "-m", "onnxport", "batch", *arguments]
    # A shell hands its background jobs an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def outcomes(process):
    out, err = process.communicate(timeout=240)
    assert "Traceback" not in err
    return {model["name"]: model for model in json.loads(out)["models"]}


def batch(*arguments):
    return outcomes(start("zoo.yaml", "--json", *arguments))


def waiting_job():
    deadline = time.monotonic() + 200
    while not (found := list(Path().glob("waiting.*"))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return psutil.Process(int(found[0].suffix[1:]))


def test_a_zoo_of_lists_patterns_and_recipes_skips_only_what_is_unchanged(cli, net, write):
    models = {name: Net() for name in ("a", "b")}
    Path("runs").mkdir()
    for name, model in models.items():
        torch.save(model.state_dict(), f"runs/{name}.pt")
    write("lib/wrapped.py", "from part import Net")
    write("lib/part.py", Path("net.py").read_text())
    write("recipes/saved.yaml", "options: {model: ../lib/wrapped.py:Net, opset: 12}")
    Path("samples").mkdir()
    np.save("samples/0.npy", np.ones((3, 32, 32)))
    entries = """\
  - {name: plain}
  - {name: sampled, options: {samples: samples}}
  - {name: tuned, options: {seed: 1}}
  - {name: lost}
  - {each: runs/*.pt, name: "{folder}/{stem}", options: {weights: "{path}"}}
  - recipes/*.yaml
"""
    write("zoo.yaml", DEFAULTS + entries)
    process = start("../zoo.yaml", "--jobs", "2", cwd="lib")
    out, err = process.communicate()
    assert (process.returncode, out.splitlines()[-1]) == (0, "7 verified"), err
    assert "../onnx/runs/a.onnx" in out and "[7/7]" in err
    for name, model in models.items():
        assert_matches(f"onnx/runs/{name}.onnx", model, torch.randn(1, 3, 32, 32))
    cli(f"{NET_LINE} --static")
    assert Path("onnx/plain.onnx").read_bytes() == Path("model.onnx").read_bytes()
    assert all(model["unchanged"] for model in batch().values())

    Path("best.pt").touch()
    torch.save(Net().state_dict(), "runs/b.pt")
    write("lib/part.py", Path("net.py").read_text().replace("relu", "tanh"))
    np.save("samples/1.npy", np.zeros((3, 32, 32)))
    Path("onnx/lost.onnx").unlink()
    write("zoo.yaml", DEFAULTS + entries.replace("seed: 1", "seed: 2"))
    again = {name for name, model in batch().items() if not model["unchanged"]}
    assert again == {"runs/b", "saved", "sampled", "lost", "tuned"}


def test_a_change_to_code_that_was_imported_before_the_fork_is_seen(net, write):
    write("zoo.yaml", f"preload: [net]\n{DEFAULTS}  - name: 1.10")
    for activation in ("relu", "sigmoid"):
        write("net.py", Path("net.py").read_text().replace("relu", activation))
        assert not batch()["1.10"]["unchanged"]
    assert "Sigmoid" in operators("onnx/1.10.onnx")


def test_each_kind_of_trouble_costs_one_model(net, write):
    write("trouble.py", TROUBLE)
    entries = [
        f"  - {{name: {n}, options: {{model: 'trouble.py:{n}'}}}}"
        for n in ("crashes", "swells", "shouts")
    ]
    entries += ["  - {name: absent, plugin: nothing}", '  - {name: "<good> & \\a"}']
    write("zoo.yaml", DEFAULTS + "\n".join(entries))
    Path("tmp").mkdir()
    line = ["zoo.yaml", "--json", "--memory", "1.5", "--junit", "junit.xml"]
    process = start(*line, env=os.environ | {"TMPDIR": str(Path("tmp").resolve())})
    found = outcomes(process)
    statuses = [model["status"] for model in found.values()]
    assert statuses == ["crashed", "out of memory", "failed", "failed", "verified"]
    assert "Building the model" in found["crashes"]["message"]
    assert process.returncode == 1
    assert not list(Path("tmp").glob("onnxport*"))
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["5", "2", "2"]
    assert suite[4].get("name") == "<good> & \\x07"
    assert "<b>\\x1b[2J</b>" in suite[2][0].text


def test_a_model_that_hangs_is_stopped(net, write):
    write("trouble.py", TROUBLE)
    write("zoo.yaml", DEFAULTS + "  - {name: slow, options: {model: 'trouble.py:hangs'}}")
    assert batch("--timeout", "1")["slow"]["status"] == "timed out"


def test_an_interrupted_batch_goes_on_where_it_stopped(net, write):
    write("trouble.py", TROUBLE)
    write("wait", "")
    entries = "  - {name: a}\n  - {name: b, options: {model: 'trouble.py:waits'}}\n  - {name: c}"
    write("zoo.yaml", DEFAULTS + entries)
    process = start("zoo.yaml", "--json")
    job = waiting_job()
    process.send_signal(signal.SIGINT)
    assert [model["status"] for model in outcomes(process).values()] == [
        "verified",
        "not run",
        "not run",
    ]
    assert process.returncode == 130 and not job.is_running()
    found = batch().values()
    assert [model["unchanged"] for model in found] == [True, False, False]
    assert {model["status"] for model in found} == {"verified"}


@pytest.mark.parametrize(
    ("entries", "says"),
    [
        ("  - name: a\n    options:\n      opst: 3", "zoo.yaml, line 8: There is no option opst"),
        ("  - {nme: a}", "Did you mean name"),
        ("  - {name: a}\n  - {name: a}", "line 7: Two models are named a"),
        ("  - {name: a, options: {output: x}}\n  - {name: b, options: {output: x}}", "overwrite"),
        ("  - {each: '*.ckpt'}", "Nothing matches"),
        ("  - {name: ../up}", "cannot be a name"),
        ("  - {name: /top}", "cannot be a name"),
        ("  - {name: {stem}, each: '*.pt'}", "quotes around braces"),
        ("  - {name: a}\n  - {name: b, options: {weights: x.pt, report: best.pt}}", "overwrite"),
        ("", "lists no models"),
    ],
)
def test_a_mistake_in_the_file_stops_the_batch_before_it_starts(cli, net, write, entries, says):
    write("zoo.yaml", DEFAULTS + entries)
    code, _, err = cli("batch zoo.yaml")
    assert code == 2 and says in err
    assert not Path("onnx").exists()


def test_a_killed_scheduler_is_named_and_finished_models_are_kept(net, write, dask):
    write("trouble.py", TROUBLE)
    write("wait", "")
    write("zoo.yaml", DEFAULTS + "  - {name: a}")
    scheduler, address = dask.scheduler()
    dask.start("worker", address, "--nthreads", "1", "--no-nanny")
    line = ["zoo.yaml", "--json", "--scheduler", address, "--junit", "junit.xml"]
    assert outcomes(start(*line))["a"]["status"] == "verified"
    entries = "  - {name: a}\n  - {name: b}\n  - {name: c, options: {model: 'trouble.py:waits'}}"
    write("zoo.yaml", DEFAULTS + entries)
    process = start(*line)
    waiting_job()
    while "b: verified" not in (progress := process.stderr.readline()):
        assert progress
    scheduler.kill()
    out, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert err.strip().startswith(f"Error: Lost the Dask scheduler at {address}")
    assert len(err.strip().splitlines()) == 2
    assert [model["status"] for model in json.loads(out)["models"]] == [
        *["verified"] * 2,
        "not run",
    ]
    assert ElementTree.parse("junit.xml").find("testsuite").get("skipped") == "1"
    assert [model["unchanged"] for model in batch().values()] == [True, True, False]


def test_a_cluster_finishes_the_zoo_though_a_worker_is_killed(net, write, monkeypatch):
    # The workers have this on their path, as after an import of setuptools, and the batch has not.
    write("_vendor/copy-1.dist-info/METADATA", "Name: copy\nVersion: 1")
    monkeypatch.syspath_prepend(Path("_vendor").absolute())
    write("trouble.py", TROUBLE)
    write("wait", "")
    write(
        "zoo.yaml", DEFAULTS + "  - {name: a, options: {model: 'trouble.py:waits'}}\n  - {name: b}"
    )
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        process = start("zoo.yaml", "--json", "--scheduler", cluster.scheduler_address)
        job = waiting_job()
        job.parent().kill()
        assert [model["status"] for model in outcomes(process).values()] == ["verified"] * 2
    assert not job.is_running() or job.status() == psutil.STATUS_ZOMBIE
    assert_matches("onnx/a.onnx", net, torch.randn(1, 3, 32, 32))
    assert all(model["unchanged"] for model in batch().values())
