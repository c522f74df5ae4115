"""Processes that no MPI launcher started."""

import json
import re
import signal
import sys

import pytest
from support import (
    NOTE_MAPPED_FILES,
    ROOT,
    assert_quiet,
    by_hand,
    environment,
    eventually,
    execute,
    execute_all,
    files_left_by,
    free_port,
    is_mpich,
    mpirun,
    succeeded,
    write_script,
)

from rolemaker.testing.processes import ProcessSet

SUMS = ROOT / "tests/data/sums.py"


def run_each(script, envs, delays=None):
    delays = delays or [0] * len(envs)
    late = [
        ["sh", "-c", 'sleep "$0" && exec "$@"', delay, sys.executable, script] for delay in delays
    ]
    return execute_all(list(zip(late, envs, strict=True)))


def results(outcomes):
    assert [outcome.stderr for outcome in outcomes] == [""] * len(outcomes)
    return sorted(filter(None, map(succeeded, outcomes)))


@pytest.mark.parametrize("store", ["c10d", "ipv6", "tmp_path", "ftp", "etcd"])
def test_over_each_store_twice_with_the_host_last(mpich, request, store):
    url = {"c10d": f"c10d://localhost:{free_port()}", "ipv6": f"[::1]:{free_port()}"}.get(store)
    url = url or {"etcd": "etcd-v2://"}.get(store, "") + str(request.getfixturevalue(store))
    envs = by_hand(3, url, ROLEMAKER_LAYOUT="server:1/node,worker:*", ROLEMAKER_SECRET="s")
    for _ in range(2):
        outcomes = run_each(SUMS, envs, delays=[1, 0, 0])
        assert results(outcomes) == ["RESULT 1 server, 2 workers: 6 over shm\n"]
    assert not list(request.getfixturevalue("tmp_path").iterdir())


def test_tf_config_and_its_evaluator(mpich):
    cluster = {job: [f"localhost:{free_port()}"] for job in ("ps", "worker", "chief")}
    envs = [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}})}
        for job in [*cluster, "evaluator"]
    ]
    expected = ["RESULT 1 evaluator: 1 over local\n", "RESULT 2 workers, 1 server: 6 over shm\n"]
    assert results(run_each(SUMS, envs)) == expected


@pytest.mark.parametrize("has_scheduler", [True, False])
def test_dmlc(mpich, has_scheduler):
    shared = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 2, "DMLC_PS_ROOT_URI": "127.0.0.1"}
    roles = ["scheduler"] * has_scheduler + ["server", "worker"] * 2
    shared["DMLC_PS_ROOT_PORT"] = free_port()
    found = results(run_each(SUMS, [shared | {"DMLC_ROLE": role} for role in roles]))
    assert found.pop() == "RESULT 2 workers, 2 servers: 10 over shm\n"
    assert found == ["RESULT 1 scheduler: 1 over local\n"] * has_scheduler


def test_bare_torch_variables(mpich):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    outcomes = run_each(SUMS, [shared | {"RANK": rank} for rank in range(2)])
    assert results(outcomes) == ["RESULT 2 workers: 3 over shm\n"]


