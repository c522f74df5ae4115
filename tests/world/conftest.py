import os

import pytest

import rolemaker
from rolemaker._util import cpus


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.mpi)


@pytest.fixture(scope="session")
def job():
    def layout(rank, size):
        return "server" if rank % 3 == 1 else "worker"

    if os.environ.get("A_CORE_EACH"):  # the paths for that, on a machine with fewer
        cpus.count = lambda allowances: len(allowances)
    with rolemaker.init(layout) as job:
        yield job


@pytest.fixture
def world(job):
    return job.world


@pytest.fixture(params=[3, 70_000], ids=["inline", "bulk"])
def length(request):
    return request.param
