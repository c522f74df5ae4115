"""Editing tables, backup workers and live statistics, with real servers."""

import contextlib
import itertools
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import caught

import rolemaker
from rolemaker import ps
from rolemaker.ps import arena
from rolemaker.testing import run


def listed(client, name):
    ids, rows = map(np.concatenate, zip(*client.items(name), strict=True))
    return np.sort(ids), rows[ids.argsort()]


def test_a_tables_whole_life_in_each_mode(path, tmp_path):
    tables = {"w": ps.Dense(700_000, ps.SGD(1)), "t": ps.Sparse(16, ps.SGD(1), init=-1)}
    ids = np.arange(40_000) * 7919
    rows = np.arange(ids.size * 16, dtype="f4").reshape(-1, 16)

    def work(job, client):
        assert_array_equal(listed(client, "t")[1], rows)
        assert (client.pull("t", ids + 1, create=False) == -1).all()
        before = client.ipull("w")
        client.sync()
        if job.is_first_worker():
            client.assign("w", np.full(700_000, 3))
            client.assign("t", 2 * rows[:20_000], ids[:20_000])
            client.remove("t", ids[10_000:30_000])
            assert set(client.pull("w")) == {3}
            assert client.pull("t", ids[[1, 10_000]], create=False)[:, 0].tolist() == [32, -1]
        client.sync()
        assert (set(before.wait()), set(client.pull("w"))) == ({5}, {3})
        assert_array_equal(listed(client, "t")[0], np.r_[ids[:10_000], ids[30_000:]])
        for _ in range(4):
            client.push_pull("t", np.ones((100, 16)), ids[:100], step=True)
        client.sync()
        if job.is_first_worker():
            assert client.evict("t", unused_for=2) == 19_900
        client.sync()
        assert_array_equal(listed(client, "t")[1], 2 * rows[:100] - 8)
        client.save(tmp_path, extra={"by": "a worker"})

    def body(job):
        for staleness in (0, 1, None):
            if job.is_server():
                ps.serve(
                    job, tables, staleness, warm_start={"w": np.full(700_000, 5), "t": (ids, rows)}
                )
            else:
                with ps.connect(job) as client:
                    work(job, client)

    run(body, 4, "server:2,worker:*", env=path)
    saved = ps.load(tmp_path)
    assert (saved.step, saved.extra) == (4, {"by": "a worker"})
    assert_array_equal(saved.tables["t"].values, 2 * rows[:100] - 8)


def test_synchronous_runs_with_edits_have_the_same_bits_whatever_the_timing_and_servers():
    tables = {
        "w": ps.Dense(50_000, ps.AdamW(0.1), wire="bfloat16"),
        "t": ps.Sparse(4, ps.FTRL(0.1), init=ps.Normal()),
    }

    def body(job):
        if job.is_server():
            return ps.serve(job, tables) and None
        data, timing, seen = np.random.default_rng(job.role_rank), np.random.default_rng(), []
        with ps.connect(job) as client:
            for step in range(25):
                ids = data.integers(step, step + 60, 20)
                calls = [
                    lambda: seen.extend(client.pull({"w": None, "t": ids}).values()),  # noqa: B023
                    lambda: client.push({"w": data.random(50_000), "t": (np.ones((20, 4)), ids)}),  # noqa: B023
                    lambda: client.assign("t", data.random((3, 4)), ids[:3]),  # noqa: B023
                    lambda: client.assign("w", data.random(50_000)),
                    lambda: client.remove("t", ids[2:5]),  # noqa: B023
                    lambda: client.evict("t", unused_for=1),
                ]
                for at in data.choice([0, 0, 1, 1, 2, 3, 4, 5], 4):
                    time.sleep(0.002 * timing.random())
                    calls[at]()
                client.step()
            client.sync()
            return b"".join(array.tobytes() for array in (*seen, *listed(client, "t")))

    first, second = (run(body, 3 + n, f"worker:3,server:{n}")[:3] for n in (1, 2))
    assert first == second


