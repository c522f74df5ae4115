"""One unchanged script under other people's launchers.

Those listen on every interface, so they run inside a network namespace.
"""

import importlib.util
import os
import re
import shutil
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


def test_torchrun_inside_mpirun_inside_a_pod_with_a_label_for_a_role(hosts, torch):
    outer = ["mpirun.openmpi", "-n", 1, "--bind-to", "none"]
    need(shutil.which(outer[0]), "Debian's Open MPI")
    options = ["--nproc-per-node", 2, "--master-port", 29500, "--role", "host0:"]
    pod = {"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker"}}'}
    outcome = execute([*hosts.on(0), *outer, *TORCHRUN, *options, SUMS], pod, 200)
    assert result_in(succeeded(outcome)) == "2 workers: 3 over shm"


def test_the_torchrun_of_torch_2_4(hosts):
    old_torch = os.environ.get("OLD_TORCH_PYTHON")
    need(old_torch, "OLD_TORCH_PYTHON: a Python with torch 2.4, whose store has no PING")
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", sys.executable]
    outcome = execute([*hosts.on(0), old_torch, *TORCHRUN[1:], *options, SUMS], timeout=200)
    assert result_in(succeeded(outcome)) == "2 workers: 3 over shm"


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
        options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
        outcome = execute([*node, "srun", "--mpi=pmi2", *TORCHRUN, *options, SUMS], env, 200)
        assert result_in(succeeded(outcome)) == "2 workers: 3 over shm"

        batch = tmp_path / "batch.sh"
        batch.write_text('#!/bin/sh\nexec "$@"\n')
        log = tmp_path / "batch.log"
        succeeded(execute([*node, "sbatch", "--wait", "-n", 3, "-o", log, batch, *script], env))
        assert result_in(log.read_text()) == "1 worker: 1 over local"
        assert "Start it with srun" in log.read_text()
