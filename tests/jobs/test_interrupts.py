"""A caught interrupt, a signal handler's own call, and several threads."""

import functools
import itertools
import signal
import threading
import time

import numpy as np
import pytest
from interrupting import EachPlace, alarm
from support import caught

import rolemaker
from rolemaker import ps
from rolemaker.testing import run

LARGE = 40_000  # elements: past what travels eagerly


def test_a_receive_loses_nothing_wherever_it_is_interrupted():
    def body(job):
        world, tracer = job.world, EachPlace()
        if job.rank == 0:
            while order := world.recv(1):
                world.send(np.full(*order), 1)
            return None
        for length, has_out in itertools.product((3, LARGE), (False, True)):
            out = np.zeros(length, int) if has_out else None
            for value in itertools.count(1):
                world.send((length, value), 0)
                if not tracer.interrupts(functools.partial(world.recv, 0, out=out)):
                    assert (tracer.result == value).all()
                    break
                if has_out:
                    out[:] = -1
                assert (world.recv(0, timeout=20) == value).all()
                assert not has_out or (out == -1).all()
        world.send(None, 0)
        return len(tracer.places)

    assert run(body, 2)[1] > 150


def test_an_interrupted_send_arrives_as_it_was_or_not_at_all():
    def send_all(job):
        world, tracer, values = job.world, EachPlace(), itertools.count()
        certain = []
        for length, send in itertools.product((3, LARGE), (world.send, world.isend)):
            for value in values:
                x = np.full(length, value)
                is_interrupted = tracer.interrupts(functools.partial(send, x, 0))
                x[:] = -1
                if not is_interrupted:
                    certain.append(value)
                    break
        return certain

    def receive_all(job):
        got = []
        while not isinstance(caught(lambda: got.append(job.world.recv(1))), rolemaker.PeerError):
            pass
        return [np.unique(x).tolist() for x in got]

    got, certain = run(lambda job: send_all(job) if job.rank else receive_all(job), 2)
    values = [value for (value,) in got]  # so none is mixed with the later -1
    assert values == sorted(set(values))
    assert values[0] >= 0
    assert set(certain) < set(values)


def test_messages_survive_real_alarms():
    def body(job):
        world, count = job.world, 1500
        if job.rank == 0:
            return [world.send(np.full(LARGE if at % 8 else 1, at), 1) for at in range(count)] and 0
        got, alarms = [], 0
        while len(got) < count:
            with alarm(5e-4):
                while len(got) < count:
                    got.append(world.recv(0))
            alarms += 1
        return [(x.min(), x.max()) for x in got] == [(at, at) for at in range(count)], alarms > 20

    assert run(body, 2)[1] == (True, True)


def check_whole(client):
    """``plus`` gets only 1 and ``minus`` only -1, always together and with a step."""
    plus, minus = client.pull(["plus", "minus"], timeout=20)
    assert set(plus) == set(-minus) == {client.steps}


@pytest.mark.parametrize("how", ["each place", "alarms"])
def test_a_push_counts_on_all_servers_or_none(tmp_path, how):
    tables = {"plus": ps.Dense(LARGE * 2), "minus": ps.Dense(4)}

    def body(job):
        if job.is_server():
            return ps.serve(job, tables) and None
        tracer, out = EachPlace(), np.zeros(LARGE * 2, "f4")
        with ps.connect(job) as client:

            def trial(method, **options):
                pushes = {"plus": np.ones(LARGE * 2, "f4"), "minus": -np.ones(4, "f4")}
                call = functools.partial(method, pushes, step=True, pull="plus", **options)
                if how == "alarms":
                    with alarm(1e-3):
                        call()
                is_interrupted = how == "alarms" or tracer.interrupts(call)
                pushes["plus"][:] = out[:] = 99
                check_whole(client)
                assert (out == 99).all()
                return is_interrupted

            for method, options in [(client.push_pull, {"out": out}), (client.ipush_pull, {})]:
                for _ in range(100 if how == "alarms" else 10**6):
                    if not trial(method, **options):
                        break
            while how != "alarms" and tracer.interrupts(lambda: client.save(tmp_path)):
                check_whole(client)
            client.save(tmp_path, timeout=20)
        return client.steps

    steps = run(body, 3, "server:2,worker:*", timeout=120)[2]
    restored = ps.connect(rolemaker.init(), tables, restore=tmp_path)
    check_whole(restored)
    assert restored.steps == steps > 50


def test_a_prepared_or_sparse_push_counts_on_all_servers_or_none():
    tables, ids = {"small": ps.Dense(4), "rows": ps.Sparse(4)}, np.arange(1000)

    def body(job):
        if job.is_server():
            return ps.serve(job, tables) and None
        counts = dict.fromkeys(tables, 0)
        with ps.connect(job) as client:
            for name, its_ids, shape in (("small", None, 4), ("rows", ids, (1000, 4))):
                call = functools.partial(client.push_pull, name, np.ones(shape), its_ids, step=True)
                tracer, first = EachPlace("ps"), client.steps
                while tracer.interrupts(call):
                    pulled = client.pull(name, its_ids, timeout=20)
                    assert (pulled == client.steps - first).all()
                    counts[name] += 1
        return counts

    assert min(run(body, 3, "server:2,worker:*", timeout=120)[2].values()) > 100


