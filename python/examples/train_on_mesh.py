"""Trains PyTorch Geometric layers on a mesh that is divided among the processes of `mpirun`.

    mpirun -n 3 python -m mpi4py train_on_mesh.py [--mesh wing.vtu --field pressure]

It needs torch, torch_geometric and mpi4py. The losses are the same on any number of processes.
"""

import argparse

import numpy as np
import shardtensor
import torch
from mpi4py import MPI
from numpy.typing import NDArray
from shardtensor.torch import Graph, lookup
from torch_geometric.nn import SAGEConv


class Network(torch.nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(map(SAGEConv, widths, widths[1:]))

    def forward(self, x: torch.Tensor, graph: Graph) -> torch.Tensor:
        for depth, layer in enumerate(self.layers):
            x = x.tanh() if depth else x
            # To the layer it is a bipartite graph, from the rank's nodes and halo to its nodes.
            x = layer((graph.with_halo(x), x), graph.edge_index)
        return x


def torus(side: int) -> tuple[NDArray, NDArray, NDArray]:
    """This rank's points, edges and values, of a mesh of quadrilaterals."""
    ids = np.array_split(np.arange(side**2), shardtensor.size())[shardtensor.rank()]
    row, column = np.divmod(ids, side)
    u, v = 2 * np.pi * row / side, 2 * np.pi * column / side
    points = np.stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)], 1)
    steps = [(1, 0), (-1, 0), (0, 1), (0, -1)]
    sources = [(row + down) % side * side + (column + right) % side for down, right in steps]
    return points, np.stack([np.concatenate(sources), np.tile(ids, 4)]), np.sin(u) * (1 + np.sin(v))


def total(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over ranks, in place. `torch.distributed.all_reduce` would do as well."""
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())
    return tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", help="a mesh file; a torus by default")
    parser.add_argument("--field", default="pressure", help="the point field to learn")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if path := options.mesh:
        points, edges = shardtensor.read(path), shardtensor.read(path, kind="edges")
        values = shardtensor.read(path, options.field)
    else:
        points, edges, values = torus(40)

    graph = Graph(edges, owners=shardtensor.partition(points))
    x, y = (lookup(torch.tensor(rows).float(), graph.node_ids) for rows in (points, values))
    y = y[:, None] if y.ndim == 1 else y
    count = total(torch.tensor([y.numel()]))

    torch.manual_seed(0)
    network = Network(x.shape[1], 32, 32, y.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for step in range(options.steps):
        optimizer.zero_grad()
        # This rank's term of the mean over all nodes.
        loss = (network(x, graph) - y).square().sum() / count
        loss.backward()
        for parameter in network.parameters():
            if parameter.grad is not None:
                total(parameter.grad)
        optimizer.step()
        mean = total(loss.detach()).item()
        if shardtensor.rank() == 0:
            print(f"step {step}: loss {mean:.8g}")


if __name__ == "__main__":
    main()
