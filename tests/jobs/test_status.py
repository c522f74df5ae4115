"""``rolemaker status``, and the launcher's help with logs and debugging."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
from support import (
    LAUNCH,
    by_hand,
    environment,
    eventually,
    execute,
    need,
    succeeded,
    write_script,
)

from rolemaker.mpi import launcher
from rolemaker.net import status_socket
from rolemaker.testing.processes import ProcessSet

STATUS = [sys.executable, "-m", "rolemaker", "status"]
STUCK = """
    job = rolemaker.init("server:1,worker:*")
    def load():
        while not os.path.exists(__file__ + ".go"): time.sleep(0.05)
    if job.is_worker():
        job.workers.all_reduce(1)
    open(f"{__file__}.{job.rank}", "w").write(str(os.getpid()))
    if job.rank == 2:
        with job.span("loading"):
            load()
    job.workers.barrier() if job.is_worker() else job.world.recv(1)
    job.rank == 1 and job.world.send(0, 0)
"""


@contextlib.contextmanager
def stuck_job(tmp_path, commands_for):
    """Yields the script and its pids. Afterwards the job must end well, and leave no socket."""
    script = write_script(tmp_path, STUCK, f"job{os.urandom(4).hex()}.py")
    notes = [script.with_name(f"{script.name}.{rank}") for rank in range(3)]
    with ProcessSet() as crew:
        started = [crew.start(list(map(str, c)), environment(e)) for c, e in commands_for(script)]
        eventually(lambda: all(note.exists() and note.read_text() for note in notes))
        pids = [int(note.read_text()) for note in notes]
        yield script, pids
        script.with_name(f"{script.name}.go").touch()
        for each in started:
            succeeded(each.outcome(60))
    assert not {address.pid for address in status_socket.addresses()} & set(pids)


def report(script, *options, on=()):
    """The part about one job, since other tests' jobs are listed too."""
    parts = succeeded(execute([*on, *STATUS, *options], timeout=120)).split("\n\n")
    return next((part for part in parts if part.startswith(script.name)), "")


def test_status_shows_who_waits_for_whom(tmp_path):
    def commands(script):
        return [([launcher.find_mpirun(), "-n", 3, sys.executable, script], {})]

    with stuck_job(tmp_path, commands) as (script, pids):
        shown = eventually(lambda: (s := report(script, "--stacks")).count("waits in") == 2 and s)
        assert "1 server, 2 workers on host" in shown
        assert re.search(rf"worker 1 .* runs at {script.name}:6, in span 'loading'", shown)
        assert re.search(r"worker 0 .* waits in workers.barrier at \S+:13 for worker 1 \(", shown)
        assert re.search(r"server 0 .* waits in world.recv at \S+:13 for worker 0 \(", shown)
        assert "workers 0, 1  workers.all_reduce #1" in shown and "line 6, in load" in shown

        os.kill(pids[0], signal.SIGSTOP)  # the one that is asked first
        try:
            eventually(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
            assert re.search(rf"server 0 .* stopped \(pid {pids[0]}\)", report(script))
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            eventually(lambda: f"pid {pids[2]}  stopped" in succeeded(execute(STATUS, timeout=120)))
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

        need(os.geteuid() == 0, "root, to be another user")
        name = next(each.name for each in status_socket.addresses() if each.pid == pids[1])
        stranger = (
            "import os, socket, sys; os.setuid(65534); s = socket.socket(socket.AF_UNIX); "
            "s.connect('\\0' + sys.argv[1]); s.settimeout(30); print(s.recv(99))"
        )
        assert succeeded(execute([sys.executable, "-c", stranger, name[1:]])) == "b''\n"


def test_status_covers_other_hosts(mpich, hosts, tmp_path):
    def commands(script):
        variables = by_hand(3, f"{hosts.address(0)}:29778", **hosts.tcp_only)
        return [([*hosts.on(r // 2), sys.executable, script], e) for r, e in enumerate(variables)]

    with stuck_job(tmp_path, commands) as (script, pids):
        eventually(lambda: re.search(r"host host1\) +runs at", report(script, on=hosts.on(0))))
        eventually(lambda: report(script, on=hosts.on(1)).count("host host0) ") == 2)
        os.kill(pids[2], signal.SIGSTOP)
        try:
            eventually(lambda: f"silent (pid {pids[2]})" in report(script, on=hosts.on(0)))
        finally:
            os.kill(pids[2], signal.SIGCONT)


def test_the_launcher_learns_the_roles_that_the_script_chooses(mpich, tmp_path):
    script = write_script(
        tmp_path,
        """
        print("before", os.environ["RANK"])
        job = rolemaker.init("server:1,worker:*")
        print("after", job.rank)
        job.world.barrier()
        sys.exit(job.rank == 2 and len(sys.argv) > 1)
        """,
    )
    shown = succeeded(execute([*LAUNCH, "-n", 3, "--show", "worker", script])).splitlines()
    lines = [f"[worker {r - 1}] {when} {r}" for r in (1, 2) for when in ("after", "before")]
    assert sorted(shown) == lines
    outcome = execute([*LAUNCH, "-n", 3, script, "fail"])
    assert "[server 0] after 0" in outcome.stdout
    assert re.search(r"since worker 1 \(rank 2, host \S+\) exited with status 1", outcome.stderr)


def test_one_rank_can_use_the_debugger(tmp_path):
    script = write_script(
        tmp_path,
        """
        job = rolemaker.init()
        values = [job.rank]
        breakpoint() if job.rank == 1 else print("read", repr(sys.stdin.read()))
        print("sum", job.workers.all_reduce(values[0]))
        """,
    )
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        keys.write(b"!values[0] = 41\ncontinue\n")
        command = [*LAUNCH, "-n", "2", "--stdin", "1", script]
        shown = subprocess.check_output(
            command, stdin=stdin, env=environment(), timeout=60
        ).decode()
    assert shown.count("sum 41") == 2 and "(Pdb)" in shown and "read ''" in shown
    assert "from 0 to 1" in execute([*LAUNCH, "-n", 2, "--stdin", 2, script]).stderr
