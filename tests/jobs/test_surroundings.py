"""Jobs inside other launchers, platforms and containers."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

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
    mpirun,
    need,
    succeeded,
    write_script,
)

from rolemaker.testing.processes import ProcessSet

SUMS = ROOT / "tests/data/sums.py"
TWO_WORKERS = "RESULT 2 workers: 3 over shm\n"
ONE_TASK = {
    "TF_CONFIG": json.dumps({"cluster": {"worker": ["127.0.0.1:2222"]}, "task": {"type": "worker"}})
}


@pytest.mark.parametrize("maker", ["init()", "MPIRoleMaker().size", "EnvRoleMaker().size"])
@pytest.mark.parametrize(
    "env",
    [
        {"PALS_RANKID": 3},
        {"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 2},
        {"ALPS_APP_PE": 1},
        {"JSM_NAMESPACE_RANK": 0, "JSM_NAMESPACE_SIZE": 2},
    ],
    ids=["pals", "pals, rank 0", "alps", "jsrun"],
)
def test_a_library_that_starts_alone_under_a_vendors_launcher_is_refused(tmp_path, env, maker):
    outcome = execute([sys.executable, write_script(tmp_path, f"rolemaker.{maker}")], env)
    assert outcome.status == 1
    assert "but MPI's world has size 1" in outcome.stderr.splitlines()[-1]


def test_a_vendors_launcher_whose_world_fits(tmp_path):
    source = """
    from mpi4py import MPI
    for name in [name for name in os.environ if name.startswith(("PMI", "OMPI_COMM"))]:
        del os.environ[name]
    os.environ["PALS_RANKID"] = str(MPI.COMM_WORLD.rank)
    assert rolemaker.init().all_reduce(1) == 2
    """
    assert succeeded(mpirun(2, write_script(tmp_path, source))) == ""


def test_the_world_is_not_passed_off_as_a_job_of_one_by_giving_it(tmp_path):
    source = """
    from mpi4py import MPI
    print(rolemaker.MPIRoleMaker(comm=MPI.COMM_SELF).size)
    rolemaker.MPIRoleMaker(comm=MPI.COMM_WORLD).size
    """
    outcome = execute([sys.executable, write_script(tmp_path, source)], by_hand(2)[1])
    assert (outcome.status, outcome.stdout) == (1, "1\n")
    assert "(ROLEMAKER_SIZE=2), but MPI's world has size 1" in outcome.stderr


def test_mpirun_inside_a_pod_of_one_task():
    assert succeeded(mpirun(2, SUMS, env=ONE_TASK)) == TWO_WORKERS


def as_by_torchrun(*roles):
    """The variables of one agent for each role's name, each with one process."""
    shared = {"WORLD_SIZE": len(roles), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        shared
        | {"TORCHELASTIC_RUN_ID": "x", "RANK": rank}
        | {"ROLE_NAME": role, "ROLE_WORLD_SIZE": roles.count(role)}
        for rank, role in enumerate(roles)
    ]


def run_sums(envs, extra):
    return execute_all([([sys.executable, SUMS], env | extra) for env in envs])


@pytest.mark.parametrize(
    "outer",
    [
        {"PMI_SIZE": 1},
        {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1, "PMIX_RANK": 0},
        {"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3, "PMIX_RANK": 2},
        {"PALS_RANKID": 0, "MPIR_CVAR_PMI_VERSION": 2},
    ],
)
def test_torchruns_variables_inside_an_mpi_launchers(mpich, outer):
    outcomes = run_sums(as_by_torchrun("default", "default"), outer)
    assert "".join(map(succeeded, outcomes)) == TWO_WORKERS


@pytest.mark.parametrize(
    ("names", "layout", "expected"),
    [
        (("a:", "a:"), "", "2 workers"),
        (("a:", "default"), "", "2 workers"),
        (("a", "a"), "symmetric", "1 server, 1 worker"),
        (("a", "7b"), "symmetric", "1 server, 1 worker"),
        (("a", "b"), "", "1 a, 1 b"),
        (("judge", "trainer"), "worker:*", "1 judge, 1 worker"),
    ],
)
def test_torchruns_role_may_be_only_a_label(mpich, names, layout, expected):
    outcomes = run_sums(as_by_torchrun(*names), {"ROLEMAKER_LAYOUT": layout})
    assert "".join(map(succeeded, outcomes)) == f"RESULT {expected}: 3 over shm\n"


def test_a_vendors_task_that_starts_processes_of_its_own(mpich):
    envs = [env | {"TORCHELASTIC_RUN_ID": ""} for env in as_by_torchrun("default", "default")]
    assert "".join(map(succeeded, run_sums(envs, {"PALS_RANKID": 0}))) == TWO_WORKERS


def test_jobs_of_one_that_are_meant(mpich, tmp_path):
    alone = "RESULT 1 worker: 1 over local\n"
    step = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 2, "SLURM_STEP_NODELIST": "a"}
    assert succeeded(mpirun(1, SUMS, env={"PET_NNODES": 2})) == alone
    source = f"""
    import subprocess
    from rolemaker.mpi.launcher import find_mpirun
    if rolemaker.init().rank:
        os.environ.update({ {name: str(value) for name, value in step.items()} })
        subprocess.run([find_mpirun(), "-n", "1", sys.executable, "{SUMS}"], check=True)
    """
    assert succeeded(mpirun(2, write_script(tmp_path, source))) == alone
    script = write_script(tmp_path, "print(rolemaker.MPIRoleMaker().size)")
    env = {"PALS_RANKID": 3, "ROLEMAKER_LAUNCHER": "none"}
    assert succeeded(execute([sys.executable, script], env)) == "1\n"


