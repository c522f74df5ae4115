"""What messages may cost their two ends."""

import gc
import time
import tracemalloc

import numpy as np
from support import caught

from rolemaker.testing import run


def test_a_sender_waits_at_the_limit_and_a_closed_group_frees_its_messages():
    def body(job):
        if job.rank == 1:
            tracemalloc.start()  # before the split, after which messages may come at any time
        world, group, x = job.world, job.world.split(0), np.ones(8000)
        if job.rank == 0:
            count, error = 0, None
            # A receiver that gets no processor can make a send time out below the limit.
            while "It has not received" not in str(error) and count < 2000:
                count, error = count + 1, caught(group.send, x, 1, timeout=1)
            world.send(count, 1)
            for _ in range(200):  # the receiver takes some, which makes room
                group.send(x, 1)
            world.barrier()
            return str(error)
        count = world.recv(0)
        held = tracemalloc.get_traced_memory()[0]
        assert all(group.recv(0).sum() == 8000 for _ in range(400))
        world.barrier()
        group.close()
        gc.collect()
        return count * x.nbytes >> 20, held >> 20, tracemalloc.get_traced_memory()[0] >> 20

    error, (sent, held, kept) = run(body, 2)
    assert "It has not received 64 MiB of earlier messages" in error
    assert 64 <= sent <= held < 80
    assert kept < 2


def test_a_blocking_send_makes_no_copy_and_nobody_sleeps_while_it_moves(path, tmp_path):
    asleep = tmp_path / "the sender has slept"

    def body(job):
        world, x, sleeps = job.world, np.ones(4 << 20), []
        moving = job._context.messenger._payloads.moving
        sleep, doorbell = time.sleep, type(job._context.messenger.bells.get(job.rank))
        world.barrier()

        def noted_sleep(seconds):
            sleeps.append(bool(moving))
            job.rank or asleep.touch()
            sleep(seconds)

        time.sleep = noted_sleep
        if hasattr(doorbell, "sleep"):
            doorbell.sleep = lambda *arguments: time.sleep(min(arguments[-1], 0.005))
        tracemalloc.start()
        if job.rank == 0:
            world.send(x, 1, timeout=30)
            peak = tracemalloc.get_traced_memory()[1]
            world.isend(x, 1)
            world.barrier()  # which has to drive the isend
        else:
            while not asleep.exists():
                sleep(0.01)
            world.recv(0, out=x)
            peak = tracemalloc.get_traced_memory()[1]
            world.recv(0, out=x)
            world.barrier()
        return peak < x.nbytes / 8, sleeps

    (is_lean, sleeps), (is_lean_too, sleeps_too) = run(body, 2, env=path)
    assert is_lean and is_lean_too
    assert False in sleeps
    # The monitor may hear of a transfer just as a wait lies down: once for each end of the two.
    assert sum(sleeps + sleeps_too) <= 4
