from contextlib import ExitStack, nullcontext

import pytest

from onnxport.pipeline import runs
from onnxport.runtimes.targets.target_process import starting


@pytest.fixture(scope="module")
def started():
    """Gives each target's process by name. Starting one takes longer than most tests do."""
    with ExitStack() as stack:
        processes = {}

        def started(name):
            if name not in processes:
                (processes[name],) = stack.enter_context(starting([name], threads=1))
            return processes[name]

        yield started


@pytest.fixture
def shared_targets(started, monkeypatch):
    monkeypatch.setattr(runs, "starting", lambda names: nullcontext(list(map(started, names))))
