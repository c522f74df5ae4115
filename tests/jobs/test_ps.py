import contextlib
import ctypes
import math
import os
import re
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import caught, mpirun, succeeded, write_script

import rolemaker
from rolemaker import ps
from rolemaker.ps import parts
from rolemaker.testing import run

IDS = np.array([3, -7, 2**60 + 1, 2**60, 3, 0])


def model():
    return {
        "w": ps.Dense((301, 200), ps.Adam(0.01), init=ps.Normal(), seed=1),
        "emb": ps.Sparse(4, ps.Adagrad(0.1), init=ps.Uniform(-1, 1)),
    }


def gradients(pulled, worker, step):
    noise = np.random.default_rng([worker, step])
    return {
        name: values + noise.normal(size=values.shape).astype("f4")
        for name, values in pulled.items()
    }


def train(job, steps, restore=None, save=None):
    if job.is_server():
        return ps.serve(job, model(), 0, combine="mean", restore=restore) and None
    with ps.connect(job) as client:
        pulled = client.pull({"w": None, "emb": IDS})
        while client.steps < steps:
            time.sleep(0.01 * np.random.default_rng().random())
            changes = gradients(pulled, job.role_rank, client.steps)
            pulled = client.push_pull({"w": changes["w"], "emb": (changes["emb"], IDS)}, step=True)
        if save:
            client.save(save)
    return pulled


def test_synchronous_training_is_reproducible_restorable_and_equals_serial(path, tmp_path):
    first_half = run(lambda job: train(job, 4, save=tmp_path), 5, "server:3,worker:*", env=path)
    assert first_half[-1] is not None
    resumed, straight = run(
        lambda job: (train(job, 8, restore=tmp_path), train(job, 8)),
        4,
        "worker:2,server:2",
        env=path,
    )[0]
    serial = ps.connect(rolemaker.init(), model())
    for step in range(8):
        pulled = serial.pull({"w": None, "emb": IDS})
        a, b = (gradients(pulled, worker, step) for worker in range(2))
        serial.push({"w": (a["w"] + b["w"]) / 2, "emb": ((a["emb"] + b["emb"]) / 2, IDS)})
        serial.step()
    for name, expected in serial.pull({"w": None, "emb": IDS}).items():
        assert_array_equal(resumed[name], straight[name])
        assert_allclose(straight[name], expected, atol=1e-5)


def test_tables_of_several_pieces(path, tmp_path):
    class UnitSteps:
        slots = 0

        def update(self, values, gradient, state, info):
            values -= gradient / gradient.max()

    ramp = np.arange(1.0, 600_002)  # two pieces and a little
    tables = {
        "momentum": ps.Dense(ramp.size, ps.SGD(0.5, 0.5), dtype="f8"),
        "whole": ps.Dense(ramp.size, UnitSteps(), dtype="f8"),
    }

    def work(client):
        both = dict.fromkeys(tables, ramp)
        client.ipush(both)
        client.ipush(both)
        after_three = client.push_pull(both)
        client.push(both)
        client.save(tmp_path)
        return after_three

    def body(job):
        if job.is_server():
            return ps.serve(job, tables, None) and None
        with ps.connect(job) as client:
            return work(client)

    def check(pulled, momentum, whole):
        assert_array_equal(pulled["momentum"], momentum * ramp)
        assert_allclose(pulled["whole"], whole * ramp / ramp[-1])

    def alone(**options):
        return ps.connect(rolemaker.init(), tables, staleness=None, **options)

    for start in (lambda: run(body, 2, "symmetric", env=path)[1], lambda: work(alone())):
        check(start(), -2.125, -3)
        check(alone(restore=tmp_path).pull(dict.fromkeys(tables)), -3.0625, -4)


