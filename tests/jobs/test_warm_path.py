"""Calls that the compiled core repeats by itself, when something goes wrong in them."""

import importlib.util
import os
import signal
import threading
import time

import numpy as np
import pytest
from interrupting import Tick
from support import caught, need

import rolemaker
from rolemaker._util import compiled
from rolemaker.backends import tuning
from rolemaker.testing import run

LENGTH = 200_000


def interrupt_next_call(state, delay):
    def handle(*_):
        if state.entered != state.finished:
            raise Tick
        signal.setitimer(signal.ITIMER_REAL, delay)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, delay)


@pytest.mark.parametrize("env", [{}, {compiled.SWITCH: "1"}], ids=["compiled", "numpy"])
def test_a_late_member_neither_uses_nor_writes_arrays_that_were_given_up(env):
    def attempt(job, name, is_shared, how):
        with job.world.split(0) as group:
            x, out = ((group.empty if is_shared else np.empty)(LENGTH) for _ in range(2))
            x[:] = 1
            call = getattr(group, name)
            call(x, out=out), call(x, out=out)
            if job.rank == 0:
                if how == "alarm":
                    interrupt_next_call(group._comm.group, 0.01)
                error = caught(call, x, out=out, timeout=None if how == "alarm" else 0.05)
                x[:] = out[:] = -1
            job.world.barrier()
            if job.rank == 1:
                error = caught(call, x, out=out)
            job.world.barrier()
            assert job.rank or (out == -1).all()
            return type(error), f"{group.name}.{name}" in str(error)

    def body(job):
        job._context.membership.grace = 0.0
        return [
            attempt(job, "all_reduce", True, "deadline"),
            attempt(job, "all_reduce", True, "alarm"),
            attempt(job, "all_to_all", False, "alarm"),
        ]

    first, late = run(body, 2, env=env)
    assert first == [(rolemaker.StallError, True), (Tick, False), (Tick, False)]
    assert late == [(rolemaker.StallError, True), *[(rolemaker.PeerError, True)] * 2]


@pytest.mark.parametrize("env", [{}, {compiled.SWITCH: "1"}], ids=["compiled", "numpy"])
def test_an_interrupt_at_any_moment_of_a_call_in_place_spoils_nothing(env):
    """Nobody finishes with what the caller wrote afterwards, and nobody overwrites that."""

    def attempt(job, delay):
        with job.world.split(0) as group:
            x = group.empty(20 * LENGTH, "f4")

            def reduce_for_ever():
                if job.rank == 0:
                    interrupt_next_call(group._comm.group, delay)
                while True:
                    x[:] = 1
                    assert group.all_reduce(x, out=x).max() == 3

            error = caught(reduce_for_ever)
            x[:] = 100
            job.world.barrier()
            return type(error), float(x.max())

    def body(job):
        job._context.membership.grace = 0.0
        # A handler runs within the compiled core's call only once a wait is handed to Python.
        tuning.PATIENCE = tuning.PATIENCE_WITHOUT_CORE = (0.0, 0.0)
        return {attempt(job, 0.001 + 0.003 * turn) for turn in range(12)}

    assert run(body, 3, env=env) == [{(Tick, 100)}, *[{(rolemaker.PeerError, 100)}] * 2]


def test_other_threads_run_during_a_wait_but_cannot_enter_the_group():
    def body(job):
        world, found = job.world, []
        world.barrier(), world.barrier()
        entered = world._comm.group.entered

        def intrude():
            while world._comm.group.entered == entered:
                time.sleep(0.001)
            found.append(str(caught(world.barrier)))
            world.send(None, 1)

        if job.rank == 0:
            threading.Thread(target=intrude).start()
        else:
            world.recv(0)
        world.barrier()
        return found

    assert "while another thread is in a collective" in run(body, 2)[0][0]


