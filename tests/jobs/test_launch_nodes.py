"""``rolemaker launch`` on several nodes, each in a network namespace."""

import contextlib
import importlib.util
import json
import os
import re
import sys

import pytest
import servers
from support import (
    LAUNCH,
    ROOT,
    environment,
    eventually,
    execute,
    execute_all,
    free_port,
    need,
    succeeded,
    write_script,
)

from rolemaker._util import descendants
from rolemaker.testing.processes import ProcessSet

DATA = ROOT / "tests/data"
ELASTIC = ROOT / "examples/elastic.py"

pytestmark = pytest.mark.usefixtures("mpich", "in_tmp_path")


def on_nodes(hosts, options_by_node, *shared, env=None, is_resolvable=False):
    meeting = ["--nnodes", len(options_by_node), "--master-addr", hosts.address(0)]
    commands = [
        [
            *hosts.on(node, is_resolvable and hosts.address(node)),
            *LAUNCH,
            *meeting,
            "--node-rank",
            node,
            *options.split(),
            *shared,
        ]
        for node, options in enumerate(options_by_node)
    ]
    variables = hosts.tcp_only | (env or {})
    return execute_all([(command, variables) for command in reversed(commands)], 200)[::-1]


def test_three_nodes_of_unequal_sizes_and_roles(hosts):
    nodes = ["--servers 1", "--workers 2", "--role evaluator -n 1"]
    first, *others = on_nodes(hosts, nodes, DATA / "sums.py")
    assert (
        succeeded(first) == "[server 0] RESULT 1 server, 2 workers, 1 evaluator: 10 over shm+mpi\n"
    )
    assert list(map(succeeded, others)) == ["", ""]


def test_a_layout_over_two_launchers_of_one_host():
    options = [
        "--nnodes",
        2,
        "--rdzv-endpoint",
        f"localhost:{free_port()}",
        "--layout",
        "server:1/node,worker:*",
    ]
    outcomes = execute_all([([*LAUNCH, *options, "-n", n, DATA / "sums.py"], {}) for n in (1, 2)])
    assert "RESULT 2 servers, 1 worker: 6 over shm" in "".join(map(succeeded, outcomes))


def test_nodes_that_disagree_all_say_so():
    options = [*LAUNCH, "--nnodes", 2, "--rdzv-endpoint", f"localhost:{free_port()}"]
    commands = [[*options, *own, DATA / "sums.py"] for own in (["-n", 1], ["--workers", 1])]
    for outcome in execute_all([(command, {}) for command in commands]):
        assert (outcome.status, "roles by script" in outcome.stderr) == (2, True)


def test_a_second_node_that_forgot_nnodes_is_told(hosts):
    outcome = execute([*hosts.on(1), *LAUNCH, "--master-addr", hosts.address(0), DATA / "sums.py"])
    assert (outcome.status, "the job's --nnodes" in outcome.stderr) == (2, True)


def test_a_failure_on_one_node_is_the_root_cause_on_all(hosts, tmp_path):
    source = "job = rolemaker.init()\nsys.exit(3) if job.rank == 2 else job.barrier()"
    for outcome in on_nodes(hosts, ["--workers 1", "--workers 2"], write_script(tmp_path, source)):
        assert outcome.status == 3
        assert outcome.stderr.endswith("worker 2 (rank 2, host host1) exited with status 3.\n")


@pytest.mark.parametrize(
    ("script", "package"),
    [
        ("plain_mpi4py", "mpi4py"),
        ("plain_torch", "torch"),
        ("plain_paddle_collective", "paddle"),
    ],
)
def test_unchanged_foreign_scripts(hosts, script, package):
    need(importlib.util.find_spec(package), package)
    env = {"GLOO_SOCKET_IFNAME": "eth0"}
    outcomes = on_nodes(
        hosts,
        ["-n 1", "-n 2"],
        DATA / f"{script}.py",
        env=env,
        is_resolvable=True,
    )
    assert re.findall(r"RESULT (\d+)", "".join(map(succeeded, outcomes))) == ["6"] * 3


