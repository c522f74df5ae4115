"""The three consistency modes, with a straggler:

    mpirun -n 5 python examples/ps_consistency.py [PLOT.png]

Worker 0 stalls now and then. Each mode trains for the same time, while worker 1 notes the loss.
"""

import sys
import time

import digits
import numpy as np

import rolemaker
from rolemaker import ps

MODES = {"synchronous": 0, "bounded (8 steps)": 8, "asynchronous": None}
SECONDS = 2.0
tables = {"w": ps.Dense(digits.SHAPE, optimizer=ps.SGD(0.5))}


def train(job: rolemaker.RoleMakerBase, data: tuple[np.ndarray, ...]) -> list[tuple[float, float]]:
    x, y, held_out_x, held_out_y = data
    curve = []
    with ps.connect(job, tables) as client:
        start, w = time.monotonic(), client.pull("w")
        while (now := time.monotonic() - start) < SECONDS:
            curve.append((now, digits.loss(held_out_x @ w, held_out_y)))
            rows = job.workers.shard(digits.batch(client.steps))
            time.sleep(0.1 if job.is_first_worker() and client.steps % 10 == 9 else 0.005)
            gradient = x[rows].T @ digits.errors(x[rows] @ w, y[rows])
            w = client.push_pull("w", gradient, step=True)
    return curve


def plot(curves: dict[str, list[tuple[float, float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), label=name)
        print(f"{name}: {len(curve)} steps, loss {curve[-1][1]:.3f}")
    axes.set(xlabel="seconds", ylabel="held-out loss", ylim=(0, 1.2), title="One straggling worker")
    axes.legend()
    figure.savefig(path)


with rolemaker.init("server:1,worker:*") as job:
    data = digits.load() if job.is_worker() else ()
    curves = {}
    for name, staleness in MODES.items():
        if job.is_server():
            ps.serve(job, tables, staleness, combine="mean")
        else:
            curves[name] = train(job, data)
    if job.is_worker() and job.role_rank == min(1, job.worker_num() - 1):
        plot(curves, sys.argv[1] if len(sys.argv) > 1 else "consistency.png")