def test_where_processes_cannot_read_each_other_two_copies_give_the_same():
    need(compiled.core, "the compiled core")

    def body(job):
        with pytest.MonkeyPatch.context() as patch:
            if job.rank:  # as from another pid namespace
                patch.setattr(os, "getpid", os.getppid)
            group = job.world.split(0)
        x = np.arange(LENGTH) + job.rank
        group.all_to_all(x)
        return group._comm.shm.pids, [int(part[-1]) for part in group.all_to_all(x)]

    ends = [(None, [stop - 1, stop]) for stop in (LENGTH // 2, LENGTH)]
    assert run(body, 2) == ends


def test_torch_tensors_that_look_like_an_earlier_one_but_are_not():
    need(importlib.util.find_spec("torch"), "torch")

    def body(job):
        import torch

        world, plain = job.world, torch.tensor([3.0])
        for _ in range(3):
            assert world.all_reduce(plain) == 6
        negated = torch.tensor([3j]).conj().imag
        assert negated.is_contiguous() and world.all_reduce(negated) == -6
        assert world.all_reduce(torch.nn.Parameter(plain)) == 6
        assert world.all_reduce(torch.arange(5.0)[4:]) == 8
        freed, as_bytes = torch.ones(5)[4:], plain.byte()
        freed.untyped_storage().resize_(0)  # as FSDP does
        world.all_reduce(as_bytes), world.all_reduce(as_bytes)
        zeros, nibble = torch._efficientzerotensor(5)[4:], as_bytes.view(torch.uint4)
        for x in (plain.to_sparse(), plain.to("meta"), freed, zeros, nibble):
            assert isinstance(caught(world.all_reduce, x), rolemaker.MismatchError)
        assert "negated view" in str(caught(world.all_reduce, plain, out=negated))
        square = torch.arange(4).reshape(2, 2)
        kinds = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
        for dtype in (*kinds, torch.uint32, torch.bfloat16, torch.float16, torch.float64):
            for x in [square.to(dtype)] * 3 + [square.to(dtype).T, square[:0].to(dtype)]:
                got = world.all_gather(x)[1]
                assert got.dtype == dtype and got.tolist() == x.tolist()

    run(body, 2, timeout=120)


def test_a_torch_tensor_that_gets_new_storage_during_a_call_keeps_the_old_alive():
    need(importlib.util.find_spec("torch"), "torch")

    def body(job):
        import torch

        world, state = job.world, job.world._comm.group
        for _ in range(3):
            world.all_reduce(torch.ones(LENGTH))
        x, entered, reused = torch.ones(LENGTH), state.entered, []

        def offload():
            while state.entered == entered:
                time.sleep(0.001)
            x.data = torch.empty(0)
            reused.extend(torch.zeros(LENGTH) for _ in range(4))
            world.send(None, 1)

        if job.rank == 0:
            threading.Thread(target=offload).start()
        else:
            world.recv(0)
        return world.all_reduce(x).unique().tolist()

    assert run(body, 2, timeout=120) == [[2], [2]]


def test_repeated_torch_tensors():
    need(importlib.util.find_spec("torch"), "torch")

    def body(job):
        import torch

        world = job.world
        for length in (3, 300_000):
            for dtype in (torch.bfloat16, torch.float16, torch.int16, torch.float32):
                for seed in range(3):
                    random = torch.Generator().manual_seed(seed)
                    both = (torch.randn(2, length, generator=random) * 100).to(dtype)
                    x, total = both[job.rank], both.float().sum(0)
                    assert torch.equal(world.all_reduce(x), both.sum(0))
                    assert torch.equal(world.all_reduce(x, "max"), both.amax(0))
                    assert torch.equal(world.all_reduce(x, out=torch.empty(length)), total)
                    assert torch.equal(torch.stack(world.all_gather(x)), both)
                    shared = torch.from_numpy(world.empty(x.nbytes, "u1")).view(dtype).copy_(x)
                    assert torch.equal(world.all_reduce(shared, out=shared), total.to(dtype))
        x = torch.ones(2, dtype=torch.complex64) * 1j
        for each in (x, x, x.conj()):
            assert torch.equal(world.all_reduce(each), each * 2)
        versions = [world.all_reduce(x, out=x)._version for _ in range(3)]
        versions += [world.scatter([x, x], out=x)._version for _ in range(3)]
        pair = [x, x.clone()]
        versions += [world.all_reduce_many(pair, out=pair)[0]._version for _ in range(3)]
        ignored = torch.ones(1)
        world.broadcast(ignored if job.rank else x)
        ignored.resize_(1000)
        return versions == sorted(set(versions))

    assert run(body, 2, timeout=120) == [True, True]
