"""The parameter server, beside its first release and a hand-written server, in the same processes.

python benchmarks/parameter_server.py [--parts sparse small ...] [--ranks 2 8] [--torch]

The part "tcp" makes two network namespaces, and so needs root. --torch adds torch RPC, which
listens on every interface: run it in a network namespace. A round is one push, applied by SGD, and
one pull. The ways take turns, and a ratio is the median over the turns.
"""

import argparse
import functools
import importlib
import itertools
import statistics
import sys
import tempfile
import time

import numpy as np
import ps_baselines as baselines
from against_commit import build
from placements import options_for

from rolemaker import ps
from rolemaker.bench.timing import interleaved
from rolemaker.testing import run

RELEASE = "a77ae86"
DENSE, WIDTH, BATCH, ROWS = (16 << 20) // 4, 16, 10_000, 1_000_000
MODES = {"asynchronous": None, "synchronous": 0}


def served(package, job, tables, work, staleness=None, **options):
    if job.is_server():
        package.serve(job, tables, staleness, **options)
        return None
    with package.connect(job) as client:
        return work(client)


def seconds_per_round(job, round_trip, seconds=0.4):
    return interleaved(job.workers, {"": round_trip}, seconds)[""].typical


def in_turn(ways, turns=5):
    """By name, the seconds of each turn. Servers have zeros."""
    times = [[way() or 0 for way in ways.values()] for _ in range(turns)]
    return dict(zip(ways, np.transpose(times), strict=True))


def with_release(job, folder, way, turns=5):
    """``way(package, job)`` for this version, and for the release."""
    sys.path.append(folder)
    with importlib.import_module("other").init(f"server:{job.server_num()},worker:*") as other:
        ways = {
            "rolemaker": functools.partial(way, ps, job),
            RELEASE: functools.partial(way, importlib.import_module("other.ps"), other),
        }
        return in_turn(ways, turns)


def sparse_way(package, job, rows=ROWS, staleness=None):
    gradient, random = np.ones((BATCH, WIDTH), np.float32), np.random.default_rng(job.rank)

    def work(client):
        # Drawn beforehand, and so many that no row is still cached when it comes round again.
        batches = itertools.cycle(random.integers(0, rows, (500, BATCH)) * 7919)
        for start in job.workers.shard(range(0, rows, 100_000)):
            client.pull("t", np.arange(start, start + 100_000) * 7919)
        return seconds_per_round(
            job, lambda: client.push_pull("t", gradient, next(batches), step=staleness == 0)
        )

    table = package.Sparse(WIDTH, package.SGD(baselines.RATE))
    return served(package, job, {"t": table}, work, staleness)


def sparse(job, folder, **_):
    return {
        f"sparse, {mode}": with_release(job, folder, functools.partial(sparse_way, staleness=k))
        for mode, k in MODES.items()
    }


def peak_memory():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def growth(job, **_):
    before = peak_memory()
    ways = {f"{n:,} rows": functools.partial(sparse_way, ps, job, n) for n in (ROWS, 10 * ROWS)}
    times = in_turn(ways, 3)
    peaks = np.array([peak_memory() - before, peak_memory()]) * job.is_server()
    rise, whole = job.all_reduce(peaks) / (10 * ROWS * (4 * WIDTH + 8))
    memory = f"rose by {rise:.2f}x the rows and ids; {whole:.2f}x with Python and MPI"
    return {"sparse": times, "the servers' peak memory": memory}


def small_way(package, job, count=1, kind="dense"):
    """Each table moves 4 KB each way. A "mixed" request has one sparse table among them."""
    tables, pushes, rate = {}, {}, package.SGD(baselines.RATE)
    for name in map(str, range(count)):
        if kind == "sparse" or (kind, name) == ("mixed", "0"):
            tables[name] = package.Sparse(WIDTH, rate)
            pushes[name] = np.ones((64, WIDTH), np.float32), np.arange(64)
        else:
            tables[name], pushes[name] = package.Dense(1000, rate), np.ones(1000, np.float32)
    arguments = ("0", pushes["0"]) if count == 1 else (pushes,)

    def work(client):
        return seconds_per_round(job, lambda: client.push_pull(*arguments, step=True), 0.2)

    return served(package, job, tables, work, 0)


