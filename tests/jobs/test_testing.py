import os
import signal
import subprocess
import threading
import time

import pytest
from support import is_running

from rolemaker import ConfigError, LaunchError, StallError
from rolemaker.testing import run


def test_results_come_by_rank_and_prints_are_passed_on(capsys):
    factor = 10
    assert run(lambda job: print("hello") or job.rank * factor, 3) == [0, 10, 20]
    assert capsys.readouterr().out.count("hello") == 3


def test_the_first_failure_is_raised_with_its_traceback():
    def body(job):
        with job:
            assert job.rank != 1, "the cause"
            job.world.barrier()

    with pytest.raises(AssertionError, match="the cause") as info:
        run(body, 4, "symmetric")
    assert "on worker 0 (rank 1)" in str(info.value.__cause__)
    assert f'File "{__file__}", line 23, in body' in str(info.value.__cause__)


def test_a_timeout_leaves_no_process(tmp_path):
    def body(job):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / str(job.rank)).write_text(f"{os.getpid()} {child.pid}")
        job.world.barrier()
        if job.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    for timeout in (4, 16, 64):  # a busy machine may use up a short one in starting the ranks
        with pytest.raises(StallError, match="no result came from rank") as info:
            run(body, 2, timeout=timeout)
        if 0 not in info.value.missing:
            break
    assert list(info.value.missing) == [1]
    pids = [int(pid) for path in tmp_path.iterdir() for pid in path.read_text().split()]
    assert (len(pids), any(map(is_running, pids))) == (4, False)


def test_a_rank_that_dies_is_reported():
    with pytest.raises(LaunchError, match="no result came from rank"):
        run(lambda job: os.kill(os.getpid(), signal.SIGKILL) if job.rank else time.sleep(600), 2)


def test_a_function_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent"):
        run(lambda job: lock.locked(), 1)
