"""A call into a job, with the caller's arrays."""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _arrays, _jobs
from ._native import Job


class Arguments(NamedTuple):
    """What every native call takes first."""

    job: Job
    inputs: list[object]
    tracked: bool
    thread: int


Native = Callable[[Arguments], Any]


def job_for(array: Any, ranks: bool | None) -> Job:
    """The job on the device of an array."""
    try:
        return _jobs.get(ranks, _arrays.gpu_of(array))
    except (TypeError, ValueError) as error:
        _jobs.refuse(_jobs.get(ranks, None), error)
        raise


def _thread() -> int:
    """What tells the caller's thread from the others on every rank. PyTorch's own have no name."""
    name = threading.current_thread().name
    return zlib.crc32(b"MainThread" if name.startswith("Dummy-") else name.encode())


def lend(job: Job, arrays: Sequence[Any], tracked: bool = False) -> Arguments:
    gpus = {_arrays.gpu_of(array) for array in arrays}
    if gpus - {job.gpu}:
        names = sorted("cpu" if gpu is None else f"cuda:{gpu}" for gpu in gpus | {job.gpu})
        raise ValueError(f"the arrays must be on one device, not on {' and '.join(names)}")
    capsules = [_arrays.to_capsule(array, job.stream) for array in arrays]
    return Arguments(job, capsules, tracked, _thread())


def needs_gradient(array: Any) -> bool:
    return _arrays.is_tensor(array) and array.requires_grad


def call(job: Job, native: Native, arrays: Sequence[Any], kept: Sequence[Any] = ()) -> list[Any]:
    """Runs `native` on `arrays`. Those and the ones that it has `kept` get gradients."""
    everything = [*arrays, *kept]
    if any(map(needs_gradient, everything)) and sys.modules["torch"].is_grad_enabled():
        from ._autograd import Call

        return list(Call.apply(job, native, len(arrays), *everything))
    like = next(filter(_arrays.is_tensor, everything), arrays[0])
    return _arrays.from_dlpack(native(lend(job, arrays))[0], like)
