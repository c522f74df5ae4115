import numpy as np

import rolemaker

with rolemaker.init() as job:
    samples = job.workers.shard(np.arange(10.0))
    mean = job.workers.all_reduce(samples.mean(), op="mean", weight=len(samples))
    assert np.isclose(mean, 4.5)
