"""on_failure="continue". benchmarks/drill.py tries many more moments, and measures the recovery."""

import ast
import os
import re
import signal
import sys
import textwrap

import pytest
from support import (
    LAUNCH,
    ROOT,
    by_hand,
    environment,
    eventually,
    execute,
    execute_all,
    free_port,
    is_mpich,
    mpirun,
    succeeded,
    write_script,
)

from rolemaker.mpi import launcher, ulfm
from rolemaker.testing.processes import ProcessSet

CONTINUE = [*LAUNCH, "--on-failure", "continue"]
EXAMPLES = {"PYTHONPATH": ROOT / "examples"}


def script_of(folder, source):
    head = "import numpy as np\nfrom rolemaker import ps\ndie = lambda: os.kill(os.getpid(), 9)\n"
    return write_script(folder, head + textwrap.dedent(source))


def results(*outcomes):
    """What the processes printed after RESULT."""
    output = "".join(map(succeeded, outcomes))
    return [ast.literal_eval(text) for text in re.findall(r"RESULT (.*)", output)]


def losses(*outcomes):
    pattern = r"rolemaker: lost (\w+ \d+) \(rank \d+, host \S+\), which (.*)"
    return re.findall(pattern, "".join(outcome.stderr for outcome in outcomes))


def expected_refusal():
    """For the old libraries among those of .ci/test-libraries."""
    library = os.environ.get("EXPECTED_MPI")
    if library in ("MPICH 3.4", "MPICH 4.0"):
        return "Use MPICH 4.3 or newer"
    return "Before version 5" if library == "Open MPI 4.1" else None


SHRINKING = """
job = rolemaker.init(on_failure="continue")
group, x = job.world, np.full(300_000, job.rank)
for victim in (0, 2):
    try:
        group.barrier()
        if job.rank == victim:
            {fault}
        while True:
            group.all_reduce(x)
    except rolemaker.PeerError as error:
        assert error.missing == [victim] and victim in job.failed, error
    group = group.shrink()
print("RESULT", (group.members, job.failed, set(group.all_reduce(x).tolist())))
"""
SHRUNK = [((1, 3), (0, 2), {4})] * 2


@pytest.mark.every_mpi
@pytest.mark.parametrize("transport", ["auto", "mpi"], ids=["shm", "plain"])
def test_survivors_shrink_twice(tmp_path, transport):
    script = script_of(tmp_path, SHRINKING.format(fault="die()"))
    outcome = execute([*CONTINUE, "-n", 4, script], {"ROLEMAKER_TRANSPORT": transport})
    if refusal := expected_refusal():
        assert outcome.status
        assert refusal in outcome.stderr
        return
    assert results(outcome) == SHRUNK
    assert sorted(name for name, _ in losses(outcome)) == ["worker 0", "worker 2"]
    assert "MPI_ERR" not in outcome.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("1 / 0", "ZeroDivisionError"), ("sys.exit(7)", r"sys\.exit\(7\)"), ("die()", "SIGKILL|died")],
)
def test_each_loss_is_logged_once_with_its_cause(tmp_path, fault, cause):
    script = script_of(tmp_path, SHRINKING.format(fault=fault))
    outcome = execute([*LAUNCH, "-n", 4, script] if is_mpich() else [*CONTINUE, "-n", 4, script])
    assert results(outcome) == SHRUNK
    assert [bool(re.search(cause, logged)) for _, logged in losses(outcome)] == [True, True]
    ending = outcome.stderr.rpartition("rolemaker: ")[2]
    assert ending.startswith("the job finished without:\n  workers 0, 2 ")


def test_processes_started_by_hand_outlive_rank_0(mpich, tmp_path):
    script = script_of(tmp_path, SHRINKING.format(fault="die()"))
    outcomes = execute_all([([sys.executable, script], env) for env in by_hand(4)])
    assert [outcome.status for outcome in outcomes] == [-9, 0, -9, 0]
    assert results(*outcomes[1::2]) == SHRUNK
    assert sorted(name for name, _ in losses(*outcomes)) == ["worker 0", "worker 2"]


