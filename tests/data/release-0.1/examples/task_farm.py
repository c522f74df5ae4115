"""Count the primes below a limit: mpirun -n 4 python examples/task_farm.py [LIMIT]

The server hands out ranges, one at a time, to whichever worker is free.
"""

import math
import sys

import numpy as np

import rolemaker


def count_primes(start: int, stop: int) -> int:
    is_prime = np.arange(start, stop) >= 2
    for factor in range(2, math.isqrt(stop) + 1):
        first = max(factor * factor, -(-start // factor) * factor)
        is_prime[first - start :: factor] = False
    return int(is_prime.sum())


limit = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000_000
tasks = [(start, min(start + 250_000, limit)) for start in range(0, limit, 250_000)]

with rolemaker.init("server:1,worker:*") as job:
    if job.size == 1:
        print(f"{sum(count_primes(*task) for task in tasks)} primes below {limit}")
    elif job.is_server():
        total = 0
        for task in tasks + [None] * job.worker_num():  # None tells a worker to stop
            found, worker = job.world.recv_any()
            total += found
            job.world.send(task, worker)
        print(f"{total} primes below {limit}")
    else:
        server = job.world.rank_of("server", 0)
        job.world.send(0, server)
        while task := job.world.recv(server):
            job.world.send(count_primes(*task), server)
