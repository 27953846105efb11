"""Runs jobs on a Dask cluster, whose workers see the same files and have the same packages."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TYPE_CHECKING

from onnxport.batch import local
from onnxport.batch.job import Job, Limits, Outcome
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.version import __version__

if TYPE_CHECKING:
    from distributed import Client, Future

REPLY_SECONDS = 30.0
"""How long the scheduler may take to answer any one request."""
NO_WORKER_SECONDS = 600.0
"""How long a cluster may be without workers. One that scales on demand needs minutes."""
_CLOSE_SECONDS = 5
_AGAIN = "then run the batch again. Finished models are kept."


class ClusterUnavailable(OnnxportError):
    """The cluster can run no more jobs. The outcomes that arrived before are still valid."""


def run(
    jobs: Sequence[Job], address: str, limits: Limits, progress: local.Progress
) -> Generator[Outcome]:
    """Yield each outcome as it arrives. If a worker dies, the scheduler moves its job."""
    client = _connect(address)
    try:
        yield from _outcomes(client, address, jobs, limits, progress)
    except (OSError, CancelledError) as error:  # timeouts and closed connections are OSErrors
        raise ClusterUnavailable(
            f"Lost the Dask scheduler at {address}: it has stopped, or no longer answers.",
            f"Restart it or drop --scheduler, {_AGAIN}",
        ) from error
    finally:
        with suppress(OSError):
            client.close(timeout=_CLOSE_SECONDS)


def _connect(address: str) -> Client:
    try:
        import distributed
    except ImportError as error:
        raise InputError(
            "--scheduler needs Dask.", "In the onnxport checkout, run: pip install '.[dask]'"
        ) from error
    try:
        return distributed.Client(address, timeout=REPLY_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {brief(error, 120)}",
            "Give the address that `dask scheduler` printed, like tcp://HOST:8786.",
        ) from error


def _outcomes(
    client: Client, address: str, jobs: Sequence[Job], limits: Limits, progress: local.Progress
) -> Generator[Outcome]:
    pending = {job.name: client.submit(_work, job, limits, __version__, pure=False) for job in jobs}
    last_worker_seen = time.monotonic()
    while pending:
        if has_workers := _has_workers(client):
            last_worker_seen = time.monotonic()
        elif time.monotonic() - last_worker_seen > NO_WORKER_SECONDS:
            raise ClusterUnavailable(
                f"The Dask cluster has had no worker for {NO_WORKER_SECONDS:g} seconds.",
                f"Start one with `dask worker {address} --nthreads 1`, {_AGAIN}",
            )
        step = "On the cluster" if has_workers else "Waiting for a worker to join"
        progress({f"{len(pending)} left": step})
        time.sleep(0.25)
        for name in [name for name, future in pending.items() if future.done()]:
            yield _outcome(client, name, pending.pop(name))


def _has_workers(client: Client) -> bool:
    """Ask the scheduler whether it has workers. Raise OSError if it does not answer."""
    if client.status != "running" or (scheduler := client.scheduler) is None:
        raise ConnectionError(f"The client is {client.status}.")
    return bool(client.sync(scheduler.ncores, callback_timeout=REPLY_SECONDS))


def _outcome(client: Client, name: str, future: Future[Outcome]) -> Outcome:
    try:
        return future.result(timeout=REPLY_SECONDS)
    except Exception as error:
        # Losing the scheduler cancels every future. That is not the job's fault, and this raises.
        _has_workers(client)
        return Outcome(name, "crashed", f"On the cluster: {brief(error)}")


def _work(job: Job, limits: Limits, version: str) -> Outcome:
    """Run a job on a Dask worker. That has threads, so the job's process is not forked."""
    if version != __version__:
        return Outcome(job.name, "failed", f"A worker has onnxport {__version__}, not {version}.")
    if not job.folder.is_dir():
        return Outcome(
            job.name, "failed", f"A worker cannot see {job.folder}. Share it at that path."
        )
    (outcome,) = local.run([job], 1, limits, lambda _: None, forked=False)
    return outcome