def test_shrink_leaves_out_one_that_left_in_good_order_in_the_default_mode(tmp_path):
    source = """
    job = rolemaker.init()
    if job.rank != 1:
        group = job.world.shrink()
        try:
            group.rank_of("worker", 1)
        except rolemaker.ConfigError as error:
            assert "may have been lost, or have left" in str(error)
            print("RESULT", (group.all_gather(job.rank), job.failed))
    """
    assert results(mpirun(3, script_of(tmp_path, source))) == [([0, 2], ())] * 2


def test_a_member_that_never_calls_shrink_is_named(tmp_path):
    source = """
    job = rolemaker.init()
    job.world.shrink() if job.rank else job.world.recv(1)
    """
    outcome = mpirun(2, script_of(tmp_path, source))
    assert outcome.status == 1
    assert re.search(r"deadlock.*world\.shrink", outcome.stderr, re.DOTALL)


# Refusals


@pytest.mark.every_mpi
def test_a_launcher_that_would_kill_the_survivors_is_refused(tmp_path):
    outcome = mpirun(2, write_script(tmp_path, "rolemaker.init(on_failure='continue')"))
    assert outcome.status == 1
    assert re.search(r"kills every process when one dies.*rolemaker launch", outcome.stderr)


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ([{"ROLEMAKER_ON_FAILURE": "continue"}, {}], "disagree on on_failure"),
        ([{"ROLEMAKER_ON_FAILURE": "go on"}] * 2, "Use 'abort' or 'continue'"),
        ([{"ROLEMAKER_ON_FAILURE": "continue", "SLURM_KILL_BAD_EXIT": 1}] * 2, "kill-on-bad-exit"),
    ],
)
def test_bad_choices(mpich, tmp_path, variables, shown):
    command = [sys.executable, write_script(tmp_path, "rolemaker.init()")]
    outcomes = execute_all([(command, a | b) for a, b in zip(by_hand(2), variables, strict=True)])
    assert all(outcome.status for outcome in outcomes)
    assert shown in "".join(outcome.stderr for outcome in outcomes)


def test_a_script_that_wants_to_abort_overrules_the_launcher_or_is_refused(tmp_path):
    source = """
    job = rolemaker.init(on_failure="abort")
    die() if job.rank else time.sleep(600)
    """
    outcome = execute([*CONTINUE, "-n", 2, script_of(tmp_path, source)])
    assert outcome.status == (137 if is_mpich() else 1)
    assert is_mpich() or "Drop one of the two" in outcome.stderr


def test_a_death_before_init_fails_the_job(tmp_path):
    source = 'die() if os.environ["RANK"] == "1" else rolemaker.init(join_timeout=3)'
    assert execute([*CONTINUE, "-n", 2, script_of(tmp_path, source)]).status in (1, 137)


def test_a_process_alone_needs_no_launcher(tmp_path):
    source = """
    job = rolemaker.init(on_failure="continue")
    print("RESULT", (job.world.shrink().all_reduce(3), job.failed))
    job.abort("enough", 4)
    """
    outcome = execute([sys.executable, script_of(tmp_path, source)])
    assert (outcome.status, outcome.stdout) == (4, "RESULT (3, ())\n")
    assert outcome.stderr.endswith("aborted the job: enough\n")


# What still ends the job


@pytest.mark.parametrize("how", ["mpirun", "launch", "continue", "by hand"])
def test_abort_ends_every_process(request, tmp_path, how):
    source = """
    job = rolemaker.init()
    job.abort("the loss is %s", 9) if job.rank == 1 else time.sleep(600)
    """
    script = script_of(tmp_path, source)
    if how == "by hand":
        request.getfixturevalue("mpich")
        variables = by_hand(3, ROLEMAKER_ON_FAILURE="continue")
        outcomes = execute_all([([sys.executable, script], env) for env in variables])
        assert all(outcome.status for outcome in outcomes)
        outcome = outcomes[1]
    elif how == "mpirun":
        outcome = mpirun(3, script)
    else:
        outcome = execute([*(CONTINUE if how == "continue" else LAUNCH), "-n", 3, script])
    assert outcome.status == 9
    assert re.search(r"worker 1 \(rank 1, .*\) aborted the job: the loss is %s\n", outcome.stderr)
    assert not (is_mpich() and losses(outcome))  # under Open MPI that depends on timing