def test_a_quorum_counts_the_same_workers_on_every_server(path, tmp_path):
    """Each server's share has a count of each worker's pushes, and a sum of their values' ages."""
    tables = {"small": ps.Dense((3, 5), dtype="i8"), "large": ps.Dense((3, 20_000), dtype="i8")}
    last = 60

    def check(small, step):
        assert (small == small[0]).all()
        assert (small[0, :4].sum(), small[0, 4]) == (2 * step, 0)

    def fall_behind(client):
        while min(each.steps for each in client.server_stats()) < min(client.steps + 3, last):
            time.sleep(0.02)

    def work(job, client):
        chance, taken = np.random.default_rng(job.rank), 0
        small = client.pull("small")
        while client.steps < last:
            time.sleep(0.002 * chance.random())
            if job.role_rank == 3:
                fall_behind(client)
            change = np.zeros((3, 5), "i8")
            change[:, job.role_rank] = 1
            change[:, 4] = abs(small[:, :4].sum(1) - 2 * client.steps).sum()
            pushes, taken = {"small": change, "large": np.ones((3, 20_000), "i8")}, taken + 1
            if taken % 2:
                small = client.push_pull(pushes, step=True, pull="small")
            else:
                client.push(pushes)
                client.step()
                small = client.pull("small")
            if job.is_first_worker() and taken % 5 == 0:
                client.save(tmp_path)
                saved = ps.load(tmp_path)
                check(saved.tables["small"].values, saved.step)
        client.sync()
        assert (client.pull("large") == 2 * last).all()
        return taken, client.steps, client.pull("small")[0, job.role_rank]

    def body(job):
        if job.is_server():
            return ps.serve(job, tables, quorum=2)
        with ps.connect(job, readonly=not job.is_worker()) as client:
            if job.is_worker():
                return work(job, client)
            while client.is_training():
                check(client.pull("small"), client.steps)
                time.sleep(0.02)
        return None

    results = run(body, 8, "server:3,evaluator:1,worker:*", env=path, timeout=200)
    *servers, _, a, b, c, slow = results
    assert slow[0] <= last / 3
    for stats, (rank, (taken, steps, counted)) in itertools.product(
        servers, enumerate([a, b, c, slow], 4)
    ):
        assert (stats.steps, steps, stats.workers[rank].dropped) == (last, last, taken - counted)
        assert stats.workers[rank].iterations == taken


def test_a_late_worker_jumps_keeps_its_edits_and_is_not_needed():
    tables = {"w": ps.Dense(2), "t": ps.Sparse(1)}

    def body(job):
        if job.is_server():
            refusals = [caught(ps.serve, job, tables, k, quorum=q) for k, q in ((0, 4), (1, 2))]
            stats = ps.serve(job, tables, quorum=2, combine="mean")
            return stats.steps, stats.dropped, [str(each)[:18] for each in refusals]
        with ps.connect(job) as client:
            if job.role_rank == 2:
                client.push("w", [100, 100])
                client.server_stats()  # so the servers hold that push
            job.workers.barrier()
            for _ in range(5 * (job.role_rank < 2)):
                client.push_pull("w", [1, 1], step=True)
            job.workers.barrier()
            if job.role_rank == 2:
                client.assign("t", [[1]] * 4, range(4))
                client.push("w", [100, 100])
                client.step()
                assert client.steps == 5
            client.sync()
            return client.pull("w").tolist(), client.pull("t", range(4)).sum()

    results = run(body, 5, "server:2,worker:*")
    assert results[:2] == [(5, 2, ["quorum is 4, but a", "quorum closes sync"])] * 2
    assert results[2:] == [([5, 5], 4)] * 3