def test_user_defined_makers_hand_the_port_back(mpich, tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import socket
        role, index = os.environ["WHO"].split()
        maker = rolemaker.UserDefinedRoleMaker(int(index), role, 2, ["127.0.0.1:{free_port()}"])
        maker._barrier_worker()
        host, port = maker.get_local_endpoint().split(":")
        socket.socket().bind((host, int(port)))
        assert maker.all_gather(maker.role) == ["worker", "worker", "server"]
        """,
    )
    assert (
        results(run_each(script, [{"WHO": w} for w in ("server 0", "worker 1", "worker 0")])) == []
    )


@pytest.mark.parametrize("meeting", ["http_ip_port", "path", "hdfs_name"])
def test_general_and_heter_makers(mpich, tmp_path, ftp, meeting):
    keywords = {
        "http_ip_port": {"http_ip_port": f"127.0.0.1:{free_port()}"},
        "path": {"path": str(tmp_path / "store")},
        "hdfs_name": {"hdfs_name": ftp, "hdfs_ugi": "me,pass", "path": "/jobs"},
    }[meeting]
    script = write_script(
        tmp_path,
        f"""
        limits = dict(init_timeout_seconds=50, run_timeout_seconds=40)
        maker = rolemaker.HeterRoleMaker(**limits, **{keywords})
        maker.generate_role()
        maker._barrier_heter(), maker._barrier_xpu()
        assert maker._all_gather(maker.role) == ["worker", "server", "xpu"]
        assert maker._xpu_endpoints == ["127.0.0.1:3"] and maker.is_first_xpu() == maker.is_xpu()
        """,
    )
    shared = {
        "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:1",
        "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:2",
        "PADDLE_XPU_ENDPOINTS": "127.0.0.1:3",
        "SYS_JOB_ID": "job/7",
    }
    ids = {"XPU": "PADDLE_XPU_ID", "PSERVER": "PADDLE_PSERVER_ID", "TRAINER": "PADDLE_TRAINER_ID"}
    envs = [shared | {"TRAINING_ROLE": role, name: 0} for role, name in ids.items()]
    assert results(run_each(script, envs)) == []


def test_the_host_may_end_first_and_children_are_no_ranks(mpich, tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import subprocess, numpy as np
        job = rolemaker.init("server:1,worker:*")
        {NOTE_MAPPED_FILES}
        host = job.world.broadcast(os.getpid())
        if job.is_server():
            job.world.isend(np.ones(10**6), 1)
            sys.exit()
        code = "import rolemaker; assert rolemaker.init().size == 1"
        subprocess.run([sys.executable, "-c", code], check=True)
        assert job.rank == 2 or job.world.recv(0).sum() == 10**6
        while os.path.exists(f"/proc/{{host}}/fd/0"):
            time.sleep(0.1)
        assert job.workers.all_reduce(1) == 2
        try:
            job.barrier()
        except rolemaker.PeerError as error:
            print(error.missing)
        """,
    )
    assert results(run_each(script, by_hand(3))) == ["[0]\n"] * 2
    assert not files_left_by(script)


BUSY = """
job = rolemaker.init("server:1,worker:*")
job.barrier()
if job.rank == 1 and not os.fork():
    time.sleep(3)  # must not hide its parent's death
    os._exit(0)
print("ready")
while True:
    job.workers.barrier() if job.rank == 2 else sum(range(1000))
"""


@pytest.mark.parametrize(("victim", "name"), [(0, "server 0 (rank 0"), (1, "worker 0 (rank 1")])
def test_a_killed_process_is_named_and_the_rest_end(mpich, tmp_path, victim, name):
    command = [
        sys.executable,
        str(write_script(tmp_path, "import warnings\nwarnings.simplefilter('ignore')" + BUSY)),
    ]
    with ProcessSet() as crew:
        started = [crew.start(command, environment(env)) for env in by_hand(3)]
        eventually(lambda: all(each.outcome(0).stdout for each in started))
        started.pop(victim).process.send_signal(signal.SIGKILL)
        for outcome in (each.outcome(30) for each in started):
            assert outcome.status == 1
            assert outcome.stderr.startswith(f"rolemaker.PeerError: {name}, host ")
            assert ") died, so " in outcome.stderr


def test_an_exception_is_named_on_the_others(mpich, tmp_path):
    source = "job = rolemaker.init()\n{}[7] if job.rank else time.sleep(600)"
    other, failed = run_each(write_script(tmp_path, source), by_hand(2))
    assert (other.status, failed.status, failed.stderr.count("Traceback")) == (1, 1, 1)
    assert "failed with KeyError: 7, so worker 0" in other.stderr


@pytest.mark.parametrize(("absent", "name"), [(0, "server 0 (rank 0)"), (2, "worker 1 (rank 2)")])
def test_one_that_never_starts_is_named(mpich, absent, name):
    envs = by_hand(3, ROLEMAKER_JOIN_TIMEOUT=5, ROLEMAKER_LAYOUT="server:1,worker:*")
    del envs[absent]
    for outcome in run_each(SUMS, envs):
        assert outcome.status == 1
        assert f"{name} did not come" in outcome.stderr


def test_where_no_world_can_be_formed_the_error_gives_the_fix(tmp_path):
    early = write_script(tmp_path, "from mpi4py import MPI\nrolemaker.init()")
    env = by_hand(2)[0]
    assert "Import mpi4py.MPI only after" in execute([sys.executable, early], env).stderr
    if not is_mpich():
        assert "pip install mpich" in execute([sys.executable, SUMS], env).stderr
    del env["ROLEMAKER_RENDEZVOUS"]
    assert "ROLEMAKER_RENDEZVOUS=c10d://" in execute([sys.executable, SUMS], env).stderr


def test_roles_without_ranks_under_mpirun_use_its_world(tmp_path):
    source = """
    rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    os.environ["ROLEMAKER_ROLES"] = "worker:2,server:1"
    os.environ["ROLEMAKER_ROLE"] = "worker" if rank else "ps"
    assert rolemaker.init().all_gather(rank) == [1, 2, 0]
    """
    assert_quiet(mpirun(3, write_script(tmp_path, source)))


