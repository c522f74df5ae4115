"""What Paddle's forms do beyond Paddle's own classes, so without it."""

import argparse
import json
import sys

import pytest
from support import ROOT, assert_quiet, execute_all, free_port, mpirun, succeeded, write_script

from rolemaker import ConfigError
from rolemaker.launch import CollectiveLauncher

FROM_LISTS = """
import numpy as np

class Mine(rolemaker.RoleMakerBase):
    def generate_role(self):
        rank = int(os.environ.get("MY_RANK") or os.environ.get("PMI_RANK")
                   or os.environ["OMPI_COMM_WORLD_RANK"])
        self._role, self._current_id = [(2, 0), (1, 1), (rolemaker.Role.WORKER, 0)][rank]
        self._worker_endpoints = [f"127.0.0.1:{port}" for port in sys.argv[1:3]]
        self._server_endpoints = [f"127.0.0.1:{sys.argv[3]}"]

maker, total = Mine(), np.zeros(1)
maker.barrier_all()
everyone = maker.all_gather((maker.role, maker.role_id()))
assert everyone == [("worker", 0), ("worker", 1), ("server", 0)]
if maker.is_worker():
    maker.all_reduce_worker(np.array([maker.worker_index() + 1.0]), total)
    assert total == 3 and maker._heter_comm.size == maker._node_type_comm.size == 2
"""


def test_a_subclass_with_both_lists_has_collectives_under_mpirun(tmp_path):
    assert_quiet(mpirun(3, write_script(tmp_path, FROM_LISTS), 1, 2, 3))


def test_a_subclass_with_both_lists_has_collectives_by_hand(mpich, tmp_path):
    command = [sys.executable, write_script(tmp_path, FROM_LISTS), *(free_port() for _ in range(3))]
    list(map(assert_quiet, execute_all([(command, {"MY_RANK": rank}) for rank in range(3)])))


def test_the_groups_of_an_mpi_subclass_follow_its_roles(tmp_path):
    source = """
    class Mine(rolemaker.MPIRoleMaker):
        def generate_role(self):
            self.early = self.workers.comm
            self._role = rolemaker.Role.SERVER if self._get_rank() == 1 else rolemaker.Role.WORKER

    with Mine() as job:
        assert (job.plan.roles, job.world.rank_of("server")) == (("worker", "server", "worker"), 1)
        assert (job.worker_num(), job.server_num(), job.role_id()) == (2, 1, job.rank // 2)
        assert job.group(job.role).all_gather(job.rank) == ([1] if job.is_server() else [0, 2])
        assert job.early.allreduce(1) == job.all_reduce(1) == 3
    """
    assert_quiet(mpirun(3, write_script(tmp_path, source)))


def test_trainers_that_paddles_args_start_on_two_nodes_can_connect(mpich, hosts, tmp_path):
    source = f"""
    import argparse
    from rolemaker.launch import CollectiveLauncher
    args = argparse.Namespace(
        training_script={str(ROOT / "tests/data/sums.py")!r}, nproc_per_node=2, backend="gloo",
        ips="{hosts.address(0)}, {hosts.address(1)}",
    )
    with CollectiveLauncher(args) as launcher:
        launcher.launch()
        print(launcher.watch(100), [each.rank for each in launcher.procs])
    """
    script = write_script(tmp_path, source)
    commands = [([*hosts.on(node), sys.executable, script], hosts.tcp_only) for node in range(2)]
    assert list(map(succeeded, execute_all(commands, 120))) == [
        "RESULT 4 workers: 10 over shm+mpi\n0 [0, 1]\n",
        "0 [2, 3]\n",
    ]


def test_gpus_are_dealt_as_in_paddle(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    script = write_script(tmp_path, "import json; print(json.dumps(dict(os.environ)))")
    args = argparse.Namespace(training_script=script, backend="nccl", log_dir=tmp_path)
    args.gpus, args.nproc_per_node = "5,6,7,8", 2
    with CollectiveLauncher(args) as launcher:
        launcher.launch()
        assert launcher.watch(60) == 0
    env = json.loads((tmp_path / "workerlog.1").read_text())
    assert (env["FLAGS_selected_gpus"], env["PADDLE_WORLD_DEVICE_IDS"]) == ("3,4", "1:2,3:4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training_script": None}, "training_script"),
        ({"training_script": "absent.py"}, "no script"),
        ({"enable_auto_mapping": True}, "own launcher"),
        ({"ips": "192.0.2.1,192.0.2.2", "host": "192.0.2.3"}, "Set args.host"),
        ({"backend": "nccl", "gpus": "0,1,2", "nproc_per_node": 2}, "evenly"),
    ],
)
def test_bad_args_are_refused_before_anything_starts(options, message):
    launcher = CollectiveLauncher(argparse.Namespace(**{"training_script": __file__, **options}))
    with pytest.raises(ConfigError, match=message):
        launcher.launch()
    assert launcher.procs == []


def test_a_subclass_that_only_wraps_generate_role_may_run_on_some_ranks(tmp_path):
    source = """
    from mpi4py import MPI

    class Wrapping(rolemaker.MPISymmetricRoleMaker):
        def generate_role(self):
            super().generate_role()

    job = Wrapping() if MPI.COMM_WORLD.rank else rolemaker.MPISymmetricRoleMaker()
    job.generate_role()
    assert job.all_gather(job.rank) == [0, 1]
    job._node_type_comm = MPI.COMM_WORLD
    try:
        job._all_reduce([1], [0])
    except rolemaker.ConfigError as error:
        sys.exit("_node_type_comm was set to a communicator of 2" not in str(error))
    sys.exit("it was ignored")
    """
    assert_quiet(mpirun(2, write_script(tmp_path, source)))