def test_statistics_tell_a_slow_worker_from_a_slow_server():
    def body(job):
        results = {}
        for staleness, slow in itertools.product((0, 2, None), ("server", "worker")):
            delay = 0.04 * ((job.role, job.role_rank) == (slow, 1))
            if job.is_server():
                rate = ps.SGD(lambda step, delay=delay: time.sleep(delay) or 1)
                ps.serve(job, {"w": ps.Dense(2, rate), "t": ps.Sparse(4)}, staleness)
                continue
            may_lag, began = slow == "worker" and staleness != 0, time.monotonic()
            with ps.connect(job) as client:
                for step in range(10):
                    time.sleep(delay)
                    if may_lag and delay and step == 9:
                        job.workers.barrier()  # until the other worker has seen it lag
                    client.push_pull("w", [1, 1], step=True)
                    client.pull("t", [step])
                live = client.server_stats()
                if may_lag and not delay:
                    job.workers.barrier()
                client.sync()
                results[staleness, slow] = live, *client.server_stats(), time.monotonic() - began
        return results

    first_worker = run(body, 4, "server:2,worker:*")[2]
    for (staleness, slow), (live, fast, other, elapsed) in first_worker.items():
        computing = [worker.computing for worker in fast.workers.values()]
        assert fast.tables["t"].rows + other.tables["t"].rows == 10
        if slow == "server":
            assert other.busy >= other.tables["w"].busy >= 0.4
            assert fast.busy < other.busy
            # Its delay is booked once. A loaded machine adds to both sides.
            assert max(computing[0], other.waited[2]) + 0.4 <= elapsed
        else:
            assert computing[1] >= 0.4
            before_the_barrier = live[0].workers[2].computing
            assert max(before_the_barrier, fast.busy, other.busy) < computing[1]
            assert live[0].workers[2].step == 10
            assert live[0].workers[3].lag == 0 if staleness == 0 else live[0].workers[3].lag >= 1


def test_each_id_travels_once_and_a_second_connect_is_refused():
    tables = {"deep": ps.Sparse(16), "wide": ps.Sparse(1, wire="float16")}
    ids = np.random.default_rng(0).zipf(1.3, (500, 100))
    distinct, places, counts = np.unique(ids.ravel(), return_inverse=True, return_counts=True)

    def body(job):
        for _ in range(2):
            if job.is_server():
                ps.serve(job, tables, None)
                continue
            with ps.connect(job) as client:
                refusal = caught(ps.connect, job)
                assert isinstance(refusal, rolemaker.ConfigError) and "close it" in str(refusal)
                pushes = {"deep": (np.ones((500, 100, 16)), ids), "wide": (ids[..., None] * 0, ids)}
                pulled = client.push_pull(pushes)["deep"]
                assert_array_equal(pulled[..., 5].ravel(), counts[places])
                moved = sum(client.stats.bytes_sent), sum(client.stats.bytes_received)
                assert moved == (distinct.size * (8 + 64 + 2), distinct.size * (64 + 2))

    run(body, 3, "server:2,worker:1")


@pytest.mark.one_path
def test_a_reader_sees_the_step_of_its_pull_and_adds_no_row(path):
    def body(job):
        if job.is_server():
            return ps.serve(job, {"w": ps.Dense(2), "t": ps.Sparse(1)}).rows["t"]
        with ps.connect(job, readonly=not job.is_worker()) as client:
            for _ in range(100):
                if job.is_worker():
                    client.push_pull("w", [1, 1], step=True)
                else:
                    assert set(client.pull({"w": None, "t": range(50)})["w"]) == {client.steps}
        return 0

    for servers in (1, 2):
        layout = f"server:{servers},evaluator:1,worker:1"
        assert not any(run(body, 2 + servers, layout, env=path, timeout=140))


def test_a_reply_that_is_still_being_read_keeps_its_values():
    class Adder:
        slots = 0

        def update(self, values, gradient, state, info):
            values += gradient

    tables = {"ours": ps.Dense(1_200_000), "own": ps.Dense(1_200_000, Adder())}

    def body(job):
        if job.is_server():
            return ps.serve(job, tables, None) and None
        with ps.connect(job) as client:
            ones = dict.fromkeys(tables, np.ones(1_200_000, "f4"))
            for _ in range(10):
                pulled = client.push_pull(ones)
                assert np.ptp(list(pulled.values())) == 0
            client.sync()
            return [set(each) for each in client.pull(list(tables))]

    assert run(body, 4, "server:1,worker:*")[1:] == [[{30}, {30}]] * 3