def test_an_unchanged_paddle_rpc_script(hosts):
    python = os.environ.get("PADDLE_RPC_PYTHON")
    need(python, "PADDLE_RPC_PYTHON: a Python with Paddle 2.6, since 3.3's wheel has no rpc")
    command = ["--run-mode", "rpc", "--no-python", python, DATA / "plain_paddle_rpc.py"]
    outcomes = on_nodes(hosts, ["-n 1", "-n 2"], *command, is_resolvable=True)
    assert re.findall(r"RESULT (\d+)", "".join(map(succeeded, outcomes))) == ["6"] * 3


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_the_answer_survives_losing_a_node_and_gaining_another(hosts, tmp_path, backend):
    steps, checkpoint = 150, tmp_path / "checkpoint.json"
    undisturbed = succeeded(execute([sys.executable, ELASTIC, tmp_path / "alone.json", steps]))
    etcd = servers.etcd(tmp_path, host=(hosts.on(2), hosts.address(2)))
    with (
        ProcessSet() as crew,
        etcd if backend == "etcd" else contextlib.nullcontext(hosts.address(0)) as endpoint,
    ):
        meeting = ["--nnodes", "2:3", "--rdzv-backend", backend, "--rdzv-endpoint", endpoint]
        meeting += [
            "--rdzv-conf",
            "keep_alive_interval=0.5,keep_alive_max_attempt=8,last_call_timeout=1",
        ]

        def start(node, workers):
            command = [
                *hosts.on(node),
                *LAUNCH,
                *meeting,
                "--max-restarts",
                2,
                "--workers",
                workers,
            ]
            mark = descendants.new_mark()
            env = descendants.with_mark(environment(hosts.tcp_only), mark)
            return crew.start(list(map(str, [*command, ELASTIC, checkpoint, steps])), env), mark

        nodes = [start(0, 1), start(1, 2)]
        eventually(checkpoint.exists, 120)
        # With etcd even the first node may be lost. The c10d store lives on host 0.
        has_first = ["[worker 0]" in node.outcome(0).stdout for node, _ in nodes]
        _, mark = nodes.pop(has_first.index(True) if backend == "etcd" else 1)
        descendants.end(lambda: descendants.find([mark]), grace=0)
        killed_at = json.loads(checkpoint.read_text())["step"]
        eventually(lambda: "restarting" in nodes[0][0].outcome(0).stderr)
        nodes.append(start(2, 3))
        output = "".join(succeeded(node.outcome(200)) for node, _ in nodes)
    assert 0 < killed_at < steps
    assert re.search(rf"restart 1: [45] workers, from step {killed_at}\n", output)
    assert f"] {undisturbed.splitlines()[-1]}\n" in output


def test_a_new_node_joins_a_running_job_at_no_cost_in_restarts(tmp_path):
    source = """
    job = rolemaker.init()
    print(job.size, job.restart_count)
    time.sleep(600 * (job.size == 1))
    """
    meeting = ["--nnodes", "1:2", "--rdzv-endpoint", tmp_path, "--rdzv-conf", "last_call_timeout=0"]
    command = list(map(str, [*LAUNCH, *meeting, write_script(tmp_path, source)]))
    with ProcessSet() as crew:
        first = crew.start(command, environment())
        eventually(lambda: first.outcome(0).stdout)
        assert succeeded(crew.start(command, environment()).outcome(60)) == "[worker 1] 2 1\n"
        assert succeeded(first.outcome(60)) == "[worker 0] 1 0\n[worker 0] 2 1\n"


def test_a_late_node_learns_that_the_restarts_are_used_up(tmp_path):
    source = """
    job = rolemaker.init()
    print("attempt", job.restart_count)
    time.sleep(600 * (job.restart_count == 1))
    sys.exit(3)
    """
    meeting = ["--nnodes", "1:2", "--rdzv-endpoint", tmp_path, "--rdzv-conf", "last_call_timeout=0"]
    command = [*LAUNCH, *meeting, "--max-restarts", 1, write_script(tmp_path, source)]
    with ProcessSet() as crew:
        first = crew.start(list(map(str, command)), environment())
        eventually(lambda: "attempt 1" in first.outcome(0).stdout)
        late = crew.start(list(map(str, command)), environment()).outcome(60)
        assert (late.status, first.outcome(60).status) == (3, 3)
    assert "restarting" not in late.stderr


def test_without_restarts_a_lost_node_fails_the_job(tmp_path):
    meeting = [
        "--nnodes",
        "2",
        "--rdzv-endpoint",
        str(tmp_path),
        "--rdzv-conf",
        "keep_alive_interval=0.5",
    ]
    command = [*LAUNCH, *meeting, "--no-python", "sh", "-c", "echo up; sleep 600"]
    with ProcessSet() as crew:
        kept, lost = (crew.start(command, environment()) for _ in range(2))
        eventually(lambda: kept.outcome(0).stdout and lost.outcome(0).stdout)
        lost.process.kill()
        outcome = kept.outcome(60)
    assert outcome.status == 1
    assert re.search(r"node \d \(host \S+\) stopped answering", outcome.stderr)


def test_a_job_outlives_a_restart_of_etcd(tmp_path):
    port, wait = free_port(), f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    meeting = ["--nnodes", "2", "--rdzv-endpoint", f"etcd://127.0.0.1:{port}"]
    meeting += ["--rdzv-conf", "keep_alive_interval=0.5,keep_alive_max_attempt=6"]
    with ProcessSet() as crew:
        with servers.etcd(tmp_path, port=port):
            command = [*LAUNCH, *meeting, "--no-python", "sh", "-c", wait]
            nodes = [crew.start(command, environment()) for _ in range(2)]
            eventually(lambda: all(node.outcome(0).stdout for node in nodes))
        assert nodes[0].outcome(4).status is None  # longer than a node may be silent
        with servers.etcd(tmp_path, port=port):
            (tmp_path / "go").touch()
            assert [node.outcome(60)[::2] for node in nodes] == [(0, "")] * 2


def test_an_outage_of_etcd_does_not_delay_a_stop(tmp_path):
    with ProcessSet() as crew:
        with servers.etcd(tmp_path) as endpoint:
            meeting = ["--nnodes", "1:2", "--rdzv-endpoint", f"etcd://{endpoint}"]
            meeting += ["--rdzv-conf", "last_call_timeout=0,read_timeout=600"]
            command = [*LAUNCH, *meeting, "--no-python", "sh", "-c", "echo up; sleep 600"]
            node = crew.start(command, environment())
            eventually(lambda: node.outcome(0).stdout)
        assert node.outcome(1).status is None
        node.process.terminate()
        assert node.outcome(60).status == 143
