"""Prints the tables of docs/benchmarks/search.md. Start it through `run`."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

POINTS = 1_000_000
# The bytes of a million f32 points and of their 16 neighbors each.
DATA = POINTS * (12 + 16 * 12)
TREES = ["kiddo", "pykdtree", "nanoflann", "scipy"]
# A ball of this radius holds about 32 of a million uniform points.
RADIUS = "0.0197"
MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def generate(name: str) -> Any:
    random = np.random.default_rng(0)
    uniform = random.random((POINTS, 3), dtype=np.float32)
    if name == "morton":
        cells = (uniform * 1024).astype(np.int64)
        code = sum((cells[:, i % 3] >> (i // 3) & 1) << i for i in range(30))
        return uniform[np.argsort(code)]
    if name == "lidar":
        path = Path(os.environ["SHARDTENSOR_TEST_DATA"], "data/scans/autzen_trim.laz")
        scan = importlib.import_module("laspy").read(path).xyz
        scan -= scan.mean(axis=0)
        tiles = [scan + np.ptp(scan, axis=0) * [i % 4, i // 4, 0] for i in range(10)]
        return np.concatenate(tiles)[:POINTS].astype(np.float32)
    return {
        "shuffled": uniform,
        "f64": uniform.astype(np.float64),
        "equal": np.ones_like(uniform),
        "duplicated": uniform[random.integers(0, 1000, POINTS)],
        "line": uniform[:, :1] * np.array([1, 2, 3], np.float32),
        "64-d": random.standard_normal((50_000, 64), dtype=np.float32),
    }[name]


def row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def file(self, name: str) -> str:
        path = Path(self.options.work, f"{name}.npy")
        if not path.exists():
            np.save(path, np.ascontiguousarray(generate(name)))
        return str(path)

    def best(self, command: list[str], runs: int) -> Any:
        threads = str(self.options.threads)
        names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"]
        env = os.environ | MPI | dict.fromkeys(names, threads)
        reports = [json.loads(subprocess.check_output(command, env=env)) for _ in range(runs)]
        return min(reports, key=lambda report: report["seconds"])

    def ours(self, *arguments: str) -> Any:
        threads = ["--ranks", "1", "--threads", str(self.options.threads)]
        return self.best([self.options.ours, *arguments, *threads], self.options.runs)

    def under_mpi(self, ranks: int, *arguments: str) -> Any:
        binding = ["--bind-to", "core"] if ranks <= 2 else ["--oversubscribe"]
        launcher = [self.options.mpirun, "-n", str(ranks), *binding]
        return self.best([*launcher, self.options.ours, *arguments, "--threads", "1"], 1)

    def beside(self, cloud: str, job: str, size: str, peers: list[str], title: str) -> float:
        """Prints a row of seconds, and returns the speedup over the fastest peer."""
        path = self.file(cloud)
        times: list[float] = []
        for peer in peers:
            command = [sys.executable, str(Path(__file__).with_name("peer.py")), peer]
            command += [path, job, size, str(self.options.threads)]
            if peer == "kiddo":
                command = [self.options.kiddo, path, "f64" if cloud == "f64" else "f32", job, size]
            first = self.best(command, 1)["seconds"]
            # Only a peer that may be the fastest is worth more runs.
            close = self.options.runs > 1 and first < 1.3 * min(times, default=first)
            again = self.best(command, self.options.runs - 1)["seconds"] if close else first
            times.append(min(first, again))
        ours = self.ours(path, "-k" if job == "knn" else "--radius", size)["seconds"]
        row(title, ours, *times, min(times) / ours)
        return float(min(times) / ours)

    def peers(self) -> None:
        table("input", "shardtensor", *TREES, "speedup")
        clouds = ["shuffled", "morton", "lidar"]
        if "SHARDTENSOR_TEST_DATA" not in os.environ:
            print("skipped: lidar, which needs SHARDTENSOR_TEST_DATA", file=sys.stderr)
            clouds.pop()
        speedups = [self.beside(cloud, "knn", "16", TREES, cloud) for cloud in clouds]
        print(f"\ngeometric mean: {statistics.geometric_mean(speedups):.2f}")

    def sizes(self) -> None:
        table("shuffled", "shardtensor", "kiddo", "speedup")
        for k in ["1", "64", "256"]:
            self.beside("shuffled", "knn", k, ["kiddo"], f"k = {k}")
        self.beside("f64", "knn", "16", ["kiddo"], "k = 16, f64")

    def radius(self) -> None:
        table("radius", "shardtensor", "kiddo", "scipy", "speedup")
        for cloud in ["shuffled", "morton"]:
            self.beside(cloud, "radius", RADIUS, ["kiddo", "scipy"], cloud)

    def dimensions(self) -> None:
        table("input", "shardtensor", "faiss", "speedup")
        self.beside("64-d", "knn", "16", ["faiss"], "50,000 x 64")

    def degenerate(self) -> None:
        table("input", "seconds", "against shuffled", "peak memory against input and output")
        clouds = ["shuffled", "equal", "duplicated", "line"]
        reports = [self.ours(self.file(cloud)) for cloud in clouds]
        for cloud, report in zip(clouds, reports, strict=True):
            ratio = report["seconds"] / reports[0]["seconds"]
            row(cloud, report["seconds"], ratio, report["peak"][0] / DATA)

    def scaling(self) -> None:
        table("input", "method", "2 ranks", "two half-size jobs", "scaling", "1 rank", "speedup")
        common = [str(POINTS), "--repeat", "2"]
        for cloud, flags in [("bisected", ["--bisected"]), ("shuffled", [])]:
            ways = [["--independent"], ["--method", "routed"], ["--method", "ring"]]
            jobs = [(1, common), *((2, [*common, *flags, *way]) for way in ways)]
            # They take turns, as a shared machine changes its speed.
            rounds = [[self.under_mpi(n, *job)["seconds"] for n, job in jobs] for _ in range(5)]
            alone, halves, *times = map(min, zip(*rounds, strict=True))
            for method, both in zip(["routed", "ring"], times, strict=True):
                row(cloud, method, both, halves, f"{halves / both:.0%}", alone, alone / both)

    def large(self) -> None:
        table("points", "ranks", "seconds", "peak MB of a rank")
        for points in [POINTS, 10 * POINTS]:
            report = self.ours(str(points))
            row(f"{points:,}", 1, report["seconds"], report["peak"][0] // 10**6)
        for method in ["routed", "ring"]:
            report = self.under_mpi(4, str(10 * POINTS), "--method", method)
            peak = max(report["peak"]) // 10**6
            row(f"{10 * POINTS:,}", f"4, {method}", report["seconds"], peak)

    def traffic(self) -> None:
        table("ranks", "ring", "routed, shuffled", "routed, bisected")
        for ranks in [2, 4, 8, 16, 32, 64]:
            cells = []
            for flags in [["ring"], ["routed"], ["routed", "--bisected"]]:
                command = [self.options.ours, "--ranks", str(ranks), "--method", *flags]
                sent = self.best(command, 1)["bytes"]
                cells.append(f"{statistics.mean(sent) / 1e6:.2f} ({sum(sent) / DATA:.3f})")
            row(ranks, *cells)


def main() -> None:
    tables = ["peers", "sizes", "radius", "dimensions", "degenerate", "scaling", "large", "traffic"]
    parser = argparse.ArgumentParser(prog="benches/search/run", description=__doc__)
    parser.add_argument("tables", nargs="*", default=tables, help=f"any of {', '.join(tables)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="report the best of so many")
    parser.add_argument("--mpirun", default="mpirun", help="the launcher of Open MPI")
    for name in ["--work", "--ours", "--kiddo"]:
        parser.add_argument(name, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"there is no table {', '.join(sorted(unknown))}")
    for name in options.tables:
        getattr(Bench(options), name)()


if __name__ == "__main__":
    main()