def spread(hosts, script, **extra):
    envs = by_hand(4, f"{hosts.address(0)}:29400", **hosts.tcp_only, **extra)
    return [
        ([*hosts.on(rank % 2), sys.executable, str(script)], env) for rank, env in enumerate(envs)
    ]


def test_across_two_hosts_whose_names_do_not_resolve(mpich, hosts):
    outcomes = execute_all(spread(hosts, SUMS, ROLEMAKER_LAYOUT="server:1/node,worker:*"))
    assert results(outcomes) == ["RESULT 2 servers, 2 workers: 10 over shm+mpi\n"]


def test_rank_0_on_the_wrong_host_is_told_so(mpich, hosts):
    env = by_hand(2, f"{hosts.address(0)}:{free_port()}")[0] | hosts.tcp_only
    first, second = ([*hosts.on(host), sys.executable, SUMS] for host in (0, 1))
    alone = execute(second, env | {"ROLEMAKER_JOIN_TIMEOUT": 1})
    assert "is not on its host: give rank 0 to the member there" in alone.stderr
    with ProcessSet() as crew:
        started = crew.start(list(map(str, first)), environment(env))
        eventually(
            lambda: (
                "LISTEN"
                in execute([*hosts.on(0), "ss", "-ltn", "src", env["ROLEMAKER_RENDEZVOUS"]]).stdout
            )
        )
        for outcome in (execute(second, env), started.outcome(60)):
            assert "Too many members claim to be" in outcome.stderr
            assert sorted(re.findall(r"pid \d+ on (\w+)", outcome.stderr)) == ["host0", "host1"]


def test_a_host_that_is_cut_off_is_noticed(mpich, hosts, tmp_path):
    script = write_script(tmp_path, "print(rolemaker.init().get_local_ip())\ntime.sleep(600)")
    with ProcessSet() as crew:
        commands = spread(hosts, script, ROLEMAKER_HOST_TIMEOUT=2)
        started = [crew.start(command, environment(env)) for command, env in commands]
        eventually(lambda: all(each.outcome(0).stdout for each in started))
        hosts.cut_off(1)
        try:
            outcomes = [each.outcome(25) for each in started]
        finally:
            hosts.reconnect(1)
    assert [outcome[:2] for outcome in outcomes] == [
        (1, hosts.address(r % 2) + "\n") for r in range(4)
    ]
    assert "host host1) is cut off from the network" in outcomes[0].stderr
    assert "host host0) cannot be reached from here" in outcomes[1].stderr


def test_mpirun_inside_a_job_of_one_is_never_run_as_worlds_of_one():
    outcome = mpirun(2, SUMS, env={"TORCHELASTIC_RUN_ID": "x", "RANK": 0, "WORLD_SIZE": 1})
    assert outcome.status != 0
    assert "ROLEMAKER_LAUNCHER=mpirun" in outcome.stderr


def test_ranks_that_multiprocessing_forked_end_in_good_order(mpich, tmp_path):
    source = """
    import multiprocessing
    def main(rank):
        os.environ.update(ROLEMAKER_RANK=str(rank), ROLEMAKER_SIZE="2")
        rolemaker.init().barrier()
        time.sleep(rank)
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(r,)) for r in (0, 1)]
    for action in ("start", "join"):
        [getattr(rank, action)() for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [0, 0]
    """
    env = {"ROLEMAKER_RENDEZVOUS": f"127.0.0.2:{free_port()}", "ROLEMAKER_BIND": "127.0.0.2"}
    assert_quiet(execute([sys.executable, write_script(tmp_path, source)], env))


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_process_that_dies_after_joining(mpich, tmp_path, is_replaced):
    envs = [environment(env) for env in by_hand(3, str(tmp_path), ROLEMAKER_JOIN_TIMEOUT=15)]
    command = [sys.executable, str(SUMS)]
    with ProcessSet() as crew:
        first, doomed = (crew.start(command, env) for env in envs[:2])
        eventually(lambda: len(list(tmp_path.glob("*/*/claims/*.value"))) == 2)
        doomed.process.kill()
        if is_replaced:
            crew.start(command, envs[1])
            eventually(lambda: len(list(tmp_path.glob("*/*/claims/*.value"))) == 3)
        crew.start(command, envs[2])
        outcome = first.outcome(60)
    assert outcome.status == (0 if is_replaced else 1)
    assert is_replaced or "worker 1 (rank 1)" in outcome.stderr