@pytest.mark.parametrize(
    ("victims", "shown"),
    [("job.is_server()", "server 0"), ("job.is_worker()", "no worker is left")],
)
def test_a_lost_server_or_no_worker_left_uses_a_restart(mpich, tmp_path, victims, shown):
    source = f"""
    job = rolemaker.init()
    if not job.restart_count:
        die() if {victims} else time.sleep(600)
    print("RESULT", job.world.all_reduce(1))
    """
    options = ["--servers", 1, "--workers", 2, script_of(tmp_path, source)]
    failed = execute([*CONTINUE, *options])
    assert failed.status == 137
    assert failed.stderr.rpartition("rolemaker: ")[2].startswith(f"the job failed, since {shown}")
    assert results(execute([*CONTINUE, "--max-restarts", 1, *options])) == [3] * 3


@pytest.mark.parametrize(
    ("server", "worker", "shown"),
    [
        ("die()", "job.world.recv(0)", r"server 0 \(rank 0"),
        ("die()", "job.world.shrink()", r"the job failed, since (it lost )?server 0"),
        ("job.world.shrink()", "die()", "the job failed, since no worker is left"),
        ("time.sleep(600)", "1 / 0", "ZeroDivisionError"),
        ("time.sleep(1) or die()", "None", r"the job failed, since (it lost )?server 0"),
        ("None", "time.sleep(1) or die()", "the job failed, since no worker is left"),
        ("None", "job.close() or 1 / 0", "ZeroDivisionError"),
        ("die()", "die()", "the job failed"),
    ],
)
def test_the_status_shows_a_loss_that_the_job_cannot_bear(tmp_path, server, worker, shown):
    source = f"""
    job = rolemaker.init("server:1,worker:*")
    {server} if job.is_server() else {worker}
    """
    outcome = execute([*CONTINUE, "-n", 3, script_of(tmp_path, source)])
    assert outcome.status in (1, 137)
    assert re.search(shown, outcome.stderr)


# Open MPI's own mpirun, with no launcher of ours to correct it

THROUGH_A_PIPE = ("bash", "-o", "pipefail", "-c", '{ "$@" 2>&1 >&3 | cat >&2; } 3>&1', "bash")
CAPTURED = ("bash", "-c", 'exec "$@" 9>&2 2>/dev/null', "bash")  # as pytest does


@pytest.fixture
def under_ulfm(open_mpi, tmp_path):
    def run(source, wrapper=()):
        head = """
    import ctypes, resource, signal, threading
    job = rolemaker.init("server:1,worker:*", on_failure="continue")
    slowly = lambda: time.sleep(1) or print("done slowly", flush=True)
    """
        script = script_of(tmp_path, head + source)
        start = [launcher.find_mpirun(), "-n", 3, *ulfm.OPTIONS]
        return execute([*start, *wrapper, sys.executable, script])

    return run


@pytest.mark.parametrize(
    ("victim", "fault", "status", "shown", "wrapper"),
    [
        (2, "os._exit(3)", 3, "the job finished without", ()),
        (2, "job.close() or 1 / 0", 1, "ZeroDivisionError", THROUGH_A_PIPE),
        (2, "os._exit(3)", 3, "", CAPTURED),
        (0, "die()", 1, "the job failed, since it lost server 0", ()),
    ],
)
def test_a_failing_exit_leaves_the_last_process_at_work(
    under_ulfm, victim, fault, status, shown, wrapper
):
    source = f"""
    if job.rank == {victim}:
        {fault}
    job.close()
    if job.rank == 1:
        slowly()
    """
    outcome = under_ulfm(source, wrapper)
    assert (outcome.status, outcome.stdout) == (status, "done slowly\n")
    assert shown in outcome.stderr


@pytest.mark.parametrize(
    ("first", "others"),
    [
        ("abort()", "abort()"),
        ("abort()", "os.kill(os.getpid(), signal.SIGSTOP)"),
        ("abort()", "ctypes.PyDLL(None).sleep(600)"),  # holds the GIL
        (
            "threading.Thread(target=abort, daemon=True).start() or time.sleep(0.6)",
            "time.sleep(600)",
        ),
    ],
    ids=["by all", "others stopped", "others stuck", "from a thread"],
)
def test_abort_ends_the_job_with_its_status(under_ulfm, first, others):
    outcome = under_ulfm(f"""
    abort = lambda: time.sleep(0.5) or job.abort("enough", 9)
    {others} if job.rank else {first}
    """)
    assert outcome.status == 9


