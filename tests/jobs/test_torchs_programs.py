"""Programs and command lines written for torch give the same results with rolemaker. Torch's
servers listen on every interface, so they run in network namespaces."""

import importlib.util
import re
import shlex
import sys

import pytest
from originals import ORIGINALS, cases_in, cases_of, compare, copies
from support import LAUNCH, ROOT, environment, eventually, execute, execute_all, need, succeeded

from rolemaker.testing.processes import ProcessSet

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
WORKER = ORIGINALS / "worker.py"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def torch(mpich):
    need(importlib.util.find_spec("torch"), "torch")


def test_rendezvous(hosts, tmp_path):
    commands = [
        (
            [*hosts.on(node), sys.executable, folder / "rendezvous.py", 7500, 7501],
            {"PYTHONPATH": folder / "plugin"},
        )
        for node, folder in enumerate(copies(tmp_path))
    ]
    differences = {
        "misspelt option": ("raises ValueError", "ignores an unknown option"),
        "capitals": ("own", "lower case"),
        "rank in config": ({}, '`get("rank")`'),
        "static, no rank": (["static", "job", False], "needs a rank"),
    }
    theirs, ours = map(cases_of, execute_all(commands, 200))
    compare(theirs, ours, 67, "torchrun.md", differences)
    assert [name for name in ("static", "dynamic", "lonely") if "raises" in ours[name]] == []


def test_every_option_of_torchrun_is_known():
    listing = (
        "import torch.distributed.run as r; print(*r.get_args_parser()._option_string_actions)"
    )
    ours = "import argparse, rolemaker.cli.launch as c; p = argparse.ArgumentParser(); "
    ours += "c.add_arguments(p); print(*p._option_string_actions)"
    outcomes = execute_all([([sys.executable, "-c", code], {}) for code in (listing, ours)], 200)
    theirs, known = (set(succeeded(outcome).split()) for outcome in outcomes)
    assert "--tee" in theirs
    assert theirs - known == set()


def shown_and_kept(outcomes, folder):
    """The workers' lines on the consoles, and in the files that torchrun would write."""
    lines = r"(?m)^(?:\[(?:rank|worker) \d\] )?(.*(?:out|err) of .*)$"  # without our own prefix
    shown = [
        sorted(re.findall(lines, "".join(getattr(outcome, name) for outcome in outcomes)))
        for name in ("stdout", "stderr")
    ]
    kept = {
        re.sub(r"_\w{8}/", "/", str(path.relative_to(folder)), count=1): path.read_text()
        for path in folder.rglob("*.log")
    }
    cases = cases_in(*map(succeeded, outcomes), *kept.values())
    return cases, shown, {name: sorted(re.findall(lines, text)) for name, text in kept.items()}


LOGS = "--rdzv-id job --rdzv-backend c10d --rdzv-endpoint localhost:0 --log-dir LOGS"
LINES = {
    "logs": [
        f"{LOGS} --nproc_per_node 4 -r 0:1,1:2,3:3 -t 1:1,2:3,3:2 --role node3: --start-method fork"
        " --duplicate-stdout-filters a,,b --duplicate_stderr_filters ': c,nothing'"
        " --local-ranks-filter 0,1,2 --monitor-interval 0.5 --shutdown-timeout 5"
    ],
    "restart": [
        "--standalone --role '' --nnod=1:1 --nproc-per-node=2 --max_restarts 2"
        " --master-addr 10.77.0.3 --node-rank 4 --virtual-local-rank"
        " --event-log-handler null --signals-to-handle SIGTERM,SIGUSR1"
    ],
    "static": [
        f"--nnodes 2 --master_port 7600 --node_rank {node} --nproc_per_node {node + 1}"
        f" --role label{node}: --rdzv-conf timeout=60,use_libuv=0"
        for node in range(2)
    ],
    "one node rank for all": [
        "--nnodes 2 --node-rank 0 --rdzv-backend c10d --rdzv-conf store_type=tcp,read_timeout=90"
    ]
    * 2,
    "a gap in the node ranks": [
        "--nnodes 1:2 --node-rank 1 --rdzv-backend c10d --rdzv-conf last_call_timeout=1"
    ],
    "file store": [
        "--nnodes 2:2 --rdzv-backend c10d --rdzv-endpoint LOGS.store --rdzv-conf store_type=file"
        " --run-path --no-python"
    ]
    * 2,
}