@pytest.mark.parametrize(
    ("n", "env", "within"),
    [
        (2, {}, ["collectives", "backends/s", "backends/executor"]),
        (2, {"ROLEMAKER_TRANSPORT": "mpi"}, ["backends"]),
        (3, {"MPIR_CVAR_NUM_CLIQUES": "2"}, ["backends/hierarchical"]),
    ],
    ids=["shm", "plain", "hierarchical"],
)
def test_an_interrupted_collective_gives_nobody_a_wrong_value_or_a_locked_group(
    request, n, env, within
):
    """The tests above go through the messenger and the waits."""
    if n == 3:
        request.getfixturevalue("mpich")

    def attempt(job, tracer, name, length):
        with job.world.split(0) as group:
            x, out = np.ones(length), np.zeros(length)
            call = functools.partial(getattr(group, name), x, out=out)
            is_interrupted, error = False, None
            if job.rank == 0:
                is_interrupted = tracer.interrupts(call)
            else:
                error = caught(call)
            if not (is_interrupted or error):
                assert set(out) == {job.size if name == "all_reduce" else 1}
            x[:] = out[:] = -1
            assert "another thread" not in str(caught(group.barrier))
        is_interrupted = job.world.broadcast(is_interrupted)
        assert (out == -1).all()
        return is_interrupted

    def body(job):
        job._context.membership.grace = 0.0
        tracer = EachPlace(*within)
        for name, length in [("all_reduce", 3), ("all_reduce", LARGE), ("broadcast", LARGE)]:
            while attempt(job, tracer, name, length):
                pass
        return len(tracer.places)

    assert run(body, n, env=env, timeout=250)[0] > 50


def test_calls_from_a_signal_handler_work_or_say_to_set_a_flag(tmp_path):
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(4)}) and None
        errors = []

        def during(inner, outer):
            if job.is_first_worker():
                signal.signal(signal.SIGALRM, lambda *_: errors.append(caught(inner)))
                signal.setitimer(signal.ITIMER_REAL, 0.3)
            else:
                time.sleep(1)
            return outer()

        assert during(job.workers.barrier, lambda: job.workers.all_reduce(1)) == 2
        with ps.connect(job) as client:
            pull = functools.partial(client.push_pull, "w", [1, 1, 1, 1], step=True)
            assert during(lambda: client.save(tmp_path), pull).tolist() == [2] * 4
        return errors

    collective, save = run(body, 4, "server:2,worker:*")[2]
    assert "workers.barrier was called from a signal handler" in str(collective)
    assert "set a flag" in str(collective)
    assert "set a flag" in str(save) if save else (tmp_path / "manifest.json").exists()


def test_threads_share_a_client():
    tables = {str(at): ps.Dense(length, init=at) for at, length in enumerate((4, LARGE * 2, 9))}

    def body(job):
        if job.is_server():
            return ps.serve(job, tables, None) and None
        right = []
        with ps.connect(job) as client:

            def work(name):
                ones = np.ones(tables[name].shape)
                for turn in range(1, 101):
                    right.append(set(client.push_pull(name, ones)) == {int(name) + turn})

            threads = [threading.Thread(target=work, args=(name,)) for name in tables]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        return right

    assert run(body, 3, "server:2,worker:*")[2] == [True] * 300


def test_a_push_that_times_out_says_whether_it_was_sent():
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(LARGE)}) and None
        with ps.connect(job) as client:
            if job.is_first_worker():
                return job.workers.recv(1)
            x, errors = np.ones(LARGE, "f4"), []
            client.step()
            for _ in range(20):
                x[:] = 1
                errors.append(str(caught(client.push_pull, "w", x, timeout=0.02)))
                x[:] = 99
            job.workers.send(None, 0)
            client.step()
            sent = sum("This call was sent" in error for error in errors)
            assert (
                sum("Nothing of this call was sent" in error for error in errors) == 20 - sent > 0
            )
            return sent, set(client.pull("w"))

    sent, values = run(body, 3, "server:1,worker:*")[2]
    assert values == {sent}


def test_an_interrupt_while_a_group_is_set_up_strands_nobody_in_mpi():
    def body(job):
        create = job._context.new_comm

        def interrupted_first(*arguments):
            signal.raise_signal(signal.SIGINT)
            return create(*arguments)

        if job.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            job._context.new_comm = interrupted_first
        try:
            job.world.split(0).barrier()
        except (KeyboardInterrupt, rolemaker.PeerError) as error:
            return type(error).__name__, job.world.all_reduce(1)

    assert run(body, 2) == [("KeyboardInterrupt", 2), ("PeerError", 2)]