@pytest.mark.parametrize("ending", ["sys.exit(3)", "raise SystemExit(3)"])
def test_abort_leaves_time_to_handle_sigterm(under_ulfm, ending):
    outcome = under_ulfm(f"""
    def save(*_):
        slowly()
        {ending}

    if job.is_server():
        signal.signal(signal.SIGTERM, save)
    job.barrier()
    job.abort("enough", 9) if job.rank == 1 else time.sleep(600)
    """)
    assert (outcome.status, outcome.stdout) == (9, "done slowly\n")


def test_ranks_that_all_fail_at_once_keep_their_status(under_ulfm):
    outcome = under_ulfm("""
    signal.signal(signal.SIGTERM, lambda *_: None)
    job.barrier()
    sys.exit(3)
    """)
    assert outcome.status == 3


def test_the_job_ends_though_the_rank_that_aborts_it_dies(under_ulfm):
    outcome = under_ulfm("""
    if job.rank == 1:
        rolemaker.runtime.abort.listen_for = lambda *_: die()
        job.abort("enough")
    time.sleep(600)
    """)
    assert "aborted the job" in outcome.stderr


def test_a_server_that_is_out_of_descriptors_ends_the_job(under_ulfm):
    outcome = under_ulfm("""
    signal.signal(signal.SIGTERM, lambda *_: None)
    job.barrier()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    while job.is_server():
        os.open(os.devnull, os.O_RDONLY)
    time.sleep(600)
    """)
    assert (outcome.status, "Too many open files" in outcome.stderr) == (1, True)


def test_a_role_maker_for_part_of_the_job_is_refused(under_ulfm):
    outcome = under_ulfm("""
    half = job.world.comm.Split(job.rank // 2)
    if job.rank < 2:
        rolemaker.MPIRoleMaker(comm=half, on_failure="continue").connect()
    time.sleep(600)
    """)
    assert (outcome.status, "only 2 of the job's 3 processes" in outcome.stderr) == (1, True)


@pytest.fixture
def aborting_under_ulfm(open_mpi, tmp_path):
    """Runs a job that must end although no role maker has connected in order to continue."""

    def run(source, wrapper=(), env=None):
        head = """
    import ctypes, multiprocessing, signal, threading
    is_first = os.environ["OMPI_COMM_WORLD_RANK"] == "0"
    """
        script = script_of(tmp_path, f"{head}{source}\n    time.sleep(600)")
        start = [launcher.find_mpirun(), "-n", 3, *ulfm.OPTIONS]
        return execute([*start, *wrapper, sys.executable, script], env)

    return run


@pytest.mark.parametrize("is_refused", ["True", "is_first"])
def test_a_refusal_ends_the_job_without_mpi_abort(aborting_under_ulfm, is_refused):
    """That call leaves the others running. If several make it, mpirun often hangs."""
    source = f'rolemaker.init(on_failure="abort" if {is_refused} else None)'
    outcome = aborting_under_ulfm(source, env={"ROLEMAKER_ON_FAILURE": "continue"})
    assert (outcome.status, "MPI_ABORT" in outcome.stderr) == (1, False)


@pytest.mark.parametrize(
    ("before", "ending"),
    [
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))", "sys.exit(3)"),
        ("is_first or blank_environment()", "sys.exit(3)"),
        ("os.system('sleep 600 &')", "sys.exit(3)"),
        ("pool = multiprocessing.Pool(2)", "sys.exit(3)"),
        (
            "watchdog = threading.Timer(0.2, job.abort, ('enough', 3))",
            "(watchdog.start(), os.system('sleep 600'), sys.exit(0))",
        ),
    ],
    ids=["others fail on SIGTERM", "others set their title", "orphans", "pools", "from a thread"],
)
def test_the_first_failure_gives_its_status_in_abort_mode(aborting_under_ulfm, before, ending):
    outcome = aborting_under_ulfm(f"""
    def blank_environment():  # as setproctitle does
        start, end = map(int, open("/proc/self/stat").read().split()[49:51])
        ctypes.memset(start, 0, end - start)

    job = rolemaker.init()
    {before}
    job.barrier()
    is_first and {ending}
    """)
    assert outcome.status == 3


