"""Runs jobs on a Dask cluster, whose workers see the same files and have the same packages."""

from __future__ import annotations

from collections.abc import Generator, Sequence

from onnxport.batch import local
from onnxport.batch.job import Job, Limits, Outcome
from onnxport.errors import InputError, brief
from onnxport.version import __version__

_PATIENCE_SECONDS = 20


def run(
    jobs: Sequence[Job], address: str, limits: Limits, progress: local.Progress
) -> Generator[Outcome]:
    """The scheduler gives the jobs of a worker that dies to another."""
    try:
        import distributed
    except ImportError as error:
        raise InputError(
            "--scheduler needs Dask.", "In the onnxport checkout, run: pip install '.[dask]'"
        ) from error
    try:
        client = distributed.Client(address, timeout=_PATIENCE_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {brief(error, 120)}",
            "Give the address that `dask scheduler` printed, like tcp://HOST:8786.",
        ) from error
    with client:
        names = {
            client.submit(_work, job, limits, __version__, pure=False): job.name for job in jobs
        }
        while names:
            state = "On the cluster" if client.nthreads() else "Waiting for a worker to join"
            progress({f"{len(names)} left": state})
            try:
                distributed.wait(list(names), timeout=1, return_when="FIRST_COMPLETED")
            except TimeoutError:
                continue
            for future in [future for future in names if future.done()]:
                name = names.pop(future)
                try:
                    yield future.result()
                except Exception as error:
                    yield Outcome(name, "crashed", f"On the cluster: {brief(error)}")


def _work(job: Job, limits: Limits, version: str) -> Outcome:
    """On a worker, which has threads and so cannot be forked."""
    if version != __version__:
        return Outcome(job.name, "failed", f"A worker has onnxport {__version__}, not {version}.")
    if not job.folder.is_dir():
        return Outcome(
            job.name, "failed", f"A worker cannot see {job.folder}. Share it at that path."
        )
    (outcome,) = local.run([job], 1, limits, lambda _: None, forked=False)
    return outcome
