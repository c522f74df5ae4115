"""``rolemaker launch`` on one node."""

import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support import (
    LAUNCH,
    ROOT,
    environment,
    eventually,
    execute,
    execute_all,
    free_port,
    is_mpich,
    is_running,
    succeeded,
    write_script,
)

from rolemaker.launch import CollectiveLauncher, LaunchConfig
from rolemaker.testing.processes import ProcessSet

SUMS = ROOT / "tests/data/sums.py"


def launch(*arguments, env=None):
    return execute([*LAUNCH, *arguments], env, timeout=120)


def test_two_default_jobs_at_once_under_an_outer_launchers_variables():
    outer = {"RANK": 7, "WORLD_SIZE": 9, "PMI_RANK": 7, "PMI_SIZE": 9, "PADDLE_TRAINER_ID": 7}
    first, second = execute_all(
        [
            ([*LAUNCH, "--servers", 2, "--workers", 2, SUMS], outer),
            ([*LAUNCH, "--nproc_per_node", 2, "--layout=symmetric", SUMS], {}),
        ]
    )
    assert "RESULT 2 servers, 2 workers: 10 over shm\n" in succeeded(first)
    assert "RESULT 1 server, 1 worker: 3 over shm\n" in succeeded(second)
    assert first.stderr + second.stderr == ""


def test_the_scripts_arguments_are_passed_on_exactly(tmp_path):
    arguments = ["--workers", "3", "-m", "--", "", "a b", "$HOME", "--help", "--n"]
    script = write_script(tmp_path, "print(sys.argv[1:])", "show.py")
    for command in ([script], ["-m", "show"], ["--no-python", sys.executable, script]):
        outcome = launch(*command, *arguments, env={"PYTHONPATH": tmp_path})
        assert succeeded(outcome).endswith(f"{arguments}\n")


def test_a_dry_run_starts_nothing(tmp_path):
    text = succeeded(
        launch("--dry-run", "--servers", 1, "--workers", 2, write_script(tmp_path, "1/0"))
    )
    assert re.search(r"0 +server 0\n1 +worker 0\n2 +worker 1", text)


@pytest.mark.parametrize(
    ("options", "status", "shown"),
    [
        ("--nnodes 2 --master-addr a:7 --dry-run", 0, "c10d at a:7"),
        ("--nnodes 2 --master-addr a --layout server:1,worker:3 --dry-run", 0, "of other sizes"),
        ("--nnodes 2 --master-addr a:7 --master-port 8", 2, "Give one"),
        ("--master-port 99999", 2, "65535"),
        ("--node-rank 1", 2, "but --nnodes is 1"),
        ("--tee 4", 2, "1 for stdout"),
        ("--signals-to-handle SIGKILL", 2, "can be caught"),
        ("--numa-binding node --dry-run", 0, "--numa-binding has no effect"),
        (
            "--nnodes 2 --master-addr 127.0.0.1:1 --node-rank 1 --rdzv-conf timeout=0.2,is_host=n",
            1,
            "within 0.2 s",
        ),
        ("--workers 1 --show workers", 2, "Write 'worker'"),
    ],
)
def test_slips_in_options(mpich, options, status, shown):
    outcome = launch(*options.split(), SUMS)
    assert (outcome.status, shown in outcome.stdout + outcome.stderr) == (status, True)


@pytest.mark.skipif(is_mpich(), reason="needs Open MPI")
def test_open_mpi_refuses_what_it_cannot_honour():
    outcome = launch("--nnodes", 2, "--master-addr", "a", "--servers", 1, "--workers", 1, SUMS)
    assert outcome.status == 2
    assert "-n 4 --host HOST0:2,HOST1:2 -x ROLEMAKER_ROLES=server:1,worker:1," in outcome.stderr


def variables_of_children(*options, env=None):
    text = succeeded(launch(*options, "--no-python", "env", env=env))
    children = {}
    for label, name, value in re.findall(r"^\[(.*?)\] (\w+)=(.*)$", text, re.MULTILINE):
        children.setdefault(label, {})[name] = value
    return children


