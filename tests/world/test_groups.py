import os
import random
import threading
import time
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rolemaker import ConfigError, NotMemberError, RoleMakerError


def test_the_expected_path_is_in_use(world):
    assert world.transport == os.environ.get("EXPECTED_TRANSPORT", world.transport)


def test_role_groups(job):
    own = job.group(job.role)
    assert own.rank == own.comm.rank == job.role_rank
    assert own.all_gather(job.rank) == list(own.members) == list(job.plan.ranks(job.role))
    assert job.all_reduce(1, group=job.role) == own.size
    assert job.node.all_gather(job.local_rank) == list(range(job.node.size))
    assert job.group("all") is job.group("world") is job.world


def test_a_group_of_several_roles_is_ordered_by_argument(job):
    both = job.group("server", "worker")
    assert both.members == job.servers.members + job.workers.members
    assert both.rank_of("worker", 0) == job.server_num()
    assert both.comm.allgather(job.rank) == list(both.members)
    assert both.broadcast(job.rank, both.rank_of("worker")) == 0
    with pytest.raises(ConfigError, match="evaluator"):
        job.group("evaluator")


def test_a_non_member_is_refused_by_role(job):
    other = job.servers if job.is_worker() else job.workers
    assert not other.is_member
    assert other.size == len(other.members) == job.size - job.group(job.role).size
    for call in (lambda: other.all_reduce(1), lambda: other.comm, lambda: other.shard([1])):
        with pytest.raises(NotMemberError, match=f"{job.role} {job.role_rank}"):
            call()


def test_split(world):
    color = None if world.rank == 1 else world.rank % 2
    part = world.split(color, key=-world.rank)
    if color is None:
        assert part is None
        return
    expected = [rank for rank in reversed(range(world.size)) if rank % 2 == color and rank != 1]
    assert part.all_gather(world.rank) == part.comm.allgather(world.rank) == expected
    part.close()
    with pytest.raises(RoleMakerError, match="closed"):
        part.barrier()


def test_shards_cover_the_items(world):
    for length in (0, 1, 10):
        items = list(range(length))
        spread, drop, pad = (
            world.all_gather(world.shard(items, way)) for way in ("spread", "drop", "pad")
        )
        assert spread == [part.tolist() for part in np.array_split(items, world.size)]
        assert np.ravel(drop).tolist() == items[: length // world.size * world.size]
        assert (
            np.ravel(pad).tolist()
            == np.resize(items, -(-length // world.size) * world.size).tolist()
        )
    assert world.shard(deque(range(world.size))) == [world.rank]
    with pytest.raises(ConfigError, match="for a dataset"):
        world.shard(dict.fromkeys(range(4)))
    for items in (np.arange(4), "abcd", (1, 2)):
        assert type(world.shard(items, "pad")) is type(items)


def test_the_users_traffic_never_mixes_with_the_librarys(world):
    pending = world.comm.irecv()
    world.all_gather(np.ones(100_000))
    world.barrier()
    assert not pending.test()[0]
    world.barrier()
    world.comm.send("mine", (world.rank + 1) % world.size)
    assert pending.wait() == "mine"
    world.barrier()  # or a later test's message could match first


@pytest.mark.mpi(min_size=2)
def test_pending_isends_are_delivered_during_a_barrier(world):
    x, last, requests = np.arange(5000.0), world.size - 1, []
    if world.rank == 0:
        requests = [world.comm.Isend(x, last) for _ in range(300)]
    elif world.rank == last:
        time.sleep(0.1)
        for _ in range(300):
            recvbuf = np.zeros_like(x)
            world.comm.Recv(recvbuf, 0)
            assert recvbuf[-1] == 4999
    world.barrier(timeout=60)
    for request in requests:
        request.Wait()


def test_threads_use_different_groups_at_once(world):
    groups = [world.split(0) for _ in range(3)]
    right = []

    def work(group, value):
        for length in (1, 20_000) * 15:
            right.append((group.all_reduce(np.full(length, value)) == value * group.size).all())

    threads = [threading.Thread(target=work, args=pair[::-1]) for pair in enumerate(groups)]
    for thread in threads:
        thread.start()
    for thread, group in zip(threads, groups, strict=True):
        thread.join()
        group.close()
    assert right == [True] * 90


def test_thousands_of_mixed_calls_on_overlapping_groups(job, world):
    splits = [world.split(world.rank % 2), world.split(world.rank < 2)]
    groups = [world, job.workers, job.servers, job.node, job.group("worker", "server"), *splits]
    shared, own = random.Random(7), random.Random(job.rank)
    for step in range(2000):
        group, call, pick = shared.choice(groups), shared.randrange(7), shared.randrange(100)
        length = shared.choices([1, 512, 513, 20_000, 300_000], [40, 20, 20, 10, 0.5])[0]
        if own.random() < 0.02:
            time.sleep(own.choice([0.0001, 0.001, 0.005]))
        if not group.is_member:
            continue
        base, root = np.arange(length) + step, pick % group.size
        x, xs = base * (job.rank + 1), [base * (rank + 1) for rank in group.members]
        if call == 0:
            group.barrier()
        elif call == 1:
            assert np.array_equal(group.all_reduce(x, out=x), sum(xs))
        elif call == 2:
            assert np.array_equal(group.all_gather(x), xs)
        elif call == 3:
            assert np.array_equal(group.broadcast(x, root), xs[root])
        elif call == 4:
            assert np.array_equal(group.reduce_scatter(x), group.shard(sum(xs)))
        elif call == 5:
            assert_array_equal(group.all_to_all(x), [group.shard(each) for each in xs])
        else:
            sending = group.isend(x, (group.rank + 1) % group.size)
            assert np.array_equal(group.recv((group.rank - 1) % group.size), xs[group.rank - 1])
            sending.wait()
    for group in splits:
        group.close()
