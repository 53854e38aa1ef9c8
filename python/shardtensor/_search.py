"""Exact neighbor search."""

from collections.abc import Sequence
from typing import Any, Literal

from . import _native
from ._calls import call, job_for, lend, needs_gradient
from ._checks import count, maybe_count
from ._jobs import kept, telling_others

Method = Literal["auto", "ring", "routed"]


def _options(
    exclude_self: bool, max_neighbors: int | None, periodic: Sequence[float] | None, method: Method
) -> dict[str, Any]:
    return {
        "exclude_self": bool(exclude_self),
        "max_neighbors": maybe_count("max_neighbors", max_neighbors),
        "periodic": None if periodic is None else [float(period) for period in periodic],
        "method": str(method),
    }


def _search(
    job: _native.Job,
    points: Any,
    queries: Any,
    batches: tuple[Any, Any] | None,
    goal: int | float,
    options: dict[str, Any],
) -> list[Any]:
    if batches is not None and not (isinstance(batches, tuple | list) and len(batches) == 2):
        raise TypeError("batches must be a pair: the ids of the points, and of the queries")
    arrays = [points, queries, *(batches or ())]
    return call(job, lambda lent: _native.search(lent, goal, options, queries is points), arrays)


def knn(
    points: Any,
    queries: Any,
    k: int,
    *,
    exclude_self: bool = False,
    batches: tuple[Any, Any] | None = None,
    periodic: Sequence[float] | None = None,
    method: Method = "auto",
    ranks: bool | None = None,
) -> tuple[Any, Any]:
    """The `k` nearest points of each query, as `(indices, distances)` of shape `[queries, k]`.

    Neighbors ascend by distance, and then by index. Distances are differentiable under PyTorch.

    Args:
        points: `[rows, dim]` floats.
        queries: `[rows, dim]`, of the same dtype and on the same device.
        exclude_self: Query `i` leaves out point `i`.
        batches: The cloud of each point, and of each query. A query searches only its own.
        periodic: The period of each axis, which is `math.inf` for an open one.
        method: How ranks share the work. The result does not depend on it.
        ranks: False for a search within this process.
    """
    job = job_for(points, ranks)
    with telling_others(job):
        options = _options(exclude_self, None, periodic, method)
        indices, distances = _search(job, points, queries, batches, count("k", k), options)
    return indices, distances


def radius(
    points: Any,
    queries: Any,
    r: float,
    *,
    max_neighbors: int | None = None,
    exclude_self: bool = False,
    batches: tuple[Any, Any] | None = None,
    periodic: Sequence[float] | None = None,
    method: Method = "auto",
    ranks: bool | None = None,
) -> tuple[Any, Any, Any]:
    """The points within `r` of each query, inclusive, as `(offsets, indices, distances)`.

    The neighbors of this rank's query `i` are the entries `offsets[i]:offsets[i + 1]`, from the
    nearest. `max_neighbors` keeps so many of them. The other keywords are those of `knn`.
    """
    job = job_for(points, ranks)
    with telling_others(job):
        options = _options(exclude_self, max_neighbors, periodic, method)
        offsets, indices, distances = _search(job, points, queries, batches, float(r), options)
    return offsets, indices, distances


class SearchIndex:
    """A copy of points, indexed once for many searches.

    `batch` is the cloud of each point. The other keywords are those of `radius`.
    """

    def __init__(
        self,
        points: Any,
        *,
        max_neighbors: int | None = None,
        exclude_self: bool = False,
        batch: Any = None,
        periodic: Sequence[float] | None = None,
        method: Method = "auto",
        ranks: bool | None = None,
    ) -> None:
        self._job = job_for(points, ranks)
        self._tracked = [points.clone()] if needs_gradient(points) else []
        with telling_others(self._job):
            arrays = [points] if batch is None else [points, batch]
            options = _options(exclude_self, max_neighbors, periodic, method)
            self._index = _native.SearchIndex(lend(self._job, arrays, bool(self._tracked)), options)

    def _search(self, queries: Any, batch: Any, goal: int | float) -> list[Any]:
        arrays = [queries] if batch is None else [queries, batch]
        return call(self._job, lambda lent: self._index.search(lent, goal), arrays, self._tracked)

    def knn(self, queries: Any, k: int, *, batch: Any = None) -> tuple[Any, Any]:
        """See `shardtensor.knn`. `batch` is the cloud of each query."""
        with telling_others(kept(self._job)):
            indices, distances = self._search(queries, batch, count("k", k))
        return indices, distances

    def radius(self, queries: Any, r: float, *, batch: Any = None) -> tuple[Any, Any, Any]:
        """See `shardtensor.radius`. `batch` is the cloud of each query."""
        with telling_others(kept(self._job)):
            offsets, indices, distances = self._search(queries, batch, float(r))
        return offsets, indices, distances
