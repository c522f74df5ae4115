import pytest

import rolemaker
from rolemaker.backends import tuning


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.mpi)


@pytest.fixture(scope="session")
def job():
    def layout(rank, size):
        return "server" if rank % 3 == 1 else "worker"

    tuning.MPI_MOVE_BYTES = tuning.BLOCK_BYTES  # so that the largest arrays here take two windows
    tuning.staged_move_bytes = lambda members: 128 << 10  # and those of 70,000 items several
    with rolemaker.init(layout) as job:
        yield job


@pytest.fixture
def world(job):
    return job.world


@pytest.fixture(params=[3, 70_000], ids=["inline", "bulk"])
def length(request):
    return request.param