def test_a_rank_without_descriptors_ends_the_job_in_abort_mode(open_mpi, tmp_path):
    source = """
    import resource
    job = rolemaker.init()
    job.barrier()
    if job.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        sys.exit(3)
    time.sleep(600)
    """
    start = [launcher.find_mpirun(), "-n", "2", *ulfm.OPTIONS, sys.executable]
    # MPI_Abort is all that is left, and the other rank ends only some time after mpirun.
    with ProcessSet() as crew:
        started = crew.start([*start, str(script_of(tmp_path, source))], environment())
        assert started.outcome(60).status == 3
        eventually(lambda: not crew.alive())


def test_the_report_gets_through_a_filter_that_buffers_it(aborting_under_ulfm):
    buffered = ("bash", "-o", "pipefail", "-c", '"$@" 2>&1 | tac', "bash")
    outcome = aborting_under_ulfm("rolemaker.init().barrier() or is_first and 1 / 0", buffered)
    assert (outcome.status, "ZeroDivisionError" in outcome.stdout) == (1, True)


def test_mpi4py_may_not_finalize(open_mpi, tmp_path):
    source = """
    from mpi4py import MPI
    rolemaker.init(on_failure="continue").rank and os._exit(3)
    """
    script = script_of(tmp_path, source)
    refused = execute([launcher.find_mpirun(), "-n", 2, *ulfm.OPTIONS, sys.executable, script])
    assert (refused.status, "MPI4PY_RC_FINALIZE=0" in refused.stderr) == (1, True)
    assert execute([*CONTINUE, "-n", 2, script]).status == 3


# Nodes


@pytest.mark.parametrize("victim", [0, 1])
def test_the_job_outlives_any_node_but_the_first(mpich, tmp_path, victim):
    source = """
    job = rolemaker.init()
    print("running")
    try:
        while True:
            job.barrier()
    except rolemaker.PeerError:
        print("RESULT", job.world.shrink().members)
    """
    meeting = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "-n", 2]
    meeting += ["--rdzv-conf", "keep_alive_interval=0.5"]
    script = script_of(tmp_path, source)
    with ProcessSet() as crew:
        commands = [[*CONTINUE, *meeting, "--node-rank", node, script] for node in range(2)]
        nodes = [crew.start(list(map(str, command)), environment()) for command in commands]
        eventually(lambda: all(node.outcome(0).stdout.count("running") == 2 for node in nodes))
        nodes[victim].process.send_signal(signal.SIGTERM)
        stopped, other = nodes[victim].outcome(60), nodes[1 - victim].outcome(60)
    assert stopped.status == 143
    if victim:
        assert set(results(other)) <= {(0, 1), (0, 1, 2), (0, 1, 3)}
        assert "the job finished without:\n  workers 2, 3" in other.stderr
    else:
        assert other.status == 143
        assert "SIGTERM" in other.stderr


def test_a_send_to_one_whose_death_is_not_yet_known(mpich, tmp_path):
    """Over TCP, MPICH would crash. The messenger's lock holds back the news."""
    source = """
    job = rolemaker.init()
    pids = job.world.all_gather(os.getpid())
    if job.rank:
        time.sleep(600)
    with job._context.messenger.lock, contextlib.suppress(rolemaker.PeerError):
        os.kill(pids[1], 9)
        for _ in range(10):
            time.sleep(0.05)
            job.world.isend(1, 1)
    print("RESULT", job.world.shrink().members)
    """
    script = script_of(tmp_path, "import contextlib" + textwrap.dedent(source))
    over_tcp = {"MPIR_CVAR_NOLOCAL": 1, "UCX_TLS": "tcp,self"}
    assert results(execute([*CONTINUE, "-n", 2, script], over_tcp)) == [(0,)]


