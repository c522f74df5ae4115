"""The one script that every launcher runs. Rank 0 prints the roles and the sums."""

import numpy as np

import rolemaker

with rolemaker.init() as job:
    own = job.group(job.role)
    assert own.all_reduce(np.full(300_000, own.rank + 1)).max() == sum(range(own.size + 1))
    total = job.world.all_reduce(np.full(300_000, job.rank + 1)).min()
    assert job.world.comm.allreduce(job.rank + 1) == total
    assert len(set(job.all_gather(job.plan))) == 1
    if job.rank == 0:
        print(f"RESULT {job.plan.summary()}: {total} over {job.world.transport}\n", end="")
