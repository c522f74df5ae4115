"""Runs the in-world tests under mpirun."""

import re

import pytest
from support import ROOT, mpirun, succeeded


def run_world_tests(n, env, only=""):
    options = ["--with-mpi", "-q", "-x", "-p", "no:cacheprovider", "--tb=short", "-k", only]
    outcome = mpirun(n, "-m", "pytest", *options, ROOT / "tests/world", env=env, timeout=280)
    assert len(re.findall(r"\d+ passed", succeeded(outcome))) == n


def test_five_ranks_on_each_path(path, request):
    expected = {"shm": "shm", "plain": "mpi"}.get(request.node.callspec.id, "shm+mpi")
    run_world_tests(5, path | {"EXPECTED_TRANSPORT": expected}, "not schedules")


@pytest.mark.parametrize(("n", "expected"), [(1, "local"), (2, "shm"), (2, "mpi")])
def test_small_worlds(n, expected):
    transport = "mpi" if expected == "mpi" else "auto"
    env = {"EXPECTED_TRANSPORT": expected, "ROLEMAKER_TRANSPORT": transport}
    run_world_tests(n, env, "not thousands" + ("" if expected == "shm" else " and not schedules"))


def test_every_schedule():
    run_world_tests(3, {"EXPECTED_TRANSPORT": "shm"}, "schedules")


def test_three_hosts_whose_ranks_interleave(mpich):
    env = {"MPIR_CVAR_NUM_CLIQUES": "3", "EXPECTED_TRANSPORT": "shm+mpi"}
    run_world_tests(4, env, "(reductions or movement or expected or 12001) and not many")
