import tempfile

import namespaces
import pytest
import servers
from support import IN_CI, is_mpich, need

from rolemaker.mpi import launcher


def pytest_ignore_collect(collection_path, config):
    """The in-world tests run only under mpirun; jobs/test_world.py starts them."""
    if collection_path.name == "world" and not config.getoption("--with-mpi"):
        return True
    return None


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        # Cliques only stand in for two hosts, where real ones are not asked for.
        spread = ["tcp"] if IN_CI else ["cliques"] if is_mpich() else []
        paths = ["shm", "plain", *spread]
        if metafunc.definition.get_closest_marker("one_path"):
            paths = paths[-1:]
        metafunc.parametrize("path", paths, indirect=True)


@pytest.fixture(scope="module", autouse=True)
def own_tmpdir():
    """What killed jobs have left in /tmp can keep Open MPI from starting: see docs/mpi.md."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(scope="session")
def hosts():
    need(namespaces.are_possible(), "root and iproute2, for network namespaces")
    with namespaces.make_hosts(3) as made:
        yield made


@pytest.fixture
def path(request, tmp_path_factory):
    """The variables that put a job on each data path in turn."""
    if request.param == "tcp":
        folder = tmp_path_factory.mktemp("launcher")
        return request.getfixturevalue("hosts").mpirun_env(folder, launcher.find_mpirun())
    return {
        "shm": {},
        "plain": {"ROLEMAKER_TRANSPORT": "mpi"},
        "cliques": {"MPIR_CVAR_NUM_CLIQUES": "2"},
    }[request.param]


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """The endpoint of a real etcd."""
    with servers.etcd(tmp_path_factory.mktemp("etcd")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def ftp(tmp_path_factory):
    """The URL of a real FTP server."""
    with servers.ftp(tmp_path_factory.mktemp("ftp")) as url:
        yield url


@pytest.fixture
def mpich():
    """For tests of worlds that rolemaker forms, which Open MPI cannot join."""
    if not is_mpich():
        pytest.skip("needs MPICH")


@pytest.fixture
def open_mpi():
    if is_mpich():
        pytest.skip("needs Open MPI")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Paddle writes a log into the current folder."""
    monkeypatch.chdir(tmp_path)
