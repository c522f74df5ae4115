"""Every wait ends in a result or a report. Promptness is measured in benchmarks/drill.py."""

import ctypes
import re
import threading
import time

import numpy as np
import pytest
from support import assert_quiet, caught, mpirun, succeeded, write_script

from rolemaker import PeerError, StallError
from rolemaker.testing import run


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def test_a_deadline_names_exactly_the_absentees(path):
    def body(job):
        world, spare = job.world, job.world.split(0)
        if job.rank == 1:
            spare.recv(0)
        elif job.rank == 3:
            hold_the_gil(4)
        first = caught(world.all_reduce, np.ones(10**5), timeout=1)
        if job.rank == 0:
            spare.send(None, 1)
        return first, caught(world.barrier), caught(world.send, 1, 0), spare.all_reduce(1)

    for first, later, message, total in run(body, 5, env=path):
        assert (type(first), first.missing, total) == (StallError, [1, 3], 5)
        assert "world.all_reduce (call 2 on this group) timed out after 1 s" in str(first)
        assert re.search(
            r"worker 1 \(rank 1, host \S+\) +waiting in world\[0\].recv at", str(first)
        )
        assert re.search(r"worker 3 \(rank 3, host \S+\) +no answer", str(first))
        assert "world.barrier is refused" in str(later)
        assert "world.send is refused" in str(message)


@pytest.mark.parametrize("is_caught", [True, False])
@pytest.mark.parametrize("culprit", [0, 3])
def test_a_stopped_rank_is_named_and_the_job_ends(tmp_path, path, is_caught, culprit):
    script = write_script(
        tmp_path,
        f"""
        import signal
        with rolemaker.init() as job:
            if job.rank == {culprit}:
                os.kill(os.getpid(), signal.SIGSTOP)
                signal.pause()  # Open MPI resumes it for a moment, as it ends the job
            try:
                job.world.barrier()
            except {"rolemaker.StallError" if is_caught else "KeyError"} as error:
                print(error.missing)
        """,
    )
    outcome = mpirun(4, script, env=path | {"ROLEMAKER_TIMEOUT": "1"})
    assert outcome.status != 0
    assert outcome.stdout.count(f"[{culprit}]") == 3 * is_caught
    assert outcome.stderr.count(f"worker {culprit} (rank {culprit}, host") == 1


def test_a_latecomer_never_gets_a_wrong_result(path):
    def body(job):
        calls = ["all_reduce", "all_gather", "broadcast"]
        cases = [(job.world.split(0), call, n) for call in calls for n in (1, 10**6)]
        job.world.barrier()
        if job.rank == 2:
            hold_the_gil(6)  # so it enters each call without having heard that it was given up
        outcomes = []
        for group, call, length in cases:
            x = np.ones(length)
            try:
                result = getattr(group, call)(x, timeout=5 if job.rank == 2 else 0.05)
                outcomes.append(bool(np.all(np.equal(result, 3 if call == "all_reduce" else 1))))
            except StallError as error:
                outcomes.append(2 in error.missing)
            x[:] = 99
        job.world.barrier()
        return outcomes

    assert run(body, 3, env=path) == [[True] * 6] * 3


@pytest.mark.parametrize("leaving", ["sys.exit(0)", "pass"])
def test_waiting_for_a_rank_that_ends(tmp_path, path, leaving):
    source = f"""
    job = rolemaker.init("symmetric")
    if job.rank == 3:
        time.sleep(0.3)
        {leaving}
    else:
        time.sleep(job.rank * 0.3)
        job.world.barrier()
    """
    outcome = mpirun(4, write_script(tmp_path, source), env=path)
    assert outcome.status != 0
    assert outcome.stderr.count("rolemaker.PeerError: world.barrier") == 1
    assert re.search(r"worker 1 \(rank 3, host \S+\) +ended", outcome.stderr)


