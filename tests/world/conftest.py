import pytest

import rolemaker


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.mpi)


@pytest.fixture(scope="session")
def job():
    def layout(rank, size):
        return "server" if rank % 3 == 1 else "worker"

    with rolemaker.init(layout) as job:
        yield job


@pytest.fixture
def world(job):
    return job.world


@pytest.fixture(params=[3, 70_000], ids=["inline", "bulk"])
def length(request):
    return request.param
