"""Times a Python peer on a cloud against itself: peer.py NAME FILE.npy knn K|radius R THREADS."""

import importlib
import json
import sys
import time
from typing import Any

import numpy as np

MODULES = {
    "scipy": "scipy.spatial",
    "pykdtree": "pykdtree.kdtree",
    "nanoflann": "pynanoflann",
    "faiss": "faiss",
}


def search(name: str, peer: Any, points: Any, job: str, size: str, threads: int) -> Any:
    if job == "radius":
        return peer.cKDTree(points).query_ball_point(points, float(size), workers=threads)
    k = int(size)
    if name == "scipy":
        return peer.cKDTree(points).query(points, k, workers=threads)
    if name == "pykdtree":
        return peer.KDTree(points).query(points, k)
    if name == "nanoflann":
        tree = peer.KDTree(n_neighbors=k)
        tree.fit(points)
        return tree.kneighbors(points, n_jobs=threads)
    index = peer.IndexFlatL2(points.shape[1])
    index.add(points)
    return index.search(points, k)


def main() -> None:
    name, path, job, size, threads = sys.argv[1:]
    peer, points = importlib.import_module(MODULES[name]), np.load(path)
    start = time.perf_counter()
    result = search(name, peer, points, job, size, int(threads))
    print(json.dumps({"seconds": time.perf_counter() - start, "results": len(result)}))


if __name__ == "__main__":
    main()
