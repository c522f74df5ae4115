import json
import os
import signal
import sys
import time

import psutil
import pytest
from support import eventually, is_running

from rolemaker import ConfigError, LaunchError
from rolemaker.cluster import detect
from rolemaker.launch import LaunchConfig, ProcessContext


def test_the_life_of_a_child():
    child = ProcessContext(["sleep", "600"])
    assert (child.alive(), child.exit_code()) == (False, None)
    child.start()
    assert (child.alive(), child.wait(0.05), os.getpgid(child.pid)) == (True, None, child.pid)
    child.terminate()
    assert (child.alive(), child.exit_code()) == (False, -signal.SIGTERM)
    quick = ProcessContext(["sh", "-c", "exit 3"])
    quick.start()
    assert quick.wait(60) == 3
    with pytest.raises(LaunchError, match="no-such-program"):
        ProcessContext(["no-such-program"]).start()


@pytest.mark.parametrize("force", [False, True])
def test_stubborn_and_detached_descendants_are_killed(tmp_path, force):
    script = "trap '' TERM; (setsid sleep 600 & echo $!); env -i sleep 600 & echo $!; wait"
    with open(tmp_path / "pids", "w") as file:
        child = ProcessContext(["sh", "-c", script], stdout=file, grace=600 if force else 0.2)
        child.start()
    eventually(lambda: len((tmp_path / "pids").read_text().split()) == 2)
    child.terminate(force)
    assert child.exit_code() == -signal.SIGKILL
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))


def test_a_killed_shell_runs_no_further_command(tmp_path, monkeypatch):
    kill = psutil.Process.kill  # the pause is a busy machine's, in which the shell may act
    monkeypatch.setattr(psutil.Process, "kill", lambda process: (kill(process), time.sleep(0.02)))
    script = "for _ in {1..40}; do sleep 600 & done; echo up; wait -n; echo went on"
    with open(tmp_path / "out", "w") as file:
        child = ProcessContext(["bash", "-c", script], stdout=file)
        child.start()
    eventually((tmp_path / "out").read_text)
    child.terminate(force=True)
    assert ((tmp_path / "out").read_text(), child.exit_code()) == ("up\n", -signal.SIGKILL)


def test_a_long_endpoint_list_moves_to_a_private_file(tmp_path):
    endpoints = [f"node{number}.example:7000" for number in range(9000)]
    variables = {"PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints), "PADDLE_TRAINER_ID": "5"}
    command = [sys.executable, "-c", "print(flush=True); import time; time.sleep(600)"]
    with open(tmp_path / "out", "w") as out:
        child = ProcessContext(
            command, {"TOKEN": "x"}, variables=variables, rank=5, backup_dir=tmp_path, stdout=out
        )
        child.start()
    eventually((tmp_path / "out").read_text)
    env, path = psutil.Process(child.pid).environ(), tmp_path / "backup_env.5.json"
    try:
        assert "PADDLE_TRAINER_ENDPOINTS" not in env
        assert (env["PADDLE_BACKUP_ENV_PATH"], path.stat().st_mode & 0o777) == (str(path), 0o600)
        assert json.loads(path.read_text()) == variables
        assert list(detect(env).endpoints) == endpoints
    finally:
        child.terminate()
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"servers": 1, "nproc_per_node": 2}, "either"),
        ({"workers": 1, "layout": "symmetric"}, "only one way"),
        ({"workers": 0}, "1 to 4096"),
        ({"nproc_per_node": 10**9}, "1 to 4096"),
        ({"max_restarts": -1}, "--max-restarts"),
        ({"nnodes": 2, "run_mode": "rpc"}, "--master-addr"),
        ({"nnodes": "3:2", "master_addr": "a"}, "min <= max"),
        ({"nnodes": "two"}, "MIN:MAX"),
        ({"nnodes": 2, "master_addr": "a", "node_rank": 2}, "--node-rank is 2, but --nnodes is 2"),
        ({"run_mode": "ps"}, "needs roles"),
        ({"command": ["absent.py"]}, "no script"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, message):
    with pytest.raises(ConfigError, match=message):
        LaunchConfig(**{"command": [__file__], **options})


def test_the_orphan_of_a_child_that_has_ended_is_killed(tmp_path):
    with open(tmp_path / "pid", "w") as file:
        child = ProcessContext(["sh", "-c", "env -i sleep 600 & echo $!"], stdout=file)
        child.start()
    assert child.wait(60) == 0
    orphan = psutil.Process(int((tmp_path / "pid").read_text()))
    eventually(lambda: orphan.name() == "sleep")
    child.terminate()
    assert not is_running(orphan.pid)


def test_variables_reach_paddles_log_folder_only_with_a_list_that_has_to_move(tmp_path):
    env = {"PADDLE_LOG_DIR": str(tmp_path), "PADDLE_TRAINER_ID": "2", "TOKEN": "x"}
    long = {"TRAINER_IP_PORT_LIST": "a:1," * 40_000}
    for variables, files in (({"KEY": "x"}, []), (long, ["backup_env.2.json"])):
        child = ProcessContext("/bin/true", env, variables=variables)
        child.start()
        assert (child.wait(60), os.listdir(tmp_path)) == (0, files)
    assert json.loads((tmp_path / files[0]).read_text()) == long | {"PADDLE_TRAINER_ID": "2"}
