import gc
import os
import textwrap
from pathlib import Path

import pytest
import torch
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
    *("exporting/test_rewrites.py", "exporting/test_strategies.py"),
    *("probing/test_sizes.py", "probing/test_trace_analysis.py", "probing/test_value_ranges.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    core = Path(__file__).parent / "core"
    for item in items:
        if any(item.path.is_relative_to(core / name) for name in QUICK):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def one_optimizer_process():
    """Starting it for each export would take longer than most tests do."""
    with shared_process():
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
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
