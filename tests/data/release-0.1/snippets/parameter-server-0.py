import numpy as np

import rolemaker
from rolemaker import ps

tables = {
    "w": ps.Dense((784, 10), optimizer=ps.SGD(0.1)),
    "emb": ps.Sparse(16, optimizer=ps.Adagrad(0.05), init=ps.Normal(0.01)),
}
with rolemaker.init("server:2,worker:*") as job:
    if job.is_server():
        stats = ps.serve(job, tables, staleness=0)  # returns when the clients are done
    else:
        with ps.connect(job, tables) as client:
            for _ in range(3):
                ids = np.array([7, -1, 2**40])
                w, rows = client.pull("w"), client.pull("emb", ids)
                client.push("w", np.ones_like(w))
                client.push("emb", np.ones_like(rows), ids)
                client.step()  # ends this worker's iteration
