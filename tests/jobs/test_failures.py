"""An uncaught exception, or a signal, ends the whole job."""

import pytest
from support import NOTE_MAPPED_FILES, files_left_by, mpirun, write_script


@pytest.mark.parametrize(
    "opening", ["job = rolemaker.init(L)\nif True:", "with rolemaker.init(L) as job:"]
)
def test_an_exception_ends_the_job_and_is_shown_once(tmp_path, path, opening):
    source = f"""
L = "symmetric"
print("before init")
{opening}
    print("after init")
    {NOTE_MAPPED_FILES}
    job.world.barrier()
    if job.rank == 3:
        raise KeyError("the cause")
    time.sleep(600) if job.rank == 0 else job.world.barrier()
"""
    script = write_script(tmp_path, source)
    outcome = mpirun(4, script, env=path)
    assert outcome.status != 0
    assert outcome.stdout.count("before init") == outcome.stdout.count("after init") == 4
    assert outcome.stderr.count("Traceback") == outcome.stderr.count("KeyError: 'the cause'") == 1
    assert "worker 1 (rank 3, host" in outcome.stderr
    assert not files_left_by(script)


@pytest.mark.parametrize(
    ("line", "shown"),
    [("1 / 0", "ZeroDivisionError:"), ("job.world.all_reduce([1] * job.rank)", "MismatchError:")],
)
def test_an_error_on_every_rank_is_shown_once(tmp_path, line, shown):
    outcome = mpirun(6, write_script(tmp_path, f"with rolemaker.init() as job:\n    {line}"))
    assert outcome.status != 0
    assert outcome.stderr.count(shown) == 1


def test_a_caught_exception_aborts_nothing(tmp_path):
    script = write_script(
        tmp_path,
        """
        try:
            with rolemaker.init() as job:
                if job.rank == 1:
                    raise KeyError
                time.sleep(1)
        except KeyError:
            pass
        print("done")
        """,
    )
    outcome = mpirun(2, script)
    assert (outcome.status, outcome.stdout.count("done"), outcome.stderr) == (0, 2, "")


def test_ctrl_c_ends_a_wait(tmp_path, path):
    script = write_script(
        tmp_path,
        """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = rolemaker.init()
        if job.rank == 0:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(600) if job.rank == 2 else job.world.barrier()
        """,
    )
    outcome = mpirun(3, script, env=path)
    assert outcome.status != 0
    assert outcome.stderr.count("Traceback") == outcome.stderr.count("KeyboardInterrupt") == 1


def test_a_rank_that_never_calls_init(tmp_path):
    source = """
    if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
        time.sleep(600)
    rolemaker.init(join_timeout=2)
    """
    outcome = mpirun(2, write_script(tmp_path, source))
    assert outcome.status != 0
    assert "not every process joined within 2 s" in outcome.stderr


def test_an_exception_is_shown_though_a_barrier_in_finally_fails_over_it(tmp_path):
    source = """
    job = rolemaker.init("server:1,worker:*")
    try:
        if job.is_worker():
            job.workers.all_reduce({}["the cause"] if job.rank == 2 else 1)
    finally:
        job.world.barrier()
    """
    outcome = mpirun(3, write_script(tmp_path, source))
    assert outcome.status != 0
    assert outcome.stderr.count("KeyError: 'the cause'") == 1


def test_peers_tell_of_an_exception_whose_own_traceback_comes_too_late(tmp_path):
    source = """
    job = rolemaker.init()
    try:
        with job.world.split(0) as group:
            {}["the cause"] if job.rank else group.barrier()
    finally:
        time.sleep(600 * job.rank)
    """
    outcome = mpirun(2, write_script(tmp_path, source))
    assert "left because of KeyError: 'the cause' (job.py:7)" in outcome.stderr


@pytest.mark.parametrize("first", ["rolemaker.init()", "with rolemaker.init(): pass"])
def test_a_second_init_on_one_rank_names_those_that_have_ended(tmp_path, first):
    source = f"""
{first}
if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "0":
    rolemaker.init()
"""
    outcome = mpirun(2, write_script(tmp_path, source))
    assert outcome.status != 0
    assert "cannot connect, since worker 1 (rank 1" in outcome.stderr