def test_pushes_in_the_arena_outlast_their_call_and_their_worker():
    """A synchronous server holds them. They come to more than the arena has room for."""
    ids = np.arange(30_000)

    def body(job):
        if job.is_server():
            return ps.serve(job, {"t": ps.Sparse(64), "u": ps.Sparse(64)}) and None
        client = ps.connect(job)
        pulls = [client.ipull("t", ids) for _ in range(3)]
        for turn in range(1, 8):
            client.push(dict.fromkeys("tu", (np.full((ids.size, 64), turn, "f4"), ids)))
            assert not client.pull("u", ids + turn).any()
        assert not any(each.wait().any() for each in pulls)
        if job.is_first_worker():
            return client.ipush("t", np.ones((ids.size, 64)), ids) and None  # and never closes
        client.step()
        return [set(np.unique(client.pull(name, ids))) for name in "tu"]

    assert run(body, 4, "server:2,worker:*")[3] == [{57}, {56}]


def test_repeated_requests_on_small_tables(path):
    """Some shares are empty, and together they are more than one packet holds."""
    tables = {str(size): ps.Dense(size, init=np.arange(size)) for size in (1, 2, *range(999, 1099))}
    tables |= {"wide": ps.Dense((2, 3), dtype="f8"), "odd": ps.Dense(5, dtype="i1")}

    def body(job):
        if job.is_server():
            return ps.serve(job, tables) and None
        with ps.connect(job) as client:
            out = np.zeros((3, 2)).T
            for names in (list(tables)[:-2], list(tables)[::-1]):
                before = client.pull(dict.fromkeys(names))
                for turn in range(1, 4):
                    ones = {name: np.ones(tables[name].shape, "i1") for name in names}
                    for name, pulled in client.push_pull(ones, step=True).items():
                        assert_array_equal(pulled, before[name] + turn, strict=True)
                        assert pulled.flags.owndata and pulled.flags.writeable
            assert client.ipull(["2", "1"]).wait()[0].tolist() == [6, 7]
            assert client.pull("wide", out=out) is out
            assert isinstance(caught(client.push, "2", [1, 1, 1]), rolemaker.ConfigError)
            assert isinstance(caught(client.pull, "2", [1]), rolemaker.ConfigError)
            return out.sum(), client.pull([]), client.pull({}), client.push({})

    assert run(body, 4, "server:3,worker:1", env=path)[3] == (18, [], {}, None)


def test_the_arena_is_reused_though_one_server_is_elsewhere():
    def body(job):
        if job.is_server():
            if job.role_rank == 1:
                arena.mapped = lambda offer: None  # as on another host
            return ps.serve(job, {"t": ps.Sparse(16)}) and None
        with ps.connect(job) as client:
            for _ in range(50):
                pulled = client.push_pull("t", np.ones((10_000, 16)), range(10_000), step=True)
            return set(pulled.ravel()), client._connection.pool._end < 8 << 20

    assert run(body, 3, "server:2,worker:1")[2] == ({50}, True)


def test_an_eviction_spares_a_row_that_is_assigned_in_its_step():
    def body(job):
        if job.is_server():
            return ps.serve(job, {"t": ps.Sparse(1, ps.Adagrad(1))}) and None
        with ps.connect(job) as client:
            client.push("t", [[1.5]], [7])
            for _ in range(3):
                client.step()
            if job.role_rank == 1:
                client.assign("t", [[10]], [7])
            job.workers.barrier()
            evicted = client.evict("t", unused_for=1)
            return evicted, client.push_pull("t", [[2]], [7], step=True).item()

    assert run(body, 3, "server:1,worker:2")[1:] == [(0, pytest.approx(10 - 4 / 5))] * 2


@pytest.mark.parametrize("quorum", [None, 2])
def test_a_failed_worker_ends_training_unless_a_quorum_remains(quorum):
    def body(job):
        if job.is_server():
            error = caught(ps.serve, job, {"w": ps.Dense(300_000)}, quorum=quorum)
            return job.close() or type(error)
        ones = np.ones(300_000, "f4")
        with contextlib.suppress(KeyError, rolemaker.PeerError), ps.connect(job) as client:
            if job.role_rank == 2:
                client.push("w", 100 * ones)
                raise KeyError
            time.sleep(0.5)  # so that a large push comes when the server knows of the failure
            for _ in range(3):
                client.push("w", ones)
                client.step()
            client.sync()
            return set(client.pull("w"))
        return None

    results = run(body, 5, "server:2,worker:*", timeout=40)
    if quorum:
        assert results == [type(None)] * 2 + [{6}, {6}, None]
    else:
        assert rolemaker.PeerError in results[:2] and results[2:] == [None] * 3
