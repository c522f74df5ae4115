"""Runs the in-world tests under mpirun."""

import re

import pytest
from support import LAUNCH, ROOT, execute, mpirun, succeeded

PYTEST = ["-m", "pytest", "--with-mpi", "-q", "-x", "-p", "no:cacheprovider", "--tb=short"]


def run_world_tests(n, env, only=""):
    outcome = mpirun(n, *PYTEST, "-k", only, ROOT / "tests/world", env=env, timeout=280)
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


@pytest.mark.parametrize(
    ("expected", "env"),
    [("mpi", {"ROLEMAKER_TRANSPORT": "mpi"}), ("shm+mpi", {"MPIR_CVAR_NUM_CLIQUES": "2"})],
)
def test_a_job_that_would_outlive_a_process(mpich, expected, env):
    """It has collectives of its own between hosts."""
    command = [*LAUNCH, "-n", 4, "--on-failure", "continue", *PYTEST, ROOT / "tests/world"]
    only = "(reductions or movement or expected or groups) and not (many or thousands)"
    outcome = execute([*command, "-k", only], env | {"EXPECTED_TRANSPORT": expected}, 280)
    assert len(re.findall(r"\d+ passed", succeeded(outcome))) == 4