@pytest.mark.parametrize("fault", ["ctypes.memset(8, 0, 1)", "os.kill(os.getpid(), 11)"])
def test_a_true_crash_is_still_one(mpich, tmp_path, fault):
    source = f"import ctypes\njob = rolemaker.init()\njob.rank and {fault}"
    outcome = execute([*CONTINUE, "-n", 2, script_of(tmp_path, source)])
    assert losses(outcome) == [("worker 1", "was killed by SIGSEGV.")]


def test_open_mpi_is_refused_on_several_hosts(open_mpi, hosts, tmp_path):
    env = hosts.mpirun_env(tmp_path, launcher.find_mpirun())
    script = write_script(tmp_path, "rolemaker.init(on_failure='continue')")
    command = [launcher.find_mpirun(environment(env)), "-n", 4, *ulfm.OPTIONS]
    outcome = execute([*command, sys.executable, script], env)
    assert (outcome.status, "only on one host" in outcome.stderr) == (1, True)


# Servers


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param({}, marks=pytest.mark.every_mpi),
        {"staleness": 1},
        {"staleness": None},
        {"quorum": 3},
    ],
    ids=str,
)
def test_servers_train_on_and_the_mean_keeps_its_weight(tmp_path, mode):
    if expected_refusal():
        pytest.skip("needs a newer MPI library")
    source = f"""
    job = rolemaker.init("server:2,evaluator:1,worker:*")
    tables = {{"w": ps.Dense(100_000, dtype=np.float64)}}
    if job.is_server():
        ps.serve(job, tables, combine="mean", **{mode})
    elif not job.is_worker():
        die()
    else:
        with ps.connect(job, tables) as client:
            for step in range(6):
                if step == 2 and job.role_rank == 0:
                    die()
                client.push_pull("w", np.full(100_000, 3.0), step=True)
            client.sync()
            print("RESULT", set(client.pull("w").tolist()))
    """
    outcome = execute([*CONTINUE, "-n", 6, script_of(tmp_path, source)])
    assert results(outcome) == [{2 + 6 + 6}] * 2
    assert sorted(name for name, _ in losses(outcome)) == ["evaluator 0", "worker 0"]


# Examples


@pytest.mark.parametrize("is_poison", [False, True])
def test_the_task_farm_hands_a_task_on_and_gives_up_on_one_that_kills(tmp_path, is_poison):
    source = f"""
    import task_farm
    count, mark = task_farm.count_primes, __file__ + ".died"

    def count_or_die(start, stop):
        if start == 250_000 and ({is_poison} or not os.path.exists(mark)):
            open(mark, "w").close()
            die()
        return count(start, stop)

    task_farm.count_primes = count_or_die
    with rolemaker.init("server:1,worker:*") as job:
        task_farm.main(job, 1_000_000)
    """
    outcome = execute([*CONTINUE, "-n", 4, script_of(tmp_path, source)], EXAMPLES)
    assert sum("worker" in name for name, _ in losses(outcome)) == 1 + is_poison
    if is_poison:
        assert outcome.status == 1
        assert "gave up on [(250000, 500000)]; the other ranges hold 59004 primes" in outcome.stderr
    else:
        assert succeeded(outcome).endswith("78498 primes below 1000000\n")


def test_shrinking_training_gives_the_undisturbed_answer(tmp_path):
    source = """
    import shrinking
    job, update = rolemaker.init(), shrinking.update

    def update_unevenly(workers, step, weights):
        '''Rank 1 is left a step behind, as if the death had broken its call alone.'''
        if (step, job.rank) == (7, 3):
            die()
        weights = update(workers, step, weights)
        if step == 3 and workers.size == 4 and job.rank < 2:
            workers.recv(0) if job.rank else die()
        return weights

    shrinking.update = update_unevenly
    print("RESULT", shrinking.train(job.workers, 12).tolist())
    """
    outcome = execute([*CONTINUE, "-n", 4, script_of(tmp_path, source)], EXAMPLES)
    alone = succeeded(execute([sys.executable, ROOT / "examples/shrinking.py", 12]))
    assert results(outcome) == [ast.literal_eval(alone.rpartition("weights ")[2])] * 2
    assert "from step 4, in a group of 3\n" in outcome.stdout
