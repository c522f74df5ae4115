"""One unchanged script under other people's launchers.

Those listen on every interface, so they run inside a network namespace.
"""

import importlib.util
import re
import sys

import pytest
import servers
from support import ROOT, execute, execute_all, need, succeeded

SUMS = ROOT / "tests/data/sums.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

pytestmark = pytest.mark.usefixtures("mpich", "in_tmp_path")


def result_in(*texts):
    (result,) = set(re.findall(r"RESULT (.*)", "\n".join(texts)))
    return result


@pytest.fixture
def torch():
    need(importlib.util.find_spec("torch"), "torch")


def test_torchrun(hosts, torch):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 4]
    outcome = execute(
        [*hosts.on(0), *TORCHRUN, *options, SUMS], {"ROLEMAKER_LAYOUT": "symmetric"}, 200
    )
    assert result_in(succeeded(outcome)) == "2 servers, 2 workers: 10 over shm"


def test_two_torchrun_agents_with_roles(hosts, torch):
    shared = ["--nnodes", 2, "--master-addr", hosts.address(0), "--master-port", 29500]
    agents = [("ps", 1), ("trainer", 2)]
    commands = [
        [
            *hosts.on(node),
            *TORCHRUN,
            *shared,
            "--node-rank",
            node,
            "--role",
            role,
            "--nproc-per-node",
            n,
            SUMS,
        ]
        for node, (role, n) in enumerate(agents)
    ]
    outcomes = execute_all([(command, hosts.tcp_only) for command in commands], 200)
    assert result_in(*map(succeeded, outcomes)) == "1 server, 2 workers: 6 over shm+mpi"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--run_mode ps --server_num 2 --trainer_num 2", "2 workers, 2 servers: 10 over shm"),
        ("--nproc_per_node 2", "2 workers: 3 over shm"),
        ("--run_mode rpc --nproc_per_node 2", "2 workers: 3 over shm"),
    ],
    ids=["ps", "collective", "rpc"],
)
def test_paddles_launcher(hosts, tmp_path, options, expected):
    need(importlib.util.find_spec("paddle"), "paddlepaddle")
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", tmp_path]
    places = ["--master", "127.0.0.1:29610", "--host", "127.0.0.1"]
    succeeded(execute([*hosts.on(0), *launch, *places, *options.split(), SUMS], timeout=200))
    assert result_in(*(path.read_text() for path in tmp_path.glob("*log*"))) == expected


def test_slurm(hosts, tmp_path, torch):
    node, script = hosts.on(0), [sys.executable, SUMS]
    with servers.slurm(tmp_path, node) as env:
        for plugin in ("none", "pmi2"):
            outcome = execute([*node, "srun", f"--mpi={plugin}", "-n", 3, *script], env)
            assert result_in(succeeded(outcome)) == "3 workers: 6 over shm"

        options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
        outcome = execute([*node, "srun", "--mpi=pmi2", *TORCHRUN, *options, SUMS], env, 200)
        assert result_in(succeeded(outcome)) == "2 workers: 3 over shm"

        batch = tmp_path / "batch.sh"
        batch.write_text('#!/bin/sh\nexec "$@"\n')
        log = tmp_path / "batch.log"
        succeeded(execute([*node, "sbatch", "--wait", "-n", 3, "-o", log, batch, *script], env))
        assert result_in(log.read_text()) == "1 worker: 1 over local"
        assert "Start it with srun" in log.read_text()
