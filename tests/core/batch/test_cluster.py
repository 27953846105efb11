import time
from pathlib import Path

import pytest

from onnxport.batch import cluster
from onnxport.batch.job import Job, Limits


def run(address, progress):
    job = Job("a", Path.cwd(), "generic", [], {}, [], Path("state.json"))
    return list(cluster.run([job], address, Limits(), progress))


def test_the_wait_for_a_worker_ends(dask, monkeypatch):
    monkeypatch.setattr(cluster, "NO_WORKER_SECONDS", 1)
    _, address = dask.scheduler()
    steps = []
    with pytest.raises(cluster.ClusterUnavailable, match=f"no worker.*\n.*dask worker {address}"):
        run(address, steps.append)
    assert steps[0] == {"1 left": "Waiting for a worker to join"}


def test_the_wait_for_a_frozen_scheduler_ends(dask, monkeypatch):
    scheduler, address = dask.scheduler()

    def freeze(steps):
        monkeypatch.setattr(cluster, "REPLY_SECONDS", 1)
        scheduler.suspend()

    started = time.monotonic()
    with pytest.raises(cluster.ClusterUnavailable, match="Lost the Dask scheduler"):
        run(address, freeze)
    assert time.monotonic() - started < 30
