"""The model of ps_softmax.py with no servers: mpirun -n 8 python examples/all_reduce_softmax.py"""

import digits
import numpy as np
from tqdm import trange

import rolemaker

x, y, held_out_x, held_out_y = digits.load()
w, velocity = np.zeros((2, *digits.SHAPE), np.float32)

with rolemaker.init() as job:
    for step in trange(400, disable=not job.is_first_worker()):
        rows = job.workers.shard(digits.batch(step))
        gradient = x[rows].T @ digits.errors(x[rows] @ w, y[rows])
        velocity = 0.9 * velocity + job.workers.all_reduce(gradient, "mean", weight=len(rows))
        w -= 0.5 * velocity
    if job.is_first_worker():
        digits.report(held_out_x @ w, held_out_y)
