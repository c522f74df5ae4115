"""rolemaker.ps beside a hand-written mpi4py server and torch RPC, in the same processes.

python benchmarks/parameter_server.py [--torch]

--torch listens on every interface: run it in a network namespace. Each round is one push, applied
by SGD, and one pull, with no limit on staleness.
"""

import statistics
import sys
import time

import numpy as np
import ps_baselines as baselines

from rolemaker import ps
from rolemaker.bench.timing import interleaved
from rolemaker.testing import run

DENSE, WIDTH, BATCH, ROWS = (16 << 20) // 4, 16, 10_000, 1_000_000


def ours(job, table, work):
    if job.is_server():
        ps.serve(job, {"t": table}, staleness=None)
        return None
    with ps.connect(job) as client:
        return work(client)


def seconds_per_round(job, round_trip):
    return interleaved(job.workers, {"": round_trip}, seconds=0.5)[""].typical


def dense(job, with_torch):
    gradient, weights = np.ones((2, DENSE), np.float32)

    def work(client):
        return seconds_per_round(job, lambda: client.push_pull("t", gradient, out=weights))

    ways = {
        "rolemaker": lambda: ours(job, ps.Dense(DENSE, ps.SGD(baselines.RATE)), work),
        "hand-written": lambda: baselines.dense(job, gradient, weights, seconds_per_round),
    }
    times = in_turn(ways)
    if with_torch:  # last, since its threads would run beside the other two
        times |= in_turn({"torch RPC": baselines.torch_rpc(job, gradient, seconds_per_round)})
    return times


def sparse_rounds(job, rows):
    random = np.random.default_rng(job.rank)
    return lambda: random.integers(0, rows, BATCH) * 7919


def our_sparse(job, rows):
    gradient, next_ids = np.ones((BATCH, WIDTH), np.float32), sparse_rounds(job, rows)

    def work(client):
        for start in job.workers.shard(range(0, rows, 100_000)):
            client.pull("t", np.arange(start, start + 100_000) * 7919)
        return seconds_per_round(job, lambda: client.push_pull("t", gradient, next_ids()))

    return ours(job, ps.Sparse(WIDTH, ps.SGD(baselines.RATE)), work)


def sparse(job):
    gradient, next_ids = np.ones((BATCH, WIDTH), np.float32), sparse_rounds(job, ROWS)
    all_ids = np.arange(ROWS) * 7919
    return in_turn(
        {
            "rolemaker": lambda: our_sparse(job, ROWS),
            "dict of rows": lambda: baselines.sparse(
                job, all_ids, gradient, next_ids, seconds_per_round
            ),
        }
    )


def growth(job):
    times = in_turn({rows: lambda rows=rows: our_sparse(job, rows) for rows in (ROWS, 10 * ROWS)})
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    return times, job.all_reduce(peak if job.is_server() else 0)


def waking(job):
    def work(client):
        delays = []
        for _ in range(15):
            time.sleep(0.4)
            start = time.perf_counter()
            client.pull("t")
            delays.append(time.perf_counter() - start)
        return statistics.median(delays), max(delays)

    return ours(job, ps.Dense(1), work)


def in_turn(ways):
    times = {name: [] for name in ways}
    for _ in range(3):
        for name, way in ways.items():
            times[name].append(way() or 0)
    return {name: statistics.median(kept) for name, kept in times.items()}


def show(title, times):
    first = next(iter(times.values()))
    cells = (
        f"{name} {seconds * 1e3:.2f} ms ({seconds / first:.2f}x)" for name, seconds in times.items()
    )
    print(f"{title}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    with_torch = "--torch" in sys.argv
    for n in (2, 8):
        name = f"{n // 2}+{n // 2}"
        show(f"{name} dense", run(lambda job: dense(job, with_torch), n, "symmetric", 900)[1])
        show(f"{name} sparse", run(sparse, n, "symmetric", 900)[1])
        times, peak = run(growth, n, "symmetric", 900)[1]
        show(f"{name} by rows", times)
        print(f"{name} peak memory: {peak / (10 * ROWS * (4 * WIDTH + 8)):.2f}x the rows and ids")
    for transport in ("auto", "mpi"):
        median, worst = run(waking, 2, "symmetric", transport=transport)[1]
        print(f"idle server ({transport}): {median * 1e3:.2f} ms, worst {worst * 1e3:.2f}")