def test_each_mode_keeps_its_bound_with_a_straggler(path):
    def body(job):
        lags = {}
        for staleness in (0, 3, None):
            if job.is_server():
                stats = ps.serve(job, {"counts": ps.Dense(2)}, staleness, combine="mean")
                assert (stats.steps, stats.requests > 20) == (20, True)
                lags[staleness] = max(stats.staleness)
                continue
            with ps.connect(job) as client:
                if staleness is None and job.is_first_worker():
                    job.workers.recv(1)  # the other must be able to finish alone
                for step in range(20):
                    if job.is_first_worker() and step == 5:
                        if staleness == 3:
                            job.workers.recv(1)  # the other is as far ahead as it may be
                        time.sleep(0.3)  # in which it would go further, if nothing held it
                    lags[staleness] = max(
                        lags.get(staleness, 0), step - 2 * client.pull("counts").min()
                    )
                    if (staleness, step, job.role_rank) == (3, 8, 1):
                        job.workers.send(None, 0)
                    client.push("counts", np.eye(2)[job.role_rank])
                    client.step()
                if staleness is None and not job.is_first_worker():
                    job.workers.send(None, 0)
                client.sync()
                assert client.pull("counts").tolist() == [10, 10]
        return lags

    server, _, _, fast = run(body, 4, "server:2,worker:*", env=path)
    assert server == fast == {0: 0, 3: 3, None: 19}


def test_workers_that_end_early_never_push_or_forget_to_close(path):
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(100_000)}).steps
        if job.rank == 1:
            return None  # never connects
        client = ps.connect(job, readonly=job.role == "evaluator")
        if job.role == "evaluator":
            client.sync()
            return client.pull("w")[-1]
        if job.rank == 2:
            return client.close()
        for _ in range(3):
            client.push("w", np.ones(100_000))
            client.step()
        if job.rank == 3:
            time.sleep(0.5)
            client.ipush("w", np.full(100_000, 100.0))
        return None

    results = run(body, 6, "server:1,worker:*,evaluator:1", env=path)
    assert (results[0], results[-1]) == (3, 106)


class Recorder:
    slots = 0

    def update(self, values, gradient, state, info):
        values[:] = info.staleness


def test_an_own_optimizer_requests_that_overlap_and_measurements(path):
    def body(job):
        pair = job.world.split(job.role != "logger")
        if job.role == "logger":
            return None
        if job.is_server():
            tables = {"seen": ps.Dense(1, Recorder()), "big": ps.Dense(300_000)}
            return ps.serve(job, tables, None, group=pair)
        with ps.connect(job, group=pair) as client:
            client.pull("seen")
            for _ in range(3):
                client.push("seen", [0])
            assert client.pull("seen") == 2
            x, pending = np.ones(300_000, "f4"), []
            for _ in range(40):
                pending.append(client.ipush_pull("big", x))
                x += 1
            while not pending[-1].test():
                pass
            assert [set(each.wait()) for each in pending] == [
                {n * (n + 1) / 2} for n in range(1, 41)
            ]
            assert isinstance(caught(client.push, "big", x[1:]), rolemaker.ConfigError)
            assert client.pull("big", out=x) is x
        return client.stats

    server, client, _ = run(body, 3, "server:1,worker:1,logger:1", env=path)
    assert [server.bytes_received] == client.bytes_sent == [12 + 40 * 1_200_000]
    assert ([server.bytes_sent], [server.requests]) == (client.bytes_received, client.requests)
    assert client.waited > 0


def test_a_fast_worker_is_held_back():
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(10)}).waited[2] > 0
        with ps.connect(job) as client:
            if job.is_first_worker():
                return job.workers.recv(1)
            while not (error := caught(client.step, timeout=1)):
                pass
            job.workers.send(client.steps, 0)
            return error.missing

    assert run(body, 3, "server:1,worker:*") == [True, 17, [0]]


def test_a_client_that_fails_with_a_full_window_still_closes():
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(1)}) and job.world.barrier()
        with contextlib.suppress(rolemaker.StallError), ps.connect(job) as client:
            assert client.ipull("w").wait() == 0
            while not job.is_first_worker():
                client.step(timeout=0.5)
            job.workers.recv(1)
        if not job.is_first_worker():
            job.workers.send(None, 0)
        job.world.barrier()  # serve would never return if the close had been dropped
        return client.steps

    assert run(body, 3, "server:1,worker:*") == [None, 0, 17]


