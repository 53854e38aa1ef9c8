"""Signed distance, sampling and partitions."""

from typing import Any

from . import _checks, _native
from ._arrays import from_dlpack
from ._calls import call, job_for, lend
from ._jobs import telling_others


def signed_distance(
    points: Any, vertices: Any, faces: Any, *, ranks: bool | None = None
) -> tuple[Any, Any, Any]:
    """From `[rows, 3]` points to a triangle mesh: `(distance, closest, face)`.

    The distance is negative inside. It and the closest point are differentiable under PyTorch.
    Each rank passes its own part of the mesh, and `faces` counts the vertices of all ranks.
    """
    job = job_for(points, ranks)
    with telling_others(job):
        distance, closest, face = call(job, _native.signed_distance, [points, vertices, faces])
    return distance, closest, face


def farthest_points(
    points: Any,
    count: int,
    *,
    first: int | None = None,
    batch: Any = None,
    ranks: bool | None = None,
) -> Any:
    """The indices of `count` points, each the farthest from all before it. All ranks get them all.

    It starts at point `first`, or else at the first finite one. With `batch`, the cloud of each
    point, the result has a row for each cloud.
    """
    job = job_for(points, ranks)
    with telling_others(job):
        count, first = _checks.count("count", count), _checks.maybe_count("first", first)
        arrays = [points] if batch is None else [points, batch]
        return from_dlpack(_native.farthest_points(lend(job, arrays), count, first)[0], points)[0]


def partition(
    points: Any = None,
    parts: int | None = None,
    *,
    edge_index: Any = None,
    num_nodes: int | None = None,
    ranks: bool | None = None,
) -> Any:
    """A part, from 0, for each point or node. By default there are as many parts as ranks.

    `points` are cut into even parts by bisection, and a rank gets the parts of its own rows.
    A graph, given by a `[2, edges]` `edge_index` and `num_nodes`, is cut by METIS, and a rank gets
    the parts of an even range of the nodes. For that, one rank gathers the graph.
    """
    like = edge_index if points is None else points
    job = job_for(like, ranks)
    with telling_others(job):
        parts = _checks.maybe_count("parts", parts)
        if points is not None and edge_index is None and num_nodes is None:
            owners, _ = _native.bisect(lend(job, [points]), parts)
        elif points is None and edge_index is not None:
            nodes = _checks.count("num_nodes", num_nodes)
            owners, _ = _native.metis(lend(job, _checks.ends(edge_index)), nodes, parts)
        else:
            raise TypeError("partition takes either points, or edge_index and num_nodes")
    return from_dlpack(owners, like)[0]
