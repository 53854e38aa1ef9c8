"""The jobs of this process: one for each device, with and without other ranks."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ._errors import Error
from ._native import Job

_jobs: dict[tuple[bool | None, int | None], Job] = {}
_starting = threading.Lock()
_is_forked = False


def get(ranks: bool | None, gpu: int | None) -> Job:
    """A running job. One that has failed, as it has on all ranks, is replaced."""
    if _is_forked:
        if ranks:
            raise Error("a forked process is no rank: pass ranks=False")
        ranks = False
    with _starting:
        job = _jobs.get((ranks, gpu))
        if job is None or not job.is_running():
            job = _jobs[ranks, gpu] = Job(ranks, gpu)
        return job


def rank() -> int:
    """The rank of this process, from 0. Like any first call, it waits for the others."""
    return get(None, None).rank


def size() -> int:
    """The number of ranks: 1 unless `mpirun` or `srun` started the process."""
    return get(None, None).size


@contextmanager
def telling_others(job: Job) -> Iterator[None]:
    """Around one call: if it fails before it reaches the other ranks, they fail too."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        with suppress(Error):
            job.refuse(f"{type(error).__name__}: {error}")
        raise


def _forget() -> None:
    global _is_forked, _starting
    _is_forked, _starting = True, threading.Lock()
    _jobs.clear()


@atexit.register
def _finish() -> None:
    # It comes before mpi4py finalizes MPI. A rank that still waits gets the error, and reports it.
    for job in _jobs.values():
        with suppress(Error):
            job.finish()


os.register_at_fork(after_in_child=_forget)
