"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "btl", "self,vader"]


def run(arguments, ranks=None, cwd=None, **variables):
    launcher = [*MPIRUN, "-n", str(ranks)] if ranks else []
    variables = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1", **variables}
    return subprocess.run(
        [*launcher, *map(str, arguments)],
        env=os.environ | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=200,
    )


def script(source, ranks=None, succeeds=True, **variables):
    """Runs it in processes of its own, and gives all that they print."""
    source = "import numpy as np, shardtensor as st\nfrom support import *\n" + textwrap.dedent(
        source
    )
    done = run([sys.executable, "-c", source], ranks, **variables)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def cloud(rows, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).random((rows, 3)).astype(dtype)


def all_distances(points, queries):
    return np.sqrt(((queries[:, None] - points[None]) ** 2).sum(-1))


def assert_nearest(found, table, k):
    order = np.argsort(table, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(found[0], order)
    np.testing.assert_allclose(found[1], np.take_along_axis(table, order, 1), rtol=1e-6)


def assert_within(found, table, r, most=None):
    offsets, indices, distances = map(np.asarray, found)
    lists = [np.argsort(row, kind="stable")[: (row <= r).sum()][:most] for row in table]
    assert offsets.tolist() == np.cumsum([0, *map(len, lists)]).tolist()
    assert indices.tolist() == [index for found in lists for index in found]
    np.testing.assert_allclose(
        distances,
        [row[i] for row, found in zip(table, lists, strict=True) for i in found],
        rtol=1e-6,
    )


def cube():
    """From -1 to 1, with its faces outward."""
    vertices = np.array([[x, y, z] for x in (-1.0, 1) for y in (-1, 1) for z in (-1, 1)])
    quads = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
    return vertices, np.array([face for a, b, c, d in quads for face in ([a, b, c], [a, c, d])])


def to_cube(points):
    outside = abs(points) - 1
    return np.linalg.norm(np.maximum(outside, 0), axis=1) + np.minimum(outside.max(1), 0)
