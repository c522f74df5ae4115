"""Runs the in-world tests under mpirun."""

import re

import pytest
from support import ROOT, mpirun, succeeded


def run_world_tests(n, env):
    options = ["--with-mpi", "-q", "-x", "-p", "no:cacheprovider", "--tb=short"]
    outcome = mpirun(n, "-m", "pytest", *options, ROOT / "tests/world", env=env, timeout=280)
    assert len(re.findall(r"\d+ passed", succeeded(outcome))) == n


def test_five_ranks_on_each_path(path, request):
    expected = {"shm": "shm", "plain": "mpi"}.get(request.node.callspec.id, "shm+mpi")
    run_world_tests(5, path | {"EXPECTED_TRANSPORT": expected})


@pytest.mark.parametrize(("n", "expected"), [(1, "local"), (2, "shm")])
def test_small_worlds(n, expected):
    run_world_tests(n, {"EXPECTED_TRANSPORT": expected})
