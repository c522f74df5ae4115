"""Programs written for Paddle give the same results with rolemaker. Paddle's servers listen on
every interface, so they run in network namespaces."""

import importlib.util
import sys

import pytest
from originals import ORIGINALS, cases_in, cases_of, compare, copies
from support import LAUNCH, execute, execute_all, mpirun, need, succeeded, write_script

# Paddle's Gloo crashes on the name of a namespace's interface, such as eth0@if5.
_SETUP = 'ip link set lo up && hostname localhost && exec "$@"'
LOOPBACK_ONLY = ["unshare", "--net", "--uts", "sh", "-c", _SETUP, "sh"]

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def paddle(mpich):
    need(importlib.util.find_spec("paddle"), "paddlepaddle")


def both(tmp_path, program):
    theirs, ours = (folder / program for folder in copies(tmp_path))
    assert "import rolemaker" in ours.read_text() or "from rolemaker" in ours.read_text()
    return theirs, ours


def results(tmp_path, program):
    commands = [([sys.executable, path], {}) for path in both(tmp_path, program)]
    return map(cases_of, execute_all(commands, 200))


def test_role_makers(tmp_path):
    differences = {
        "neither": ("raises TypeError", "defines neither"),
        "own rank": ("raises AttributeError", "are read-only"),
        "role number": ("worker", "roles are the numbers"),
        "collective role": ({"is_worker": True}, "collective mode sets no role"),
        "local rank": ({"_get_local_rank": 1}, "`_get_local_rank()` gives text"),
        "count against list": ("raises ValueError", "a count that contradicts its list"),
        "shared endpoint": ("raises ValueError", "one endpoint for two processes"),
        "no server list": ({"worker_num": 2}, "no list of servers"),
        "unlisted server": ({"server_index": 1}, "is not in the list"),
    }
    compare(*results(tmp_path, "role_makers.py"), 31, "paddle.md", differences)


def test_mpi_role_makers(tmp_path):
    paths = both(tmp_path, "mpi_role_makers.py")
    compare(*(cases_of(mpirun(4, path, timeout=200)) for path in paths), 8)


def test_the_four_fleets_under_paddles_launcher(hosts, tmp_path):
    def run(path):
        logs = path.parent / "logs"
        launch = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", logs]
        lists = ["--servers", "127.0.0.1:7100", "--trainers", "127.0.0.1:7001,127.0.0.1:7002"]
        options = ["--run_mode", "ps", "--host", "127.0.0.1", *lists]
        succeeded(execute([*LOOPBACK_ONLY, *launch, *options, path], timeout=200))
        return cases_in(*(log.read_text() for log in logs.glob("*log*")))

    theirs, ours = map(run, both(tmp_path, "fleets.py"))
    compare(theirs, ours, 14)
    assert ours["collectives, TRAINER 1"] == [[3, 8], [[1], [7]], [], [3, 4], [3], ["c"]]


def test_process_context(tmp_path):
    differences = {
        "force": ([-9, False], "`terminate(force=True)`"),
        "timeout": (None, "`TimeoutExpired`"),
        "closing": (False, "closes `out` and `err`"),
        "saved names": (["PADDLE_TRAINER_ID"], "the whole environment"),
        "no such program": ("raises Exception", "`LaunchError`"),
    }
    compare(*results(tmp_path, "process_context.py"), 23, "paddle.md", differences)


def test_collective_launcher(tmp_path):
    theirs, ours = results(tmp_path, "collective_launcher.py")
    compare(theirs, ours, 3)
    assert ours["failure"][:5] == [[], None, 3, [[0, 0, "-u", None], [1, 1, "-u", 3]], [-15, 3]]


def test_the_rpc_mode_on_two_nodes_of_unequal_size(hosts, tmp_path):
    def run(start, meeting):
        mode, script = ["--run_mode", "rpc", "--nnodes", 2], ORIGINALS / "rpc_variables.py"
        commands = [
            [
                *hosts.on(node, hosts.address(node)),
                *start,
                *mode,
                *meeting(node),
                "--nproc_per_node",
                size,
                "--log_dir",
                f"logs{node}",
                script,
            ]
            for node, size in enumerate((1, 2))
        ]
        list(map(succeeded, execute_all([(command, {}) for command in commands], 200)))
        logs, endpoints, found = sorted(tmp_path.glob("logs*/workerlog.*")), [], {}
        for log in logs:
            (variables,) = cases_in(log.read_text()).values()
            for name in ("PADDLE_MASTER_ENDPOINT", "PADDLE_WORKER_ENDPOINT"):
                endpoints.append(variables[name])  # ports differ, so show which are the same
                variables[name] = variables[name].split(":")[0], endpoints.index(variables[name])
            found[str(log.relative_to(tmp_path))] = variables
            log.unlink()
        return found

    theirs = run(
        [sys.executable, "-m", "paddle.distributed.launch"],
        lambda node: ["--master", f"{hosts.address(0)}:7400", "--rank", node],
    )
    ours = run(
        LAUNCH, lambda node: ["--master-addr", f"{hosts.address(0)}:7400", "--node-rank", node]
    )
    compare(theirs, ours, 3)
    assert ours["logs1/workerlog.2"]["PADDLE_WORKER_ENDPOINT"] == (hosts.address(1), 5)


@pytest.mark.parametrize("mode", ["static, with an idle server", "dynamic and collective"])
def test_fleet_on_our_launcher(hosts, tmp_path, mode):
    source = """
    import paddle
    from paddle.distributed import fleet
    is_collective = "TRAINING_ROLE" not in os.environ
    is_collective or paddle.enable_static()
    maker = rolemaker.PaddleCloudRoleMaker(is_collective)
    fleet.init(maker.for_fleet())
    if fleet.is_worker():
        fleet.barrier_worker()
        total = fleet.util.all_reduce([0.1], "sum")
        print("RESULT", total.tolist(), repr(fleet.local_rank()), maker.workers.all_reduce(1))
    """
    servers = ["--servers", 1] * mode.startswith("static")
    command = [*LOOPBACK_ONLY, *LAUNCH, *servers, "--workers", 2, write_script(tmp_path, source)]
    text = succeeded(execute(command, timeout=200))
    assert f"[worker 1] RESULT [0.2] '{2 if servers else 1}' 2\n" in text
