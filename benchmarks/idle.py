"""CPU use of a rank that waits, and how fast it wakes: python benchmarks/idle.py"""

import statistics
import time

from rolemaker.testing import run


def measure(job):
    world, results = job.world, {}
    waits = {
        "barrier": (world.barrier, world.barrier),
        "recv": (lambda: world.recv(0), lambda: world.send(0, 1)),
        "mpi4py Barrier": (lambda: world.comm.Barrier(), lambda: world.comm.Barrier()),
    }
    for name, (wait, release) in waits.items():
        shares, delays = [], []
        for pause in (5, *[0.3] * 5):
            world.barrier()
            start, used = time.monotonic(), time.process_time()
            if job.rank == 0:
                time.sleep(pause)
                moment = time.monotonic()
                release()
            else:
                wait()
                moment = time.monotonic()
            shares.append((time.process_time() - used) / (moment - start))
            released, woke = world.all_gather(moment)
            delays.append(woke - released)
        results[name] = shares[0], statistics.median(delays), max(delays)
    return results


for transport in ("auto", "mpi"):
    for name, (share, delay, worst) in run(measure, 2, transport=transport)[1].items():
        print(
            f"{transport:5}{name:15}{share:7.2%} of a core, wakes in {delay * 1e3:.2f} ms "
            f"(worst {worst * 1e3:.2f})"
        )
