"""Train a perceptron in a job that may lose or gain nodes:

    rolemaker launch --workers 4 --max-restarts 3 examples/elastic.py CHECKPOINT [STEPS]

Each step's batch depends only on its number, and the arithmetic is in integers, so the answer
is the same however often the job restarts and whatever its size. All nodes must see CHECKPOINT.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import rolemaker

TRUTH = np.array([3, -1, 4, -1, 5, -9, 2, 6])
checkpoint, steps = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 200


def load() -> dict:
    if checkpoint.exists():
        return json.loads(checkpoint.read_text())
    return {"step": 0, "weights": [0] * len(TRUTH)}


def save(step: int, weights: np.ndarray) -> None:
    draft = checkpoint.with_name(checkpoint.name + ".draft")
    draft.write_text(json.dumps({"step": step, "weights": weights.tolist()}))
    draft.replace(checkpoint)  # whole or not at all, whenever this process is killed


with rolemaker.init() as job:
    workers, is_first = job.workers, job.is_first_worker()
    state = workers.broadcast(load() if is_first else None)
    weights = np.array(state["weights"])
    if is_first:
        print(f"restart {job.restart_count}: {workers.size} workers, from step {state['step']}")

    for step in range(state["step"], steps):
        batch = workers.shard(np.random.default_rng(step).integers(-9, 10, (240, len(TRUTH))))
        labels = np.sign(batch @ TRUTH)
        is_wrong = np.sign(batch @ weights) != labels
        weights += workers.all_reduce(labels[is_wrong] @ batch[is_wrong])
        time.sleep(0.05)  # stands in for real work
        if is_first and (step + 1) % 10 == 0:
            save(step + 1, weights)

    if is_first:
        print("weights", weights.tolist())