def small(job, folder, **_):
    results = {"4 KB with a step": with_release(job, folder, small_way, 15)}
    for kind in ("dense", "mixed", "sparse"):
        counts = (2, 10, 200)
        times = in_turn({n: functools.partial(small_way, ps, job, n, kind) for n in counts})
        costs = (f"{np.median(times[n] - times[2]) / (n - 2) * 1e6:.1f} µs" for n in counts[1:])
        results[f"each further table, {kind}"] = "{} up to 10, {} up to 200".format(*costs)
    return results


def dense(job, with_torch, **_):
    gradient, weights = np.ones((2, DENSE), np.float32)

    def work(client):
        return seconds_per_round(job, lambda: client.push_pull("t", gradient, out=weights))

    def ours(wire=None):
        return served(ps, job, {"t": ps.Dense(DENSE, ps.SGD(baselines.RATE), wire=wire)}, work)

    ways = {
        "rolemaker": ours,
        "as bfloat16": lambda: ours("bfloat16"),
        "hand-written": lambda: baselines.dense(job, gradient, weights, seconds_per_round),
    }
    times = in_turn(ways)
    if with_torch:  # last, since its threads would run beside the other two
        times |= in_turn({"torch RPC": baselines.torch_rpc(job, gradient, seconds_per_round)})
    return {"dense 16 MiB": times}


def quorum(job, step_time=0.01, steps=100, **_):
    """The last worker is the one too many. Sleep stands for computing, which would need cores."""
    is_slow = job.is_worker() and job.role_rank == job.worker_num() - 1
    without = job.world.split(None if is_slow else 0)
    gradient = np.ones(1000, np.float32)

    def way(group, steps, **options):
        job.barrier()
        if job.is_server():
            ps.serve(job, {"t": ps.Dense(1000, ps.SGD(0.01))}, group=group, **options)
        elif group is not None:
            with ps.connect(job, group=group) as client:
                client.pull("t")
                began = time.perf_counter()
                while client.steps < steps:
                    time.sleep(step_time * (10 if is_slow else 1))
                    client.push_pull("t", gradient, step=True)
                return (time.perf_counter() - began) / steps
        return None

    ways = {
        "without the slow worker": lambda: way(without, steps),
        "with it and a quorum": lambda: way(job.world, steps, quorum=job.worker_num() - 1),
        "with it and none": lambda: way(job.world, steps // 20),
    }
    return {"a step": in_turn(ways, 3)}


def idle(job, **_):
    def work(client):
        delays = []
        for _ in range(15):
            time.sleep(0.4)
            start = time.perf_counter()
            client.pull("t")
            delays.append((time.perf_counter() - start) * 1e3)
        return f"{statistics.median(delays):.2f} ms, worst {max(delays):.2f}"

    return {"a pull from an idle server": served(ps, job, {"t": ps.Dense(1)}, work)}


# By name: what is measured, where, and how many workers there are beyond the servers' number.
PARTS = {
    "sparse": (sparse, "shm", 0),
    "growth": (growth, "shm", 0),
    "small": (small, "shm", 0),
    "dense": (dense, "shm", 0),
    "tcp": (dense, "tcp", 0),
    "quorum": (quorum, "shm", 1),
    "idle": (idle, "shm", 0),
    "idle-polling": (idle, "mpi", 0),
}


def shown(result):
    if isinstance(result, str):
        return result
    first = next(iter(result.values()))
    return ", ".join(
        f"{name} {np.median(times) * 1e3:.3f} ms ({np.median(times / first):.2f}x)"
        for name, times in result.items()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 8], help="half are servers")
    parser.add_argument("--torch", action="store_true", help="also time torch RPC")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        build(RELEASE, folder)
        for name in args.parts:
            part, placement, spare = PARTS[name]
            for n in args.ranks:
                with_torch = args.torch and placement == "shm"
                task = functools.partial(part, folder=folder, with_torch=with_torch)
                with options_for(placement) as options:
                    results = run(task, n + spare, f"server:{n // 2},worker:*", 900, **options)
                for title, result in results[n // 2].items():
                    print(f"{n // 2}+{n // 2} {name}: {title}: {shown(result)}", flush=True)


if __name__ == "__main__":
    main()
