"""Arguments that are not arrays of values."""

import operator
from typing import Any

import numpy


def count(name: str, value: Any) -> int:
    """A whole number that is not negative."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 0 <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must be a count, not {value}")
    return operator.index(value)


def maybe_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def ends(edge_index: Any) -> list[Any]:
    """The sources and the destinations."""
    edges = edge_index if hasattr(edge_index, "__dlpack__") else numpy.asarray(edge_index)
    if len(edges.shape) != 2 or edges.shape[0] != 2:
        raise ValueError(f"edge_index must have the shape [2, edges], not {list(edges.shape)}")
    return [edges[0], edges[1]]
