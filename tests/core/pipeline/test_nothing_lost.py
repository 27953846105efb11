"""Whatever stops a run, its path holds the old model or the new one, whole."""

import errno
import itertools
import logging
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import onnxport
from helpers import NET_LINE, Net, assert_matches, export
from onnxport._support import context
from onnxport.cli.main import main
from onnxport.graph import packing
from onnxport.optimizing import passes, process

LINE = f"{NET_LINE} --arg classes=200 --static -o out/net.onnx"
STAGES = (
    "Loading",
    "Building",
    "Running",
    "Probing",
    "Looking",
    "Exporting",
    "Optimizing",
    "Verifying",
    "Writing",
)
WRITES = ("half the data", "the data", "half the model", "the model")


@pytest.fixture
def models(net, cli, monkeypatch):
    """The old model is at the path, with a data file. The checkpoint holds a new one."""
    monkeypatch.setattr(packing, "SINGLE_FILE_LIMIT", 1000)
    monkeypatch.setattr(passes, "PASSES", dict(list(passes.PASSES.items())[:1]))
    monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp").resolve()))
    Path("tmp").mkdir()
    old, new = Net(200), Net(200)
    torch.save(old.state_dict(), "best.pt")
    assert cli(LINE)[0] == 0
    torch.save(new.state_dict(), "best.pt")
    return old, new


