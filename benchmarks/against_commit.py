"""Calls on one host, against another commit: python benchmarks/against_commit.py COMMIT [RANKS...]

Jobs of the two versions take turns. Each figure is the other's best time divided by this one's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rolemaker
from rolemaker import ps

ROOT = Path(__file__).resolve().parent.parent
TURNS, SECONDS = 3, 0.02


def best_time(group, call):
    """Of five batches, on the slowest member."""

    def batch(count):
        group.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return group.all_reduce((time.perf_counter() - start) / count, "max")

    call()
    count = max(1, int(SECONDS / batch(2)))
    return min(batch(count) for _ in range(5))


def group_calls(group):
    item, partner = {"rank": group.rank, "loss": 0.5}, group.rank ^ 1
    many = [np.ones(1024, "f4") for _ in range(100)]
    yield "barrier", group.barrier
    yield "all_reduce, a number", lambda: group.all_reduce(0.5)
    yield "all_gather, a dict", lambda: group.all_gather(item)
    yield "broadcast, a dict", lambda: group.broadcast(item)
    yield "scatter, a list", lambda: group.scatter([item] * group.size)
    yield "all_reduce_many", lambda: group.all_reduce_many(many, "max", many)
    for label, size in (("64 B", 64), ("64 KiB", 64 << 10), ("4 MiB", 4 << 20)):
        x, out = np.zeros((2, size // 4), "f4")
        stacked = np.zeros((group.size, x.size), "f4")
        calls = {
            "all_reduce into out": lambda x=x, out=out: group.all_reduce(x, out=out),
            "all_gather into out": lambda x=x, out=stacked: group.all_gather(x, out),
            "broadcast into out": lambda x=x: group.broadcast(x, out=x),
            "round trip": (lambda x=x: (group.send(x, partner), group.recv(partner)))
            if group.rank < partner
            else (lambda x=x: (group.recv(partner), group.send(x, partner))),
        }
        for name in "all_reduce reduce reduce_scatter all_gather broadcast gather scatter all_to_all".split():
            calls[name] = lambda x=x, name=name: getattr(group, name)(x)
        yield from ((f"{name}, {label}", call) for name, call in calls.items())


def measure(path):
    job = rolemaker.init("symmetric")
    times = {name: best_time(job.world, call) for name, call in group_calls(job.world)}
    tables = {"4 KB": ps.Dense(1000), "16 MiB": ps.Dense(4 << 20), "sparse": ps.Sparse(16)}
    if job.is_server():
        ps.serve(job, tables)
        return
    with ps.connect(job) as client:
        for name, table in tables.items():
            ids = np.arange(10_000) if name == "sparse" else None
            x = np.ones(table.shape if ids is None else (ids.size, 16), "f4")
            call = lambda: client.push_pull(name, x, ids, step=True, out=x)  # noqa: B023, E731
            x[:] = 0
            times[f"push_pull, {name}"] = best_time(job.workers, call)
    if job.is_first_worker():
        Path(path).write_text(json.dumps(times))


def main(commit, *counts):
    from rolemaker.mpi import launcher

    ratios = {}
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "rolemaker"])
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        result = Path(other, "times.json")
        for n in counts or ("2", "4"):
            runs = {ROOT: [], other: []}
            for source in [ROOT, other] * TURNS:
                command = [
                    launcher.find_mpirun(),
                    "-n",
                    n,
                    sys.executable,
                    __file__,
                    "--rank",
                    result,
                ]
                env = launcher.environment(os.environ) | {"PYTHONPATH": str(source)}
                subprocess.run(command, env=env, check=True, timeout=600, stdin=subprocess.DEVNULL)
                runs[source].append(json.loads(result.read_text()))
            for name in runs[ROOT][0]:
                ours, theirs = (min(times[name] for times in runs[source]) for source in runs)
                ratios.setdefault(name, []).append(f"{ours * 1e6:9.1f} µs {theirs / ours:5.2f}x")
    for name, cells in ratios.items():
        print(f"{name:30}", *cells)


if __name__ == "__main__":
    measure(sys.argv[2]) if sys.argv[1] == "--rank" else main(*sys.argv[1:])