def test_the_variables_of_each_mode(mpich):
    stale = {"PADDLE_TRAINER_ID": 7, "TF_CONFIG": "{", "OMP_NUM_THREADS": "", "MKL_NUM_THREADS": 5}
    ps = variables_of_children("--servers", 1, "--workers", 2, env=stale)
    server, worker = ps["server 0"], ps["worker 1"]
    assert not {"PADDLE_TRAINER_ID", "TF_CONFIG"} & server.keys()
    assert server["PADDLE_PSERVERS_IP_PORT_LIST"] == f"{server['POD_IP']}:{server['PADDLE_PORT']}"
    names = (
        "RANK",
        "ROLE_NAME",
        "ROLE_RANK",
        "TRAINING_ROLE",
        "PADDLE_TRAINER_ID",
        "MKL_NUM_THREADS",
    )
    assert [worker[name] for name in names] == ["2", "worker", "1", "TRAINER", "1", "5"]
    assert worker["OMP_NUM_THREADS"] == str(max(1, len(os.sched_getaffinity(0)) // 3))

    first, second = variables_of_children("-n", 2, "--run-mode", "rpc").values()
    assert first["PADDLE_MASTER_ENDPOINT"] == second["PADDLE_MASTER_ENDPOINT"]
    assert first["PADDLE_WORKER_ENDPOINT"] != second["PADDLE_WORKER_ENDPOINT"]
    assert {first["PADDLE_TRAINER_ID"], second["PADDLE_TRAINERS_NUM"]} <= set("012")


def test_the_makers_read_a_moved_list_and_nothing_stays(mpich, tmp_path):
    source = """
    assert "ROLEMAKER_ENDPOINTS" not in os.environ and "PADDLE_TRAINER_ENDPOINTS" not in os.environ
    maker = rolemaker.PaddleCloudRoleMaker()
    assert len(maker.get_trainer_endpoints()) == 2 and "mpi4py" not in sys.modules
    assert maker.get_local_endpoint().endswith(os.environ["PADDLE_PORT"])
    maker.barrier()
    """
    (tmp_path / "temporary").mkdir()
    env = {"PADDLE_ENV_LIMIT_LEN": 10, "TMPDIR": tmp_path / "temporary"}
    succeeded(launch("--servers", 1, "--workers", 2, write_script(tmp_path, source), env=env))
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("fault", "status", "shown"),
    [
        ("sys.exit(3)", 3, "exited with status 3"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
        ("{}['key']", 1, "KeyError: 'key'"),
    ],
)
def test_the_root_cause_sets_the_status_and_is_printed_last(mpich, tmp_path, fault, status, shown):
    source = f"""
    import atexit
    is_culprit = os.environ["RANK"] == "2"
    if is_culprit:
        atexit.register(time.sleep, 0.8)  # its peers fail before it has exited
    job = rolemaker.init()
    job.barrier()
    if is_culprit:
        {fault}
    job.barrier() if job.is_worker() else time.sleep(600)
    """
    script = write_script(tmp_path, source)
    outcome = launch("--servers", 1, "--workers", 2, "--log-dir", tmp_path, script)
    ending = outcome.stderr.rpartition("rolemaker: ")[2]
    assert outcome.status == status
    assert ending.startswith("the job failed, since worker 1 (rank 2, host")
    assert shown in ending
    assert ending.endswith(f"log: {tmp_path}/workerlog.2\n")


def test_a_process_that_never_starts_mpi_is_named(mpich, tmp_path):
    outcome = launch(
        "--workers", 2, write_script(tmp_path, "int(os.environ['RANK']) or rolemaker.init()")
    )
    assert outcome.status == 1
    assert re.search(r"worker 1 .* ended without starting MPI", outcome.stderr)


def test_restarts_count_up_and_logs_keep_each_attempt(mpich, tmp_path):
    source = """
    job = rolemaker.init()
    print("attempt", job.restart_count, "sum", job.all_reduce(1))
    job.barrier()
    sys.exit(5 * (job.rank == 1 and job.restart_count < 2))
    """
    options = ["--workers", 2, "--log-dir", tmp_path, "--show", 0, write_script(tmp_path, source)]
    assert launch("--max-restarts", 1, *options).status == 5
    lines = succeeded(launch("--max-restarts", 2, *options)).splitlines()
    assert lines == [f"[worker 0] attempt {count} sum 2" for count in range(3)]
    assert re.findall(r"attempt (\d) sum", (tmp_path / "workerlog.1").read_text()) == list("01012")


def test_no_output_is_lost_or_mixed(mpich, tmp_path):
    source = """
    rank = os.environ["RANK"].encode()
    for number in range(30_000):
        os.write(1, rank * 500)
        os.write(1, b" \\xff\\0 %d\\n" % number)
    os.write(1, b"half")
    """
    script = write_script(tmp_path, source)
    command = [*LAUNCH, "--workers", "3", "--log-dir", tmp_path, script]
    console = subprocess.run(command, env=environment(), capture_output=True, timeout=200).stdout
    for rank in (b"0", b"1", b"2"):
        written = b"".join(rank * 500 + b" \xff\0 %d\n" % n for n in range(30_000)) + b"half"
        assert (tmp_path / f"workerlog.{rank.decode()}").read_bytes() == written
        shown = re.findall(rb"^\[worker " + rank + rb"\] (.*)$", console, re.MULTILINE)
        assert b"".join(shown) == written.replace(b"\n", b"")
        assert len(shown) < 30_020  # a line is cut only if its writer pauses in the middle


def test_a_terminal_gets_colours_and_half_lines_at_once(mpich, tmp_path):
    script = write_script(tmp_path, "print('prompt> ', end=''); time.sleep(600)")
    screen, terminal = pty.openpty()
    launcher = subprocess.Popen(
        [*LAUNCH, "--workers", "1", script], stdout=terminal, env=environment({"NO_COLOR": ""})
    )
    try:
        assert os.read(screen, 999) == b"\x1b[36m[worker 0]\x1b[0m prompt> "
    finally:
        launcher.terminate()
        launcher.wait(60)


@pytest.mark.parametrize("redirection", ["| head -n 1", "> /dev/full"])
def test_a_console_that_fails_leaves_no_orphans(mpich, redirection):
    command = [*LAUNCH, "--workers", 2, "--no-python", "yes"]
    outcome = execute(["sh", "-c", f'"$@" {redirection}', "-", *command])
    assert "cannot write its output" in outcome.stderr


def test_a_full_disk_costs_only_the_log(mpich, tmp_path):
    (tmp_path / "workerlog.0").symlink_to("/dev/full")
    outcome = launch("--log-dir", tmp_path, "--no-python", "echo", "hello")
    assert succeeded(outcome) == "[rank 0] hello\n"
    assert "No space left" in outcome.stderr


FAMILY = """
import signal, subprocess
if os.environ["RANK"] == "1":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("pids", os.getpid(), child.pid)
time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_outlives_a_signalled_launcher(mpich, tmp_path, number):
    command = [*LAUNCH, "-n", "2", "--grace", "0.5", str(write_script(tmp_path, FAMILY))]
    with ProcessSet() as crew:
        launcher = crew.start(command, environment({"TMPDIR": tmp_path}))
        eventually(lambda: launcher.outcome(0).stdout.count("\n") == 2)
        launcher.process.send_signal(number)
        outcome = launcher.outcome(60)
        assert outcome.status == (-9 if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert not any(map(is_running, re.findall(r" (\d+)\b(?!])", outcome.stdout)))
        eventually(lambda: not crew.alive())
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]


def test_signals_are_forwarded_once_and_a_checkpoint_completes(mpich, tmp_path):
    source = """
    import signal
    def checkpoint(*_):
        print("saving")
        time.sleep(3)
        sys.exit("saved")
    signal.signal(signal.SIGUSR1, lambda *_: print("usr1"))
    signal.signal(signal.SIGTERM, checkpoint)
    job = rolemaker.init()
    print("ready")
    while True:
        time.sleep(0.1)
    """
    command = ["nohup", *LAUNCH, "-n", "2", "--grace", "30", str(write_script(tmp_path, source))]
    with ProcessSet() as crew:
        launcher = crew.start(command, environment())
        eventually(lambda: launcher.outcome(0).stdout.count("ready") == 2)
        for number in (signal.SIGHUP, signal.SIGUSR1):
            launcher.process.send_signal(number)
        eventually(lambda: launcher.outcome(0).stdout.count("usr1") == 2)
        launcher.process.terminate()
        status, stdout, stderr, _ = launcher.outcome(60)
    assert (status, stdout.count("usr1"), stdout.count("saving"), stderr.count("saved")) == (
        143,
        2,
        2,
        2,
    )


def test_from_python(capfd):
    with CollectiveLauncher(LaunchConfig([SUMS], servers=1, workers=1)) as launcher:
        launcher.launch()
        assert launcher.watch() == 0
    assert "1 server, 1 worker: 3" in capfd.readouterr().out


def test_a_stalled_console_keeps_nothing_from_the_log_nor_the_launcher_from_ending(mpich, tmp_path):
    source = """
    print(("x" * 100 + "\\n") * 900, end="")  # more than the console takes, but it fits the pipes
    print("last words")
    open(__file__ + ".done", "w").close()
    time.sleep(600)
    """
    command = [*LAUNCH, "--grace", "0.2", "--log-dir", tmp_path, write_script(tmp_path, source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment(), **pipes) as launcher:
        try:
            eventually((tmp_path / "job.py.done").exists)
        finally:
            launcher.terminate()
        assert launcher.wait(60) == 143
    assert (tmp_path / "workerlog.0").read_text() == ("x" * 100 + "\n") * 900 + "last words\n"


def test_watching_with_a_time_limit(tmp_path):
    script = write_script(tmp_path, f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)")
    with CollectiveLauncher(LaunchConfig([script], workers=2)) as launcher:
        launcher.launch()
        assert (launcher.watch(0), launcher.watch(timeout=0.3)) == (None, None)
        assert [each.proc.poll() for each in launcher.procs] == [None] * (2 if is_mpich() else 1)
        (tmp_path / "go").touch()
        eventually(lambda: launcher.watch(0) is not None)
        assert launcher.watch() == 0
    (tmp_path / "go").unlink()
    with CollectiveLauncher(LaunchConfig([script], max_restarts=int(is_mpich()))) as launcher:
        launcher.launch()
    assert launcher.watch() == 143


def test_children_do_not_get_the_port_that_the_launchers_store_holds(tmp_path):
    source = "import socket; socket.socket().bind(('127.0.0.1', int(os.environ['MASTER_PORT'])))"
    port = free_port()
    meeting = [
        "--master_port",
        port,
        "--rdzv_backend",
        "c10d",
        "--rdzv_endpoint",
        f"localhost:{port}",
    ]
    succeeded(launch(*meeting, write_script(tmp_path, source)))


def test_ctrl_z_stops_and_resumes_all_descendants(tmp_path):
    source = f"""
    import subprocess
    job = rolemaker.init()
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("pids", os.getpid(), child.pid)
    while job.all_reduce(int(os.path.exists('{tmp_path}/go'))) < 2:
        time.sleep(0.01)
    child.kill()
    """
    # In a group of its own, as under a shell. The kernel ignores Ctrl-Z in an orphaned one.
    as_a_job = "import os, sys; os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [
        sys.executable,
        "-c",
        as_a_job,
        *LAUNCH,
        "-n",
        "2",
        str(write_script(tmp_path, source)),
    ]
    with ProcessSet() as crew:
        launcher = crew.start(command, environment())
        eventually(lambda: launcher.outcome(0).stdout.count("\n") == 2)
        pids = [launcher.process.pid, *re.findall(r" (\d+)\b(?!])", launcher.outcome(0).stdout)]
        family = [psutil.Process(int(pid)) for pid in pids]
        for number in (signal.SIGTSTP, signal.SIGCONT) * 2:
            os.killpg(launcher.process.pid, number)
            wanted = {number == signal.SIGTSTP}
            eventually(lambda w=wanted: {each.status() == "stopped" for each in family} == w)
        (tmp_path / "go").touch()
        assert launcher.outcome(60)[::2] == (0, "")


def test_a_signal_to_handle_is_passed_on_and_ends_the_job(mpich, tmp_path):
    source = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.3), sys.exit("saved")))
    print("ready")
    time.sleep(600)
    """
    options = [
        "-n",
        "2",
        "--signals-to-handle",
        "SIGTERM,SIGUSR1",
        str(write_script(tmp_path, source)),
    ]
    with ProcessSet() as crew:
        launcher = crew.start([*LAUNCH, *options], environment())
        eventually(lambda: launcher.outcome(0).stdout.count("ready") == 2)
        launcher.process.send_signal(signal.SIGUSR1)
        outcome = launcher.outcome(60)
    assert (outcome.status, outcome.stderr.count("saved")) == (128 + signal.SIGUSR1, 2)


def test_a_plain_line_of_the_other_launcher_gives_its_variables_on_any_mpi(tmp_path):
    source = """
    names = "RANK LOCAL_RANK WORLD_SIZE ROLE_NAME MASTER_ADDR MASTER_PORT".split()
    print(*map(os.environ.get, names), rolemaker.init("symmetric").role)
    """
    options = ["--nproc=2", "--master_addr", "127.0.0.1", "--master_port", 7700, "--role", "a:"]
    text = succeeded(launch(*options, write_script(tmp_path, source)))
    assert "0 0 2 a: 127.0.0.1 7700 server\n" in text
    assert "1 1 2 a: 127.0.0.1 7700 worker\n" in text
