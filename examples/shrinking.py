"""Data-parallel training that goes on with fewer workers when one dies. Try killing one:

    rolemaker launch -n 4 --on-failure continue examples/shrinking.py [STEPS]

Each step's batch depends only on its number, and the arithmetic is in integers, so the answer is
the same whoever dies, and whenever.
"""

import os
import sys
import time

import numpy as np

import rolemaker

TRUTH = np.array([3, -1, 4, -1, 5, -9, 2, 6])


def update(workers: rolemaker.Group, step: int, weights: np.ndarray) -> np.ndarray:
    """One perceptron step. It returns new weights, so a failed call leaves the old ones whole."""
    batch = workers.shard(np.random.default_rng(step).integers(-9, 10, (240, len(TRUTH))))
    labels = np.sign(batch @ TRUTH)
    is_wrong = np.sign(batch @ weights) != labels
    time.sleep(0.05)  # stands in for real work
    return weights + workers.all_reduce(labels[is_wrong] @ batch[is_wrong])


def train(workers: rolemaker.Group, steps: int) -> np.ndarray:
    step, weights = 0, np.zeros_like(TRUTH)
    while True:
        try:
            # A broken call may have finished on some workers, which are then one step ahead.
            # All take the state of one of those.
            _, furthest = workers.all_reduce(step, "maxloc")
            step, weights = workers.broadcast((step, weights), furthest)
            if workers.rank == 0:
                print(f"from step {step}, in a group of {workers.size}")
            while step < steps:
                step, weights = step + 1, update(workers, step, weights)
            return weights
        except rolemaker.PeerError:
            workers = workers.shrink()


if __name__ == "__main__":
    with rolemaker.init() as job:
        print(f"worker {job.rank} is process {os.getpid()}")
        weights = train(job.workers, int(sys.argv[1]) if len(sys.argv) > 1 else 400)
        print("weights", weights.tolist())
