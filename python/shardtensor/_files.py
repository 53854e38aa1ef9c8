"""A rank's rows of a file."""

import warnings
from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from . import _jobs, _native
from ._calls import lend
from ._checks import maybe_count


def read(
    path: str | PathLike[str],
    field: str | None = None,
    *,
    kind: Literal["points", "edges", "cells", "triangles"] = "points",
    columns: Sequence[str | int] | None = None,
    num_nodes: int | None = None,
    ranks: bool | None = None,
) -> NDArray[Any]:
    """This rank's rows of a cloud, a mesh or a graph, in the file's order and precision.

    What had to be assumed or left out comes as a warning.

    Args:
        field: The name of values or of an array, in place of the coordinates or the edges.
        kind: `points`; `edges`, as `[2, edges]`; a field of the `cells`; or a surface's
            `triangles`, as `[triangles, 3]`.
        columns: In delimited text, those of the coordinates or the ends: names, or numbers from 1.
        num_nodes: For an edge list whose ids count from 0 among so many nodes.
        ranks: False for the whole file.
    """
    job = _jobs.get(ranks, None)
    with _jobs.telling_others(job):
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list, such as ['x', 'y', 'z'], not {columns!r}")
        names = None if columns is None else [str(column) for column in columns]
        nodes = maybe_count("num_nodes", num_nodes)
        (rows,), notes = _native.read(lend(job, []), path, field, kind, names, nodes)
    for note in notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return numpy.from_dlpack(rows)