@pytest.mark.parametrize("leaves", ["client", "job", "before connecting"])
def test_nothing_is_trained_or_saved_without_a_worker_that_failed(tmp_path, leaves):
    tables = {"w": ps.Dense(1)}

    def train(client, fails_at):
        while client.steps < 10:
            if client.steps == fails_at:
                raise KeyError("the cause")
            client.push_pull("w", [1], step=True)
            client.save(tmp_path) if fails_at is None else None

    def work(job, fails_at):
        if fails_at and leaves == "before connecting":
            raise KeyError("the cause")
        client = ps.connect(job)
        with client if leaves == "client" else contextlib.nullcontext():
            train(client, fails_at)

    def body(job):
        try:
            with job:
                return (
                    ps.serve(job, tables)
                    if job.is_server()
                    else work(job, (job.rank == 2 and 5) or None)
                )
        except (KeyError, rolemaker.PeerError) as error:
            return error

    error = run(body, 3, "server:1,worker:*")[0]
    assert re.search(r"worker 1 .* because of KeyError: 'the cause' \(test_ps.py:", str(error))
    if leaves == "before connecting":
        assert not list(tmp_path.iterdir())
    else:
        client = ps.connect(rolemaker.init(), tables, restore=tmp_path)
        assert (client.steps, client.pull("w")) == (5, 10)


def test_an_evaluator_that_is_not_read_only_is_named(tmp_path):
    source = """
    from rolemaker import ps
    job = rolemaker.init("server:1,evaluator:1,worker:1", warn_after=1)
    if job.is_server():
        sys.exit(ps.serve(job, {"w": ps.Dense(1)}) and 0)
    with ps.connect(job) as client:
        if job.is_worker():
            client.push_pull("w", [1], step=True)
        for _ in range(30 * (not job.is_worker())):
            time.sleep(0.1)
            client.pull("w")
        try:
            client.is_training()
        except rolemaker.ConfigError as error:
            print(error)
    """
    outcome = mpirun(3, write_script(tmp_path, source))
    assert succeeded(outcome).count("readonly=True") == 2
    assert len(re.findall(r"evaluator 0 .* went on pulling", outcome.stderr)) == 1


@pytest.mark.one_path
def test_checkpoints_are_consistent_while_others_push(path, tmp_path):
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(2)}, None) and None
        with ps.connect(job) as client:
            for turn in range(200):
                client.push("w", [1, 1])
                if turn % 20 == 0 and job.role_rank < 2:
                    client.save(tmp_path / f"{job.role_rank}-{turn}")
        return None

    run(body, 5, "server:2,worker:*", env=path)
    saved = [
        ps.connect(rolemaker.init(), {"w": ps.Dense(2)}, restore=folder).pull("w")
        for folder in tmp_path.iterdir()
    ]
    assert len(saved) == 20
    assert all(first == second > 0 for first, second in saved)


def test_a_kill_while_saving_leaves_the_last_checkpoint_whole(tmp_path):
    def body(job):
        if job.is_server():
            as_bytes = parts.as_bytes

            def die_in_the_second(batch):
                if batch[0] == 2 and job.role_rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                return as_bytes(batch)

            parts.as_bytes = die_in_the_second
            ps.serve(job, {"w": ps.Dense(2)})
        with ps.connect(job) as client:
            for _ in range(2):
                client.push_pull("w", [1, 1], step=True)
                client.save(tmp_path)

    with pytest.raises(rolemaker.LaunchError):
        run(body, 3, "server:2,worker:*")
    client = ps.connect(rolemaker.init(), {"w": ps.Dense(2)}, restore=tmp_path)
    assert (client.steps, client.pull("w").tolist()) == (1, [1, 1])