def test_departure_ends_only_the_waits_that_need_it(path):
    def body(job):
        world, closing = job.world, job.world.split(0)
        if job.is_server():
            world.isend("last words", 1)
            world.isend(np.ones(10**6), 1)
            return job.close()
        if job.rank == 1:
            time.sleep(0.5)
            assert (world.recv(0), world.recv(0).sum()) == ("last words", 10**6)
        errors = [caught(world.recv, 0), caught(world.barrier), caught(world.send, 1, 0)]
        assert [(type(error), error.missing) for error in errors] == [(PeerError, [0])] * 3
        assert job.workers.all_reduce(1) == 2
        if job.rank == 2:
            time.sleep(0.5)
            closing.send("still here", 1)
            closing.close()
            return world.recv(1)
        assert closing.recv_any() == ("still here", 2)
        error = caught(closing.recv_any)
        world.send("done", 2)
        return error.missing, "closed the group" in str(error)

    assert run(body, 3, "server:1,worker:*", env=path) == [None, ([0, 2], True), "done"]


@pytest.mark.one_path
def test_a_rank_that_nobody_needs_may_end_early(tmp_path, path):
    source = """
    job = rolemaker.init("server:1,worker:*")
    if job.is_server():
        sys.exit(0)
    time.sleep(4)
    print(job.workers.all_reduce(111))
    """
    outcome = mpirun(3, write_script(tmp_path, source), env=path)
    assert (outcome.status, outcome.stdout.count("222")) == (0, 2)


def test_groups_entered_in_different_orders_are_a_deadlock(tmp_path, path):
    source = """
    job = rolemaker.init("server:1,worker:*")
    if job.is_first_worker():
        job.workers.barrier()
    job.world.barrier()
    """
    outcome = mpirun(5, write_script(tmp_path, source), env=path)
    assert outcome.status != 0
    assert outcome.stderr.count("rolemaker.StallError: deadlock") == 1
    assert re.search(r"worker 0 .* workers.barrier at job.py:6, for workers 1-3", outcome.stderr)
    assert re.search(r"and workers 1-3 .* world.barrier at job.py:7, for worker 0", outcome.stderr)


@pytest.mark.one_path
def test_messages_that_face_each_other_are_a_deadlock(path):
    def body(job):
        world, partner = job.world, job.rank ^ 1
        if job.rank == 4:  # a bystander that is not waiting
            while caught(world.recv, 0, timeout=0.1):
                pass
            return None
        if job.rank < 2:
            error = caught(world.recv, partner)
        else:
            error = caught(world.send, np.ones(10**5), partner)
        if job.rank == 0:
            world.send(None, 4)
        job.workers.barrier()
        return type(error), error.missing, "deadlock" in str(error)

    expected = [(StallError, [rank ^ 1], True) for rank in range(4)]
    assert run(body, 5, "worker:4,server:1", env=path) == [*expected, None]