def started(line, prepare):
    """The command line in a forked process, which spares the imports."""
    process.import_passes()
    if pid := os.fork():
        return pid
    code = 99
    try:
        torch.set_num_threads(1)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        sys.stderr = os.fdopen(2, "w", buffering=1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        prepare()
        main(line.split())
    except SystemExit as stopped:
        code = stopped.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def ended(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert "Traceback" not in Path("stderr").read_text()
    return code


def at(moment, act):
    """Has `act` called at a stage, or at a point in the writing of the two files."""
    copy, replace, moments = shutil.copyfileobj, Path.replace, iter(WRITES)

    def copying(source, target, length):
        target.write(source.read(100))
        target.flush()
        if next(moments) == moment:
            act()
        copy(source, target, length)

    def replacing(source, target):
        replace(source, target)
        if next(moments) == moment:
            act()

    shutil.copyfileobj, Path.replace = copying, replacing
    context.progress = lambda step: act() if step.startswith(moment) else None


def assert_holds(model, is_tidy=True):
    assert_matches("out/net.onnx", model, torch.randn(1, 3, 32, 32))
    if is_tidy:
        assert sorted(path.suffix for path in Path("out").iterdir()) == [".data", ".onnx"]
        assert not list(Path("tmp").glob("onnxport*"))


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name
)
def test_a_signal_at_each_stage(models, number):
    is_fatal = number == signal.SIGKILL
    for moment in (*STAGES, *WRITES):
        code = ended(started(LINE, lambda m=moment: at(m, lambda: os.kill(os.getpid(), number))))
        assert code == (-number if is_fatal else 128 + number), moment
        assert_holds(models[moment == "the model"], is_tidy=not is_fatal)


def test_a_copy_of_the_old_model_keeps_its_data(models, cli):
    shutil.copy("out/net.onnx", "out/before.onnx")
    assert cli(LINE)[0] == 0
    assert_holds(models[1], is_tidy=False)
    assert_matches("out/before.onnx", models[0], torch.randn(1, 3, 32, 32))


def fill_up():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("moment", ["half the data", "half the model"])
def test_a_disk_that_fills_up_at_the_destination(models, moment):
    assert ended(started(LINE, lambda: at(moment, fill_up))) == 2
    assert "No space left on device.\nFree some space" in Path("stderr").read_text()
    assert_holds(models[0])


@pytest.mark.parametrize("size", [700, 4000])
def test_no_room_for_temporary_files(models, size):
    assert (
        ended(
            started(f"{LINE} -q", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
        )
        == 2
    )
    assert "TMPDIR" in Path("stderr").read_text()
    assert_holds(models[0])


def test_a_read_only_folder(models):
    def lose_rights():
        os.chdir(folder)
        if os.geteuid() == 0:  # root may write anywhere
            os.seteuid(65534)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # which any user can reach
        shutil.copytree("out", f"{folder}/out")
        Path(folder).chmod(0o755)
        Path(folder, "out").chmod(0o555)
        assert ended(started(LINE, lose_rights)) == 2
        assert Path(folder, "out/net.onnx").read_bytes() == Path("out/net.onnx").read_bytes()
    assert "Cannot write out/net.onnx: Permission denied" in Path("stderr").read_text()


def test_no_clobber_also_guards_the_rejected_file(cli, net):
    Path("old.onnx").write_text("precious")
    code, _, error = cli(NET_LINE, "--no-clobber", "--keep-failed", "old.onnx")
    assert (code, Path("old.onnx").read_text()) == (2, "precious")
    assert "old.onnx" in error


@pytest.mark.parametrize("more", ["", "--no-clobber"])
def test_two_runs_to_one_path(models, more):
    """The first has written its data, and stalls until the second is about to write too."""

    def stall():
        Path("stalled").touch()
        wait_for("writing")
        time.sleep(1)

    def follow():
        wait_for("stalled")
        Path("writing").touch()

    def wait_for(name):
        for tries in itertools.count():
            if Path(name).exists() or tries > 2000:
                return
            time.sleep(0.03)

    torch.save((other := Net(200)).state_dict(), "other.pt")
    shutil.rmtree("out")
    second = started(f"{LINE} --weights other.pt {more}", lambda: at("Writing", follow))
    first = started(f"{LINE} {more}", lambda: at("the data", stall))
    assert (ended(first), ended(second)) == (0, 2 if more else 0)
    assert_holds(models[1] if more else other)


@pytest.mark.parametrize("flag", ["-o", "--report", "--keep-failed", "--save-recipe"])
@pytest.mark.parametrize("source", ["best.pt", "net.py", "samples/0.npy", "args.json"])
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_output_that_is_an_input_through_a_link(cli, net, write, flag, source, link):
    write("args.json", "{}")
    Path("samples").mkdir()
    np.save("samples/0.npy", np.ones((3, 32, 32)))
    before = Path(source).read_bytes()
    link(Path("alias"), source)
    code, _, err = cli(f"{NET_LINE} --samples samples --args-file args.json {flag} alias")
    assert code == 2 and "would overwrite" in err
    assert Path(source).read_bytes() == before


RUDE = """
import logging, os, random, sys, warnings
import numpy, torch
logging.basicConfig(level=logging.DEBUG, force=True)
logging.getLogger("caller").disabled = True
warnings.simplefilter("ignore")
sys.path.append("elsewhere")
os.chdir("/")
random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
torch.set_grad_enabled(False)
"""


@contextmanager
def unchanged_surroundings():
    def state():
        loggers = [
            (x.level, list(x.handlers), x.disabled) for x in map(logging.getLogger, ("", "caller"))
        ]
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        modes = torch.is_grad_enabled(), torch.get_num_threads(), signal.getsignal(signal.SIGTERM)
        return loggers, generators, modes, list(sys.path), Path.cwd(), list(warnings.filters)

    before = state()
    yield
    assert state() == before


def test_the_api_leaves_the_caller_as_it_was_and_can_be_called_again(net, write):
    write("net.py", RUDE + Path("net.py").read_text())
    given = {"model": "net.py:Net", "weights": "best.pt", "input": "1x3x8x8"}
    for more in ({}, {"precision": "fp16"}, {"exporter": "dynamo"}):
        with unchanged_surroundings():
            onnxport.run("generic", **given, **more)
        assert_matches("model.onnx", net, torch.randn(2, 3, 8, 8), tolerance=1e-2)
    with unchanged_surroundings(), pytest.raises(onnxport.InputError):
        onnxport.run("generic", **given, arg="classes=7")


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_caller_may_be_in_any_mode(mode):
    model = Net()
    with mode():
        export(model)
    assert_matches("model.onnx", model, torch.randn(3, 3, 16, 16))
