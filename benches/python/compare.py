"""Times kNN of a cloud against itself, from an array to arrays, indexing included.

The status is 1 if the results differ, or if an aim is missed.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

shardtensor, spatial, kdtree = map(
    importlib.import_module, ["shardtensor", "scipy.spatial", "pykdtree.kdtree"]
)
K = 16


def in_rust(program: Path, folder: str) -> float:
    command = [
        str(program.resolve()),
        "knn",
        "in.npy",
        "-k",
        str(K),
        "-o",
        "out.safetensors",
        "--json",
    ]
    return json.loads(subprocess.check_output(command, cwd=folder))["seconds"]["search"]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", type=Path, required=True, help="the command, for the Rust call")
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    points = np.random.default_rng(0).random((options.points, 3), np.float32)
    # Each gives the distances.
    calls = {
        "shardtensor": lambda: shardtensor.knn(points, points, K)[1],
        "SciPy": lambda: spatial.KDTree(points, balanced_tree=False).query(points, K, workers=-1)[
            0
        ],
        "pykdtree": lambda: kdtree.KDTree(points).query(points, K)[0],
    }
    ours, *theirs = (call() for call in calls.values())
    agree = all(np.allclose(ours, other, rtol=1e-5, atol=0) for other in theirs)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "in.npy"), points)
        rivals: dict[str, Callable[[], float]] = {
            name: partial(timeit.timeit, call, number=1) for name, call in calls.items()
        }
        rivals["Rust"] = partial(in_rust, options.ours, folder)
        runs = [{name: rival() for name, rival in rivals.items()} for _ in range(options.rounds)]
    best = {name: min(run[name] for run in runs) for name in rivals}
    for name, seconds in best.items():
        print(f"{name:12} {seconds:.3f} s")
    speed = min(best["SciPy"], best["pykdtree"]) / best["shardtensor"]
    cost = best["shardtensor"] / best["Rust"]
    print(f"{speed:.2f} times as fast as the faster peer (aim 3); the distances agree: {agree}")
    print(f"{cost:.2f} of the Rust call's time (aim 1.1)")
    return agree and speed >= 3 and cost <= 1.1


if __name__ == "__main__":
    sys.exit(not main())