@pytest.mark.one_path
def test_slow_but_correct_programs_are_never_called_deadlocked(path):
    """Each pair looks stuck for several surveys, and each in another way."""
    pause = 7

    def body(job):
        pair = job.world.split(job.rank // 2)
        case, other = job.rank // 2, 1 - pair.rank
        if pair.rank == 0:
            pair.send(pair.recv(other), other)
            return True
        if case == 0:  # another thread will send
            threading.Timer(pause, pair.send, (1, other)).start()
        elif case == 1:  # a timed wait will end
            assert caught(pair.recv, other, timeout=pause)
            pair.send(1, other)
        elif case == 2:  # it waits for a third that does not answer
            pair.send(job.world.recv(7), other)
        else:
            hold_the_gil(pause)
            job.world.send(1, 5)
            pair.send(1, other)
        return pair.recv(other) == 1

    assert run(body, 8, env=path) == [True] * 8


@pytest.mark.one_path
def test_constant_surveys_find_no_deadlock_in_a_busy_ring(path):
    def body(job):
        from rolemaker.health import survey

        survey.FIRST_SURVEY_AFTER = survey.CONFIRM_AFTER = 0.0
        survey.INTERVAL = survey.STAGGER_SECONDS = 0.0
        world, half = job.world, job.world.split(job.rank % 2)
        for lap in range(60):
            token = np.full(20_000 if lap % 2 else 1, lap)
            if job.rank == 0:
                world.send(token, 1)
            token = world.recv_any()[0]
            if job.rank:
                world.send(token, (job.rank + 1) % job.size)
            time.sleep(0.002 * (lap % job.size == job.rank))
            (half if lap % 3 else world).barrier()
        return int(token[0]), world.all_reduce(job._context.stalls.surveyor.count) > 20

    assert run(body, 6, env=path, timeout=200) == [(59, True)] * 6


@pytest.mark.one_path
def test_a_long_wait_is_logged_once_and_only_while_nothing_moves(tmp_path, path):
    script = write_script(
        tmp_path,
        """
        job = rolemaker.init("server:3,worker:*", warn_after=2)
        if job.is_worker():
            for _ in range(60):
                time.sleep(0.1)
                job.workers.barrier()
        job.world.barrier()
        if job.rank == 4:
            time.sleep(9)
        job.world.barrier()
        """,
    )
    outcome = mpirun(5, script, env=path)
    assert outcome.status == 0
    # On a busy machine, connecting may itself be a long wait.
    (warning,) = [
        text for text in outcome.stderr.split("rolemaker: ") if "world.barrier at" in text
    ]
    head, absentee, *_, history = warning.splitlines()
    assert history.endswith("world.barrier #1")
    assert "world.barrier at job.py:12 has waited" in head
    assert re.fullmatch(r" +worker 1 \(rank 4, host \S+\) +last seen at job.py:11", absentee)


@pytest.mark.one_path
def test_a_test_that_fails_on_one_rank_ends_pytest(tmp_path, path):
    source = """
    def test_one():
        job = rolemaker.init()
        assert job.rank != 1, "the real failure"
        job.world.barrier()

    def test_two():
        rolemaker.init().world.barrier()
    """
    script = write_script(tmp_path, source, "test_inner.py")
    outcome = mpirun(3, "-m", "pytest", "-q", "-p", "no:cacheprovider", script, env=path)
    assert outcome.status != 0
    assert "AssertionError: the real failure" in outcome.stdout


def test_closing_a_group_releases_peers_and_own_threads():
    def body(job):
        unused, own = job.group("worker", "server"), job.world.split(0)
        if job.rank == 1:
            request = unused.isend(np.ones(10**6), unused.rank_of("server"))
            assert caught(unused.barrier).missing == [0]
            assert isinstance(caught(request.test), PeerError)
            return job.world.barrier()
        errors = []
        listener = threading.Thread(target=lambda: errors.append(caught(own.recv_any)))
        listener.start()
        time.sleep(0.5)
        unused.close()
        own.close()
        listener.join()
        job.world.barrier()
        return str(errors[0])

    assert "closed" in run(body, 2, "symmetric")[0]


def test_a_small_send_needs_nothing_of_its_receiver():
    def body(job):
        if job.rank == 0:
            return [job.world.send(np.ones(4000), 1, timeout=0.01) for _ in range(50)]
        hold_the_gil(2)
        return sum(job.world.recv(0).sum() for _ in range(50))

    assert run(body, 2) == [[None] * 50, 200_000]


def test_daemon_threads_may_wait_on_at_exit(tmp_path):
    source = """
    import threading
    job = rolemaker.init()
    for tag in range(8):
        threading.Thread(target=job.world.recv, args=(job.rank, tag), daemon=True).start()
    job.barrier()
    """
    assert_quiet(mpirun(3, write_script(tmp_path, source)))


def test_an_ended_rank_names_a_peer_that_it_gave_up_on(tmp_path):
    source = """
    job = rolemaker.init(warn_after=1)
    try:
        time.sleep(4) if job.rank else job.world.recv(1, timeout=0.1)
    except rolemaker.StallError:
        pass
    """
    outcome = mpirun(2, write_script(tmp_path, source))
    assert outcome.status == 0
    assert len(re.findall(r"for worker 1 .* missed a message's deadline", outcome.stderr)) == 1


def test_heartbeats_of_another_thread_do_not_silence_the_warning(tmp_path):
    source = """
    import threading
    job = rolemaker.init(warn_after=1)

    def beat():
        for _ in range(60):
            job.world.send(None, job.rank, "beat")
            time.sleep(0.1)
        job.world.send(None, 1 - job.rank, "result")

    threading.Thread(target=beat).start()
    job.world.recv(1 - job.rank, "result")
    """
    outcome = mpirun(2, write_script(tmp_path, source))
    assert outcome.status == 0
    assert "world.recv(tag='result') at job.py:14 has waited" in outcome.stderr


def test_closing_a_group_under_another_threads_collective():
    def body(job):
        group = job.world.split(0)
        if job.rank == 0:
            threading.Timer(0.5, group.close).start()
        error = None if job.rank else caught(group.barrier)
        job.world.barrier()
        return str(error)

    assert "was waiting when this process closed the group" in run(body, 2)[0]


def test_a_deadlock_report_names_those_who_left():
    def body(job):
        return None if job.rank == 2 else str(caught(job.world.recv_any))

    report = run(body, 3)[0]
    assert re.search(r"worker 0 \(.* in world.recv_any at \S+, for worker 1\n", report)
    assert re.search(r"worker 2 \(.* has gone: ended", report)


def test_a_deadlock_that_another_thread_might_break_is_logged_as_probable(tmp_path):
    source = """
    import logging, threading
    job, logged = rolemaker.init(), threading.Event()
    logging.getLogger("rolemaker").addFilter(lambda record: logged.set() or True)
    if job.rank == 0:
        threading.Thread(target=lambda: logged.wait(40) and job.world.send(None, 1)).start()
    job.world.recv(1 - job.rank)
    job.world.send(None, 0)
    """
    outcome = mpirun(2, write_script(tmp_path, source))
    assert (outcome.status, outcome.stderr.count("probable deadlock")) == (0, 1)
    assert re.search(r"worker 1 .* in world.recv at job.py:9, for worker 0", outcome.stderr)


def test_one_who_gave_up_and_left_is_not_blamed_by_those_who_had_not_heard_why(tmp_path):
    """In a large job a farewell may overtake the news of a failure, which takes other ways."""
    source = """
    from rolemaker.health import control, membership
    tell = control.Topic.tell
    control.Topic.tell = lambda topic, ranks, news: (
        isinstance(news, membership._Revoked) or tell(topic, ranks, news)
    )
    job = rolemaker.init()
    job.world.barrier()
    if job.rank == 2:
        sys.exit()
    for call in [lambda: job.world.recv(1), job.world.barrier][job.rank:]:
        try:
            call()
        except rolemaker.PeerError as error:
            missing = error.missing
    print(missing)
    """
    assert succeeded(mpirun(3, write_script(tmp_path, source))).split() == ["[2]", "[2]"]


def test_the_overlay_of_a_large_job_on_real_ranks(tmp_path):
    """With so few neighbours, most ranks hear of a departure only by following."""
    source = """
    from rolemaker.health import overlay
    overlay.FANOUT = 2
    overlay.neighbours = lambda members, rank: {members[members.index(rank) - 1]}
    job = rolemaker.init()
    group = job.world.split(0)
    if job.rank == 2:
        group.send("last words", 4)
        sys.exit()
    if job.rank == 4:
        assert group.recv(2) == "last words"
    for call in (lambda: group.recv(2), job.world.barrier):
        try:
            call()
        except rolemaker.PeerError as error:
            print(error.missing)
    """
    outcome = mpirun(6, write_script(tmp_path, source))
    assert (outcome.status, outcome.stdout.count("[2]"), outcome.stderr) == (0, 10, "")
