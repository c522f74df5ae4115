"""However a rank ends, the job ends rightly and the true cause is named."""

import importlib.util
import re
import sys

import pytest
from support import (
    LAUNCH,
    by_hand,
    execute,
    execute_all,
    free_port,
    mpirun,
    need,
    succeeded,
    write_script,
)

from rolemaker import PeerError
from rolemaker.testing import run

# What torch.distributed.init_process_group installs, without the time that torch takes to load.
SWAPPING_HOOK = """
import io
def swap_hook():
    def hook(*arguments, inner=sys.excepthook):
        real, sys.stderr = sys.stderr, io.StringIO()
        inner(*arguments)
        text, sys.stderr = sys.stderr.getvalue(), real
        real.write(text)
    sys.excepthook = hook
"""


def test_a_traceback_gets_past_hooks_that_swap_stderr(tmp_path):
    source = """
swap_hook()
job = rolemaker.init()
swap_hook()
{}["the cause"] if job.rank else job.barrier()
"""
    outcome = mpirun(2, write_script(tmp_path, SWAPPING_HOOK + source))
    assert outcome.status != 0
    assert re.search(r"worker 1 .* failed.*\nTraceback(.*\n)+KeyError: 'the cause'", outcome.stderr)


@pytest.mark.parametrize(
    "opening", ["job = rolemaker.init()\nif 1:", "with rolemaker.init() as job:"]
)
def test_sys_exit_ends_the_job_with_its_status(tmp_path, opening):
    source = f"""
{opening}
    time.sleep(600) if job.rank == 0 else job.barrier() if job.rank == 1 else sys.exit(3)
"""
    outcome = mpirun(3, write_script(tmp_path, source))
    assert (outcome.status, "Traceback" in outcome.stderr) == (3, False)
    assert re.search(r"worker 2 .* called sys.exit\(3\), so the job ends", outcome.stderr)


def test_only_a_rank_whose_status_is_hidden_warns(tmp_path):
    source = """
    job = rolemaker.init(warn_after=0.5)
    job.barrier()
    try:
        sys.exit(3)
    except SystemExit:
        pass
    if job.rank == 0:
        time.sleep(2.5)
    elif job.rank == 1:
        sys.exit(0)
    elif job.rank == 2:
        raise SystemExit(0)
    """
    outcome = mpirun(4, write_script(tmp_path, source))
    succeeded(outcome)
    assert re.findall(r"(worker \d) .* has ended with a status", outcome.stderr) == ["worker 2"]


def test_idle_threads_do_not_hide_a_deadlock(tmp_path):
    need(importlib.util.find_spec("tqdm"), "tqdm")
    source = """
    import concurrent.futures, tqdm
    job = rolemaker.init()
    pool, bar = concurrent.futures.ThreadPoolExecutor(), tqdm.tqdm(total=1)
    pool.submit(int).result()
    pool.submit(job.world.recv, 0).result() if job.rank else job.world.recv(1)
    """
    outcome = mpirun(2, write_script(tmp_path, source), timeout=30)
    assert "StallError: deadlock" in outcome.stderr


WRAPS = """
job = rolemaker.init()
if job.rank == 1:
    job.close()
    time.sleep(1)
    {}
try:
    job.barrier()
except rolemaker.PeerError:
    raise RuntimeError("wrapped") from None
"""


def test_a_wrapped_peer_error_is_not_the_cause_on_any_node(mpich, tmp_path):
    script = write_script(tmp_path, WRAPS.format("os._exit(5)"))
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "-n", 1]
    nodes = [([*LAUNCH, *options, "--node-rank", node, script], {}) for node in range(2)]
    for outcome in execute_all(nodes):
        assert outcome.status == 5
        assert re.search(r"the job failed, since .*rank 1.* exited with status 5", outcome.stderr)


def test_the_launcher_shows_a_hidden_peer_error_if_nothing_else_failed(mpich, tmp_path):
    outcome = execute([*LAUNCH, "-n", 2, write_script(tmp_path, WRAPS.format("sys.exit()"))])
    ending = outcome.stderr.partition("the job failed")[2]
    assert re.search(r"That came from:\n.*PeerError.*\n.*worker 1 .* closed the role maker", ending)


def test_a_collective_works_in_an_earlier_atexit_handler(tmp_path):
    source = """
    import atexit
    atexit.register(lambda: print(job.all_reduce(5)))
    job = rolemaker.init()
    """
    assert succeeded(mpirun(2, write_script(tmp_path, source))).split() == ["10", "10"]


def test_so_it_does_in_a_formed_world(mpich, tmp_path):
    source = (
        "import atexit\natexit.register(lambda: print(job.all_reduce(5)))\njob = rolemaker.init()"
    )
    command = [sys.executable, write_script(tmp_path, source)]
    outcomes = execute_all([(command, env) for env in by_hand(2)])
    assert list(map(succeeded, outcomes)) == ["10\n", "10\n"]


def test_closing_in_an_except_clause_is_no_failure():
    def body(job):
        try:
            job.barrier() if job.rank == 0 else next(iter(()))
        except StopIteration:
            job.close()
        except PeerError as error:
            return str(error)
        return None

    assert "closed the role maker" in run(body, 2)[0]


def test_a_killed_rank_keeps_its_half_line_and_memory_is_suggested(mpich, tmp_path):
    source = """
    job = rolemaker.init()
    if job.rank == 1:
        print("loading...", end="")
        os.kill(os.getpid(), 9)
    time.sleep(600)
    """
    outcome = execute([*LAUNCH, "-n", 2, write_script(tmp_path, source)])
    assert (outcome.status, outcome.stdout.strip()) == (137, "[worker 1] loading...")
    assert "was killed by SIGKILL. Running out of memory" in outcome.stderr


def test_os_exit_under_the_launcher_is_a_departure(mpich, tmp_path):
    source = """
    job = rolemaker.init()
    job.world.barrier()
    if job.rank == 1:
        job.world.send("last words", 0)
        job.world.isend(bytes(10**6), 0, "never received")
        os._exit(0)
    try:
        print(job.world.recv(1))
        job.world.barrier()
    except rolemaker.PeerError as error:
        print(error.missing)
    """
    outcome = execute([*LAUNCH, "-n", 2, write_script(tmp_path, source)])
    assert re.search(r"last words\n.*\[1\]\n", succeeded(outcome))