def test_a_role_beside_a_mere_label_is_refused(mpich):
    outcomes = run_sums(as_by_torchrun("ps", "trainer:"), {})
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert "no usable role" in "".join(outcome.stderr for outcome in outcomes)


def test_a_secret_keeps_its_quotes(mpich):
    first, second = by_hand(2, ROLEMAKER_SECRET="'a b'", ROLEMAKER_JOIN_TIMEOUT=6)
    assert "".join(map(succeeded, run_sums([first, second], {}))) == TWO_WORKERS
    outcomes = run_sums([first, second | {"ROLEMAKER_SECRET": "a b"}], {})
    assert "the same ROLEMAKER_SECRET" in outcomes[1].stderr


def test_the_launcher_takes_kubeflows_variables(mpich):
    shared = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "PET_MASTER_ADDR": "127.0.0.1"}
    shared["PET_MASTER_PORT"] = free_port()
    commands = [([*LAUNCH, SUMS], shared | {"PET_NODE_RANK": node}) for node in range(2)]
    assert list(map(succeeded, execute_all(commands))) == [
        "[worker 0] RESULT 4 workers: 10 over shm\n",
        "",
    ]
    options = ["--standalone", "--workers", 1]
    assert "RESULT 1 worker:" in succeeded(execute([*LAUNCH, *options, SUMS], commands[1][1]))
    others = {"PET_RDZV_ENDPOINT": "b:1", "PET_MASTER_PORT": 2, "PET_ROLE": "node3:"}
    options = ["--dry-run", "--master-addr", "a:3", SUMS]
    assert "c10d at a:3\n" in succeeded(execute([*LAUNCH, *options], shared | others))
    refusal = execute([*LAUNCH, SUMS], {"PET_MAX_RESTARTS": "many"})
    assert (refusal.status, "PET_MAX_RESTARTS is 'many'" in refusal.stderr) == (2, True)


def test_the_launcher_warns_before_it_makes_one_of_several_a_job_of_one():
    step = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 2, "SLURM_STEP_NODELIST": "a"}
    warned, meant = (
        execute([*LAUNCH, *options, "--no-python", "true"], step)
        for options in ([], ["--standalone"])
    )
    assert "SLURM_STEP_NUM_TASKS=4 says that this launcher is one of several" in warned.stderr
    assert (warned.status, meant.status, meant.stderr) == (0, 0, "")


def test_a_status_survives_a_parent_that_ignores_sigchld():
    ignoring = ["env", "--ignore-signal=CHLD"]
    assert execute([*ignoring, *LAUNCH, "--no-python", "sh", "-c", "exit 3"]).status == 3
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from rolemaker.launch import ProcessContext\n"
        "child = ProcessContext(['sh', '-c', 'exit 3'])\n"
        "ThreadPoolExecutor().submit(child.start).result()\n"
        "print(child.wait())"
    )
    assert succeeded(execute([*ignoring, sys.executable, "-c", code])) == "3\n"


def test_a_cgroups_quota_limits_the_count_of_cores():
    tree = Path("/sys/fs/cgroup/cpu")
    if not os.access(tree, os.W_OK) or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs 2 cores, and the right to make a cgroup of version 1")
    (group := tree / f"rolemaker-{os.getpid()}").mkdir()
    try:
        (group / "cpu.cfs_quota_us").write_text((group / "cpu.cfs_period_us").read_text())
        inside = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group]
        plan = succeeded(execute([*inside, *LAUNCH, "-n", "auto", "--dry-run", SUMS]))
    finally:
        group.rmdir()
    assert "processes  1," in plan


