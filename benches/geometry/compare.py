"""Times signed distance and farthest point sampling beside their peers, indexing included.

The status is 1 if the results differ, or if an aim is missed.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

igl, open3d, fpsample, safetensors = map(
    importlib.import_module, ["igl", "open3d", "fpsample", "safetensors.numpy"]
)
# It gives its seconds and its result.
Rival = Callable[[], tuple[float, Any]]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def race(rivals: dict[str, Rival], rounds: int) -> dict[str, tuple[float, Any]]:
    """Each rival's best. They take turns, as a shared machine changes its speed."""
    runs = [{name: rival() for name, rival in rivals.items()} for _ in range(rounds)]
    return {name: min((run[name] for run in runs), key=lambda run: run[0]) for name in rivals}


def ours(program: Path, folder: Path, arguments: str, stage: str, field: str) -> tuple[float, Any]:
    command = [str(program.resolve()), *arguments.split(), "-o", "out.safetensors", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=folder))
    return report["seconds"][stage], safetensors.load_file(folder / "out.safetensors")[field]


def by_open3d(vertices: Any, faces: Any, points: Any) -> Any:
    scene = open3d.t.geometry.RaycastingScene()
    scene.add_triangles(vertices.astype(np.float32), faces.astype(np.uint32))
    return scene.compute_signed_distance(points.astype(np.float32)).numpy()


def distances(options: argparse.Namespace, folder: Path) -> bool:
    surface = open3d.io.read_triangle_mesh(str(options.mesh)).remove_duplicated_vertices()
    while len(surface.triangles) <= 100_000:
        surface = surface.subdivide_midpoint()
    vertices, faces = np.asarray(surface.vertices), np.asarray(surface.triangles, np.int64)
    with (folder / "mesh.obj").open("w") as file:
        np.savetxt(file, vertices, "v %.17g %.17g %.17g")
        np.savetxt(file, faces + 1, "f %d %d %d")
    low, high = vertices.min(0), vertices.max(0)
    points = low + (high - low) * np.random.default_rng(0).uniform(-0.1, 1.1, (options.points, 3))
    np.save(folder / "at.npy", points)

    fast = igl.SIGNED_DISTANCE_TYPE_FAST_WINDING_NUMBER
    run = partial(ours, options.ours, folder, stage="search", field="distance")
    rivals: dict[str, Rival] = {
        "shardtensor": partial(run, "sdf mesh.obj --at at.npy"),
        "shardtensor, 2 ranks": partial(run, "sdf mesh.obj --at at.npy --ranks 2"),
        "libigl": partial(timed, lambda: igl.signed_distance(points, vertices, faces, fast)),
        "Open3D": partial(timed, lambda: by_open3d(vertices, faces, points)),
    }
    results = race(rivals, options.rounds)
    own, (theirs, (signed, _, closest, _)) = results["shardtensor"], results["libigl"]
    print(f"signed distance of {len(points):,} points from {len(faces):,} faces")
    for name, (seconds, _) in results.items():
        print(f"  {name}: {seconds:.3f} s")
    # libigl scales a distance by its winding number, so its closest points tell the exact one.
    error = np.abs(np.abs(own[1]) - np.linalg.norm(points - closest, axis=1)).max()
    flips = np.count_nonzero((own[1] < 0) != (signed < 0))
    print(f"  {theirs / own[0]:.2f} times libigl (aim 2), within {error:.0e}, {flips} signs differ")
    return bool(theirs >= 2 * own[0] and error < 1e-9 and flips < len(points) / 10_000)


def samples(options: argparse.Namespace, folder: Path) -> bool:
    points = np.random.default_rng(1).random((options.points, 3), np.float32)
    np.save(folder / "cloud.npy", points)
    count, run = (
        options.samples,
        partial(ours, options.ours, folder, stage="sample", field="indices"),
    )
    rivals: dict[str, Rival] = {
        "shardtensor": partial(run, f"sample cloud.npy -n {count}"),
        "shardtensor, 2 ranks": partial(run, f"sample cloud.npy -n {count} --ranks 2"),
        "fpsample, kdtree": partial(
            timed, lambda: fpsample.bucket_fps_kdtree_sampling(points, count, start_idx=0)
        ),
    }
    for height in [7, 8, 9, 10, 11]:
        call = partial(fpsample.bucket_fps_kdline_sampling, points, count, height, start_idx=0)
        rivals[f"fpsample, kdline of height {height}"] = partial(timed, call)
    results = race(rivals, options.rounds)
    print(f"{count:,} farthest points of {len(points):,}")
    for name, (seconds, _) in results.items():
        print(f"  {name}: {seconds:.3f} s")
    own, theirs = results["shardtensor"], min(results[name][0] for name in rivals if "fps" in name)
    # Only its plain method starts at the point that it is told.
    is_same = np.array_equal(own[1][:300], fpsample.fps_sampling(points, 300, start_idx=0))
    print(f"  {theirs / own[0]:.2f} times fpsample (aim 1), the first 300 alike: {is_same}")
    return bool(theirs >= own[0] and is_same)


def main() -> int:
    parser = argparse.ArgumentParser(prog="benches/geometry/run", description=__doc__)
    parser.add_argument("mesh", type=Path, help="an STL file, which is subdivided")
    parser.add_argument("--ours", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [job(options, Path(folder)) for job in [distances, samples]]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
