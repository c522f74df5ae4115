# job.py
import numpy as np

import rolemaker

with rolemaker.init("server:2,worker:*") as job:
    if job.is_worker():
        gradient = np.full(3, job.role_rank, np.float32)
        mean = job.workers.all_reduce(gradient, op="mean")
    roles = job.world.all_gather(job.role)
    if job.is_first_worker():
        print("workers:", roles.count("worker"), "mean:", mean)
