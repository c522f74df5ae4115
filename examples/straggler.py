"""A job in which one worker loads its data slowly, to try the statistics and the trace on.

ROLEMAKER_STATS=1 ROLEMAKER_TRACE=trace.json mpirun -n 4 python examples/straggler.py
rolemaker trace trace.json --plot trace.png
"""

import time

import numpy as np

import rolemaker

with rolemaker.init() as job:
    gradient = np.zeros(1_000_000, np.float32)
    for _ in range(12):
        with job.span("load"):
            time.sleep(0.03 if job.role_rank == 2 else 0.01)
        with job.span("compute"):
            time.sleep(0.03)
        job.workers.all_reduce(gradient, op="mean", out=gradient)
    if job.is_first_worker():
        waited = job.stats()["workers"]["all_reduce"]["waited"]
        job.log.info("waited %.2f s for the others", waited)
