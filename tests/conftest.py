import ctypes
import gc
import os
import platform
import textwrap
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from hypothesis import settings

from onnxport.optimizing.process import shared_process

pytest.register_assert_rewrite("helpers", "traps.judging")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# As on the command line: scanning the objects of every framework for garbage takes long.
gc.set_threshold(100_000, 50, 100)

# The folders and files under tests/core that `scripts/test --quick` runs.
QUICK = (
    *("_support", "comparing", "graph/test_store.py", "host", "runtimes", "test_released.py"),
    *("_torch/test_boundary.py", "building/test_syntax.py", "building/test_weights.py"),
    *("cli/test_cli.py", "cli/test_flags.py", "pipeline/test_export.py"),
    *("exporting/test_rewrites.py", "probing/test_prober.py"),
    *("probing/test_sizes.py", "probing/test_values.py", "probing/test_value_ranges.py"),
)

BYTES_PER_WORKER = 3_500_000_000
GROWTH_WORTH_COLLECTING_BYTES = 250_000_000
SETTLED_BYTES = pytest.StashKey[int]()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Start a worker for each core, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().total
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return max(1, min(cores, memory // BYTES_PER_WORKER))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    core = Path(__file__).parent / "core"
    for item in items:
        if any(item.path.is_relative_to(core / name) for name in QUICK):
            item.add_marker(pytest.mark.quick)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Give memory back after a test, if the worker has grown since it last did.

    Python's collector counts objects and not bytes, and after a fork it takes every object for old.
    So models in reference cycles would pile up, and each fork would get slower with them.
    """
    process, stash = psutil.Process(), item.session.stash
    settled = stash.setdefault(SETTLED_BYTES, process.memory_info().rss)
    result = yield
    limit = settled + GROWTH_WORTH_COLLECTING_BYTES
    # Trimming is quick and often enough, whereas a collection takes most of a second.
    if process.memory_info().rss > limit and trimmed_bytes(process) > limit:
        gc.collect()
        stash[SETTLED_BYTES] = trimmed_bytes(process)
    return result


def trimmed_bytes(process):
    """Hand glibc's freed blocks back to the system, and return the resident size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return process.memory_info().rss


@pytest.fixture(scope="session", autouse=True)
def one_optimizer_process():
    """Share one among all exports, since starting it takes longer than most tests do."""
    # A fork would keep a copy of the worker's memory for the rest of the session.
    with shared_process() as process, patch.object(process, "_may_fork", lambda: False):
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    # Imported here, since the process that only hands out the tests has no use for it.
    import torch

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process, and gives its exit code, stdout and stderr."""
    from onnxport.cli.main import main

    def cli(line, *more):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), *map(str, more)])
        return stopped.value.code, *capfd.readouterr()

    return cli


@pytest.fixture
def net(write):
    """net.py with a small classifier, and its weights in best.pt."""
    import torch

    from helpers import NET_SOURCE, Net

    write("net.py", NET_SOURCE)
    model = Net().eval()
    torch.save(model.state_dict(), "best.pt")
    return model


@pytest.fixture
def crash_runtime(monkeypatch):
    """Makes the runtime's process die of a real signal as it loads a file that `is_fatal`."""
    from onnxport.runtimes import child

    def crash_runtime(is_fatal):
        load = child.ChildSession._load

        def crashing_load(session):
            with monkeypatch.context() as patch:
                if isinstance(session._model, Path) and is_fatal(session._model):
                    patch.setattr(child, "partial", lambda *_: os.abort)
                load(session)

        monkeypatch.setattr(child.ChildSession, "_load", crashing_load)

    return crash_runtime
