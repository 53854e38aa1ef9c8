"""The jobs of this process: one for each device, with and without other ranks."""

import atexit
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ._errors import Error
from ._native import Job

_jobs: dict[tuple[bool | None, int | None], Job] = {}
_starting: dict[tuple[bool | None, int | None], threading.Lock] = {}
_is_forked = False


def get(ranks: bool | None, gpu: int | None) -> Job:
    """A running job. One that has failed, as it has on all ranks, is replaced."""
    if _is_forked or multiprocessing.parent_process() is not None:
        if ranks:
            raise Error("a worker process is no rank: pass ranks=False")
        ranks = False
    with _starting.setdefault((ranks, gpu), threading.Lock()):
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


def kept(job: Job) -> Job:
    """The job of an index or a graph."""
    if not job.is_running():
        raise Error("an earlier error or Ctrl-C has ended this index or graph: make it again")
    return job


def refuse(job: Job, error: Exception) -> None:
    """Takes the place of a call that this rank cannot make."""
    with suppress(Error):
        job.refuse(f"{type(error).__name__}: {error}")


@contextmanager
def telling_others(job: Job) -> Iterator[None]:
    """Around one call: if it fails before it reaches the other ranks, they fail too."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        refuse(job, error)
        raise


def _forget() -> None:
    global _is_forked
    _is_forked = True
    _starting.clear()
    _jobs.clear()


@atexit.register
def _finish() -> None:
    # It comes before mpi4py finalizes MPI. A rank that still waits gets the error, and reports it.
    # After an uncaught exception the others may be waiting elsewhere, until this process ends.
    has_raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for job in _jobs.values():
        with suppress(Error):
            job.finish(2 if has_raised else None)


os.register_at_fork(after_in_child=_forget)