@pytest.mark.one_path
def test_a_paused_server_is_named_with_no_timeout_set(tmp_path, path):
    source = """
    import signal
    from rolemaker import ps
    job = rolemaker.init("server:2,worker:*")
    if job.is_server():
        pause = lambda step: job.rank and os.kill(os.getpid(), signal.SIGSTOP) or 0
        ps.serve(job, {"w": ps.Dense(2, ps.SGD(pause))})
    ps.connect(job).push_pull("w", [1, 1], step=True)
    """
    outcome = mpirun(3, write_script(tmp_path, source), env=path | {"ROLEMAKER_HOST_TIMEOUT": 2})
    assert outcome.status != 0
    assert "gave up on server 1 (rank 1" in outcome.stderr


def test_a_client_that_was_suspended_does_not_blame_its_server(tmp_path):
    source = """
    import signal, subprocess
    from rolemaker import ps
    job = rolemaker.init("server:1,worker:1")
    server, client = job.all_gather(os.getpid())
    if job.is_server():
        sys.exit(ps.serve(job, {"w": ps.Dense(1)}) and 0)
    with ps.connect(job) as connection:
        os.kill(server, signal.SIGSTOP)
        steps = "sleep 3; kill -STOP $0; sleep 8; kill -CONT $0; sleep 2; kill -CONT $1"
        shell = subprocess.Popen(["sh", "-c", steps, str(client), str(server)])
        print(connection.pull("w"))
    shell.wait()
    """
    outcome = mpirun(2, write_script(tmp_path, source), env={"ROLEMAKER_HOST_TIMEOUT": 7})
    assert succeeded(outcome) == "[0.]\n"


def test_an_evaluator_follows_training_and_settings_must_agree():
    tables = {"w": ps.Dense(1)}

    def body(job):
        if job.is_server():
            return [ps.serve(job, tables, staleness).steps for staleness in (None, 0)]
        options = {"staleness": 0, "combine": "mean", "restore": "saved"}
        refusal = caught(ps.connect, job, {"w": ps.Dense(2)}, **options)
        with ps.connect(job, tables, readonly=not job.is_worker()) as client:
            for _ in range(5 * job.is_worker()):
                client.push_pull("w", [1], step=True)
            while not job.is_worker() and client.is_training():
                assert client.pull("w") >= client.steps
            return client.steps, "staleness, combine, restore, the table 'w'" in str(refusal)

    assert run(body, 3, "server:1,worker:1,evaluator:1") == [[0, 5], (5, True), (5, True)]


@pytest.mark.one_path
def test_a_reader_never_sees_a_torn_table_and_may_sync_late(path):
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(2)}) and None
        with ps.connect(job, readonly=not job.is_worker()) as client:
            pulls = []
            for _ in range(300):
                if job.is_worker():
                    client.push("w", [1, 1])
                    client.step()
                else:
                    pulls.append(client.pull("w"))
            time.sleep(0.5 * (not job.is_worker()))
            client.sync()
            job.barrier(["worker", "evaluator"])
        return all(first == second for first, second in pulls)

    assert run(body, 4, "server:2,worker:1,evaluator:1", env=path, timeout=200)[-1] is True


def test_a_client_with_no_time_limit_waits_for_a_server_that_holds_the_gil():
    def body(job):
        if job.is_server():
            busy = ps.SGD(lambda step: ctypes.PyDLL(None).sleep(8) + 1)
            return ps.serve(job, {"w": ps.Dense(1, busy)}) and None
        with ps.connect(job) as client:
            return client.push_pull("w", [1], step=True, timeout=math.inf).tolist()

    assert run(body, 2, "symmetric", env={"ROLEMAKER_HOST_TIMEOUT": "1"})[1] == [-1]


def test_a_job_ends_though_its_server_gave_up_with_a_large_push_held():
    def body(job):
        if job.is_server():
            error = caught(ps.serve, job, {"w": ps.Dense(100_000)}, timeout=1)
            job.barrier()
            return type(error)
        client = ps.connect(job)
        if job.is_first_worker():
            client.step()
            client.ipush("w", np.ones(100_000))
        return job.barrier()

    assert run(body, 3, "server:1,worker:*", timeout=30)[0] is rolemaker.StallError
