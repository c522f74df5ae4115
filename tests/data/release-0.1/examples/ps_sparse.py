"""A model with a sparse table: mpirun -n 8 python examples/ps_sparse.py

Each 2 x 2 patch of an image, with its place, is an id, and each id has a score for each class.
Only the ids that occur ever get a row.
"""

import digits
import numpy as np

import rolemaker
from rolemaker import ps

tables = {"patches": ps.Sparse(10, optimizer=ps.Adagrad(0.1))}


def patch_ids(pixels: np.ndarray) -> np.ndarray:
    levels = (pixels[:, :64].reshape(-1, 8, 8) * 2.99).astype(np.int64)
    patches = np.lib.stride_tricks.sliding_window_view(levels, (2, 2), axis=(1, 2))
    return patches.reshape(-1, 49, 4) @ 3 ** np.arange(4) + (np.arange(49) << 32)


with rolemaker.init("server:2,worker:*") as job:
    if job.is_server():
        stats = ps.serve(job, tables, staleness=0, combine="mean")
        print(f"server {job.role_rank} holds {stats.rows['patches']} rows\n", end="")
    else:
        x, y, held_out_x, held_out_y = digits.load()
        ids = patch_ids(x)
        with ps.connect(job, tables) as client:
            for step in range(200):
                rows = job.workers.shard(digits.batch(step))
                errors = digits.errors(client.pull("patches", ids[rows]).sum(axis=1), y[rows])
                client.push("patches", np.repeat(errors[:, None], 49, axis=1), ids[rows])
                client.step()
            if job.is_first_worker():
                digits.report(client.pull("patches", patch_ids(held_out_x)).sum(axis=1), held_out_y)
