import time
from pathlib import Path

import rolemaker
from rolemaker import ps

tables, folder = {"w": ps.Dense(3)}, Path(__file__).with_name("checkpoint")
saved = folder if (folder / "manifest.json").exists() else None

with rolemaker.init("server:1,evaluator:1,worker:*") as job:
    if job.is_server():
        ps.serve(job, tables, restore=saved)
    elif job.role == "evaluator":
        with ps.connect(job, readonly=True) as client:
            while client.is_training():
                print(client.steps, client.pull("w"))
                time.sleep(1)
    else:
        with ps.connect(job, tables, restore=saved) as client:
            while client.steps < 20:
                client.push_pull("w", [1, 2, 3], step=True)
                if job.is_first_worker() and client.steps % 10 == 0:
                    client.save(folder)
