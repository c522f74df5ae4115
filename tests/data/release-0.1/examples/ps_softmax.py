"""Softmax regression on a parameter server: mpirun -n 8 python examples/ps_softmax.py"""

import digits
from tqdm import trange

import rolemaker
from rolemaker import ps

tables = {"w": ps.Dense(digits.SHAPE, optimizer=ps.SGD(0.5, momentum=0.9))}

with rolemaker.init("server:2,worker:*") as job:
    if job.is_server():
        ps.serve(job, tables, staleness=0, combine="mean")
    else:
        x, y, held_out_x, held_out_y = digits.load()
        with ps.connect(job, tables) as client:
            w = client.pull("w")
            for step in trange(400, disable=not job.is_first_worker()):
                rows = job.workers.shard(digits.batch(step))
                gradient = x[rows].T @ digits.errors(x[rows] @ w, y[rows])
                w = client.push_pull("w", gradient, step=True)
        if job.is_first_worker():
            digits.report(held_out_x @ w, held_out_y)
