"""Times a step of each job beside PyTorch at its best, and prints a table.

The status is 1 if a job has no figure on either side, or if it misses its aim.
"""

import argparse
import json
import subprocess
import sys
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

JOBS = ["meshgraphnet", "unet", "transolver", "attention", "neighbors"]
PEER = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("peer.py"))]
TUNED = ["env", "MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=16000000000"]
TRAINED = JOBS[:3]
# How many times as fast as PyTorch a job should be at full size, by device and dtype.
AIMS = {
    ("cpu", "f32"): dict(zip(JOBS, [1.5, 1.1, 1.5, 1.3, 2.5], strict=True)),
    ("cpu", "mixed"): dict.fromkeys(TRAINED, 1.0),
    ("cuda", "f32"): {"meshgraphnet": 1.5},
    ("cuda", "bf16"): {"meshgraphnet": 1.5, "unet": 1.0, "transolver": 1.3, "attention": 1.0},
}
# The rows, inputs and outputs of the linear layers in which the jobs spend their time.
LAYERS = [(118_160, 128, 128), (20_000, 256, 256), (20_000, 256, 512), (160_000, 32, 64)]

Commands = dict[str, list[str]]


class Report(NamedTuple):
    seconds: float
    memory: float


def pytorch(job: str, options: argparse.Namespace) -> Commands:
    """The ways to run a job in PyTorch, of which any may be the fastest or the smallest."""
    ways = {"eager": PEER}
    if job == "unet":
        ways["channels-last"] = [*PEER, "--channels-last"]
    if options.compiled and job in TRAINED:
        ways |= {f"{way}, compiled": [*command, "--compiled"] for way, command in ways.items()}
    if options.device == "cpu":
        ways |= {f"{way}, tuned malloc": [*TUNED, *command] for way, command in ways.items()}
    elif job == "neighbors":
        ways = {search: [*PEER, "--search", search] for search in ["cupy", "cdist"]}
    return ways


def measure(title: str, command: list[str], limit: float | None) -> Report | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=True)
        return Report(**json.loads(done.stdout))
    except subprocess.TimeoutExpired:
        print(f"{title}: no result within {limit} s", file=sys.stderr)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2] or f"status {error.returncode}"
        print(f"{title}: {cause}", file=sys.stderr)
    return None


def race(
    task: list[str], dtype: str, rivals: Commands, options: argparse.Namespace
) -> dict[str, Report]:
    """Each rival's best. They take turns, as a shared machine changes its speed."""
    flags = [*task, *(["--mixed"] if dtype == "mixed" else ["--dtype", dtype])]
    flags += ["--size", options.size, "--device", options.device, "--steps", str(options.steps)]
    best: dict[str, Report] = {}
    for _ in range(options.rounds):
        for name, command in rivals.items():
            title = f"{' '.join(task)}, {dtype}, {name}"
            if report := measure(title, command + flags, options.limit):
                best[name] = min(report, best.get(name, report))
    return best


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def head(*titles: str) -> None:
    row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def compare(job: str, dtype: str, builds: Commands, options: argparse.Namespace) -> bool:
    def cell(report: Report | None) -> str:
        if report is None:
            return "failed"
        memory = f", {report.memory:,.0f} MiB" if options.device == "cpu" else ""
        return f"{1e3 * report.seconds:,.1f} ms{memory}"

    ways = pytorch(job, options)
    reports = race([job], dtype, builds | ways, options)
    cells = [job, dtype, *(cell(reports.get(build)) for build in builds)]
    theirs = {way: reports[way] for way in ways if way in reports}
    if not theirs:
        row(*cells, "failed", "", "")
        return False
    fastest = min(theirs, key=theirs.__getitem__)
    peer = Report(theirs[fastest].seconds, min(report.memory for report in theirs.values()))
    if "shardtensor" not in reports:
        row(*cells, cell(peer), fastest, "")
        return False
    speedup = peer.seconds / reports["shardtensor"].seconds
    aim = AIMS.get((options.device, dtype), {}).get(job, 0) if options.size == "full" else 0
    verdict = f" ({'meets' if speedup >= aim else 'MISSES'} {aim})" if aim else ""
    row(*cells, cell(peer), fastest, f"{speedup:.2f}{verdict}")
    return speedup >= aim


def products(builds: Commands, options: argparse.Namespace) -> bool:
    """The GFLOP/s of each layer's product, and of those of its two gradients."""
    rivals = builds | {"PyTorch": [*TUNED, *PEER]}
    head("rows, inputs, outputs", "dtype", "product", *rivals)
    is_whole = True
    for layer, dtype, kind in product(LAYERS, options.dtype, ["forward", "input", "weight"]):
        reports = race(["--product", kind, "--layer", *map(str, layer)], dtype, rivals, options)
        rates = {name: f"{2e-9 * prod(layer) / best.seconds:.0f}" for name, best in reports.items()}
        row(str(layer)[1:-1], dtype, kind, *(rates.get(name, "failed") for name in rivals))
        is_whole &= len(reports) == len(rivals)
    return is_whole


def main() -> int:
    parser = argparse.ArgumentParser(prog="benches/workloads/run", description=__doc__)
    parser.add_argument("--ours", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=["f32", "bf16", "mixed"],
        default=["f32"],
        help="mixed is autocast to bf16 with f32 weights, for the jobs that have weights",
    )
    parser.add_argument("--products", action="store_true", help="times only matrix products")
    parser.add_argument("--size", choices=["small", "full"], default="full")
    parser.add_argument("--steps", type=int, default=5, help="a process gives its best of so many")
    parser.add_argument("--rounds", type=int, default=1, help="the processes of each rival")
    parser.add_argument("--limit", type=float, help="the seconds that a process may take")
    parser.add_argument("--compiled", action="store_true", help="also tries torch.compile")
    parser.add_argument("--baseline", metavar="PROGRAM", help="another build of main.rs to time")
    options = parser.parse_args()
    if options.products and "mixed" in options.dtype:
        parser.error("a product alone has no mixed precision; use bf16")
    if options.dtype == ["mixed"] and not set(options.jobs) & set(TRAINED):
        parser.error(f"only {', '.join(TRAINED)} have mixed precision")

    builds = {"shardtensor": [options.ours]}
    if options.baseline:
        builds["baseline"] = [options.baseline]
    if options.products:
        return 0 if products(builds, options) else 1
    head("job", "dtype", *builds, "PyTorch", "its fastest form", "speedup")
    cases = [(job, dtype) for job in options.jobs for dtype in options.dtype]
    cases = [(job, dtype) for job, dtype in cases if dtype != "mixed" or job in TRAINED]
    met = [compare(job, dtype, builds, options) for job, dtype in cases]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