IN_TURN = """
job = rolemaker.init()
job.barrier()
print("ready")
while not os.path.exists(f"{__file__}.{job.rank}"):
    time.sleep(0.02)
if open(f"{__file__}.{job.rank}").read() == "die":
    os._exit(9)
"""


@pytest.mark.parametrize(
    "script",
    [
        ("end", 0, "end", 3, "end", 1, "end", 2),
        ("end", 0, "die", 1),
        ("end", 0, "end", 3, "die", 2),
    ],
    ids=["all end", "one dies", "the second coordinator's owner dies"],
)
def test_containers_that_end_in_turn(mpich, tmp_path, script):
    """A container's other processes, the coordinator among them, die with its first."""
    need(os.geteuid() == 0 and shutil.which("unshare"), "root, for process namespaces")
    path = write_script(tmp_path, IN_TURN)
    own_shm = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    command = [
        "unshare",
        "-pf",
        "--kill-child",
        "--mount-proc",
        *own_shm,
        sys.executable,
        str(path),
    ]
    with ProcessSet() as crew:
        envs = by_hand(4, UCX_TLS="tcp,self")
        running = {rank: crew.start(command, environment(env)) for rank, env in enumerate(envs)}
        eventually(lambda: all(each.outcome(0).stdout for each in running.values()))
        for action, rank in zip(script[::2], script[1::2], strict=True):
            (tmp_path / "draft").write_text(action)
            (tmp_path / "draft").rename(f"{path}.{rank}")
            outcome = running.pop(rank).outcome(60)
            assert (outcome.status, outcome.stderr) == (9 if action == "die" else 0, "")
        for outcome in (each.outcome(30) for each in running.values()):
            assert outcome.status == 1
            assert outcome.stderr.startswith(f"rolemaker.PeerError: worker {rank} (rank {rank}, ")


def test_a_job_goes_on_if_nobody_can_take_the_coordinator_over(mpich, hosts, tmp_path):
    source = """
    job = rolemaker.init()
    first = job.world.broadcast(os.getpid())
    sys.executable = "/nowhere"
    while job.rank and os.path.exists(f"/proc/{first}/fd/0"):
        time.sleep(0.05)
    """
    envs = by_hand(3, f"{hosts.address(0)}:{free_port()}", **hosts.tcp_only)
    job = [sys.executable, write_script(tmp_path, source)]
    outcomes = execute_all([([*hosts.on(rank), *job], env) for rank, env in enumerate(envs)], 25)
    assert [outcome[:3] for outcome in outcomes] == [(0, "", "")] * 3


@pytest.fixture
def caching_views(tmp_path):
    """Two mounts of one folder. Like NFS clients, each remembers "no such file" for 30 s."""
    need(os.geteuid() == 0 and shutil.which("bindfs"), "root and bindfs")
    shared, *views = (tmp_path / name for name in ("shared", "a", "b"))
    for folder in (shared, *views):
        folder.mkdir()
    with ProcessSet() as crew:  # bindfs unmounts when it is told to end
        for view in views:
            command = ["bindfs", "-f", "-o", "negative_timeout=30", str(shared), str(view)]
            crew.start(command, environment())
            eventually(view.is_mount)
        yield views


def test_a_folder_that_remembers_missing_files(mpich, caching_views):
    envs = [
        by_hand(2, str(view), ROLEMAKER_JOIN_TIMEOUT=25)[at]
        for at, view in enumerate(caching_views)
    ]
    late = ["sh", "-c", 'sleep 2 && exec "$@"', "sh", sys.executable, SUMS]
    outcomes = execute_all([(late, envs[0]), ([sys.executable, SUMS], envs[1])])
    assert "".join(map(succeeded, outcomes)) == TWO_WORKERS


def test_a_job_that_is_suspended_goes_on(mpich, tmp_path):
    wait = f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    meeting = ["--nnodes", "2", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    meeting += ["--rdzv-conf", "keep_alive_interval=0.5,keep_alive_max_attempt=6"]
    with ProcessSet() as crew:
        command = [*LAUNCH, *meeting, "--no-python", "sh", "-c", wait]
        nodes = [crew.start(command, environment()) for _ in range(2)]
        eventually(lambda: all(node.outcome(0).stdout for node in nodes))
        for first, second in (nodes, nodes[::-1]):  # one of the two hosts the store
            for node, number, pause in (
                (second, signal.SIGSTOP, 0.6),
                (first, signal.SIGSTOP, 4),
                (first, signal.SIGCONT, 0.6),
                (second, signal.SIGCONT, 1),
            ):
                node.process.send_signal(number)
                assert node.outcome(pause).status is None
        (tmp_path / "go").touch()
        assert [node.outcome(60)[::2] for node in nodes] == [(0, "")] * 2
