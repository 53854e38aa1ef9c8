"""Exact neighbor search, signed distance and partitions, for NumPy and PyTorch.

Under `mpirun` or `srun` every process makes the same calls with its own rows, which follow those of
the rank before it, and indices count the rows of all ranks. `ranks=False` keeps a call in its
process. `ranks=True` refuses a launcher, such as `torchrun`, whose processes cannot be joined.
"""

from ._errors import Error, FileError, InvalidError
from ._files import read
from ._geometry import farthest_points, partition, signed_distance
from ._jobs import rank, size
from ._search import SearchIndex, knn, radius

__all__ = [
    "Error",
    "FileError",
    "InvalidError",
    "SearchIndex",
    "farthest_points",
    "knn",
    "partition",
    "radius",
    "rank",
    "read",
    "signed_distance",
    "size",
]
