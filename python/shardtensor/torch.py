"""A graph whose nodes are divided among ranks, for PyTorch and PyTorch Geometric."""

from typing import Any

import torch

from . import _native
from ._calls import Native, call, job_for, lend
from ._checks import count, ends
from ._jobs import kept, telling_others

__all__ = ["Graph", "lookup"]


def _lookup(job: _native.Job, native: Native, rows: torch.Tensor, ids: Any) -> torch.Tensor:
    with telling_others(job):
        ids = ids.to(rows.device) if torch.is_tensor(ids) else torch.tensor(ids, device=rows.device)
        # An empty list has become floats.
        (found,) = call(
            job, native, [rows, ids.reshape(-1) if ids.numel() else ids.long().flatten()]
        )
    return found.reshape(ids.shape + rows.shape[1:])


def lookup(rows: torch.Tensor, ids: Any, *, ranks: bool | None = None) -> torch.Tensor:
    """`all_rows[ids]`, where each rank has some of the rows, and its own ids. Differentiable."""
    return _lookup(job_for(rows, ranks), _native.lookup, rows, ids)


class Graph:
    """A rank owns some nodes, with all edges into them. The other sources of those are its halo.

    Args:
        edge_index: `[2, edges]` sources and destinations, in global ids. Each edge is given by one
            rank, whichever.
        num_nodes: The nodes of all ranks, which each then own an even range.
        owners: In place of that, a rank for each node, as `shardtensor.partition` gives them.
        ranks: False for a graph within this process.

    Attributes:
        edge_index: This rank's edges. Sources are rows of `with_halo`, and destinations are rows of
            its own nodes, which come first there.
        node_ids: The global id of each of its nodes.
        halo_ids: The same for its halo.
        edge_ids: The place of each of its edges among those that all ranks gave.
    """

    edge_index: torch.Tensor
    node_ids: torch.Tensor
    halo_ids: torch.Tensor
    edge_ids: torch.Tensor

    def __init__(
        self,
        edge_index: Any,
        num_nodes: int | None = None,
        *,
        owners: Any = None,
        ranks: bool | None = None,
    ) -> None:
        self._job = job_for(edge_index, ranks)
        with telling_others(self._job):
            if (num_nodes is None) == (owners is None):
                raise TypeError("a graph takes either num_nodes or owners")
            nodes = count("num_nodes", num_nodes) if owners is None else None
            arrays = ends(edge_index) + ([] if owners is None else [owners])
            lists, self._graph = _native.Graph.build(lend(self._job, arrays), nodes)
        self.edge_index, self.node_ids, self.halo_ids, self.edge_ids = map(torch.from_dlpack, lists)

    def with_halo(self, x: torch.Tensor) -> torch.Tensor:
        """A row for each of this rank's nodes, followed by those of its halo. Differentiable."""
        with telling_others(kept(self._job)):
            return call(self._job, self._graph.with_halo, [x])[0]

    def lookup(self, x: torch.Tensor, ids: Any) -> torch.Tensor:
        """The rows of any nodes by global id, where `x` has those of `node_ids`. Differentiable."""
        return _lookup(kept(self._job), self._graph.lookup, x, ids)