@pytest.mark.parametrize("name", LINES)
def test_a_command_line(hosts, tmp_path, name):
    commands, env = [], {"FAILURES": int(name == "restart"), "CUDA_VISIBLE_DEVICES": "5,7"}
    env["PYTHONPATH"] = ORIGINALS  # --run-path does not add the script's folder
    for node, launcher in enumerate((TORCHRUN, LAUNCH)):
        for line in LINES[name]:
            options = shlex.split(line.replace("LOGS", str(tmp_path / f"logs{node}")))
            start = [*hosts.on(node, "localhost"), *launcher, *options]
            commands.append(([*start, WORKER, "--nnod", "-t", "a b"], env))
    outcomes, half = execute_all(commands, 200), len(LINES[name])
    theirs = shown_and_kept(outcomes[:half], tmp_path / "logs0")
    assert theirs[0] and all(theirs[1])
    assert shown_and_kept(outcomes[half:], tmp_path / "logs1") == theirs


def plugin_line(folder, node, *options):
    meeting = ["--nnodes", 2, "--rdzv-backend", "folder", "--rdzv-endpoint", folder]
    return [*meeting, "--rdzv-conf", f"place={1 - node}", "--nproc-per-node", node + 1, *options]


def test_a_plugin_of_torchrun_as_it_is_and_ported(hosts, tmp_path):
    theirs, ours = copies(tmp_path)
    results = []
    for at, (launcher, folder) in enumerate([(TORCHRUN, theirs), (LAUNCH, theirs), (LAUNCH, ours)]):
        (meeting := tmp_path / str(at)).mkdir()
        commands = [[*hosts.on(0), *launcher, *plugin_line(meeting, n), WORKER] for n in range(2)]
        outcomes = execute_all(
            [(each, {"PYTHONPATH": folder / "plugin"}) for each in commands], 200
        )
        results.append(
            [list(map(cases_of, outcomes)), sorted(p.name for p in meeting.glob("shut*"))]
        )
    assert results[0] == results[1] == results[2]
    assert (list(results[0][0][0]), results[0][1]) == (["2"], ["shut down 0", "shut down 1"])


def test_a_job_on_a_plugin_of_torchrun_restarts_and_has_a_world(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import rolemaker\njob = rolemaker.init()\ntotal = job.all_reduce(job.restart_count)\n"
        "assert job.restart_count or job.rank\nprint('total', total)"
    )
    env = {"PYTHONPATH": ORIGINALS / "plugin", "FOLDER": tmp_path}
    lines = [[*LAUNCH, *plugin_line(tmp_path, n, "--max-restarts", 1), script] for n in range(2)]
    outcomes = execute_all([(line, env) for line in lines], 200)
    assert "".join(map(succeeded, outcomes)).count("total 3") == 3
    assert "partially initialized" not in outcomes[0].stderr
    (tmp_path / "shut down 0").unlink()  # one node, with no endpoint, and the used store
    succeeded(execute([*LAUNCH, "--rdzv-backend", "folder", ROOT / "tests/data/sums.py"], env, 200))
    assert (tmp_path / "shut down 0").exists()


def test_a_lost_node_is_noticed_on_a_plugin_of_torchrun(tmp_path):
    env = environment({"PYTHONPATH": ORIGINALS / "plugin"})
    with ProcessSet() as crew:
        lines = [[*LAUNCH, *map(str, plugin_line(tmp_path, node))] for node in range(2)]
        for line in lines:
            line[line.index("--rdzv-conf") + 1] += ",keep_alive_interval=0.5"
        waiting = ["--no-python", "sh", "-c", "echo up; sleep 600"]
        kept, lost = (crew.start([*line, *waiting], env) for line in lines)
        eventually(lambda: kept.outcome(0).stdout and lost.outcome(0).stdout, 200)
        lost.process.kill()
        outcome = kept.outcome(60)
    assert (outcome.status, "stopped answering" in outcome.stderr) == (1, True)


def test_a_launcher_that_waits_inside_a_plugin_of_torchrun_can_be_stopped(tmp_path):
    line = [*LAUNCH, *plugin_line(tmp_path, 0), WORKER]  # it waits for rank 0's address
    with ProcessSet() as crew:
        waiting = crew.start(
            list(map(str, line)), environment({"PYTHONPATH": ORIGINALS / "plugin"})
        )
        eventually((tmp_path / "store").exists, 200)
        waiting.process.terminate()
        assert waiting.outcome(30).status == 143
