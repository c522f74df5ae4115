"""A small process on each host that writes the profile if the job is killed before it can.

It reads the recorders' temporary files, which outlive their processes while it holds them open.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rolemaker.profiling import recorder
from rolemaker.profiling.clocks import Clock
from rolemaker.profiling.output import Output
from rolemaker.roles.plan import Plan
from rolemaker.roles.roster import Roster

# A process holds the lock on its file until it dies. Until all have, this imports next to nothing.
_PROGRAM = """
import fcntl, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
plan = sys.stdin.read()
for file in sys.argv[1].split():
    fcntl.flock(int(file), fcntl.LOCK_SH)
sys.path[:] = sys.argv[2:]
from rolemaker.profiling.rescue import publish
publish(plan)
"""


class Source(NamedTuple):
    """Where a process on the same host finds a recorder's file, and what it needs to read it."""

    path: str
    capacity: int
    began: float
    main_thread: int


def offer(own: recorder.Recorder) -> Source:
    assert own.file
    fcntl.flock(own.file, fcntl.LOCK_EX)
    path = f"/proc/{os.getpid()}/fd/{own.file.fileno()}"
    return Source(path, own.capacity, own.began, threading.main_thread().ident or 0)


class Rescuer:
    def __init__(self, output: Output, sources: Mapping[int, Source]) -> None:
        """``sources`` are those of this host's ranks."""
        roster, path = output.roster, output.trace
        assert roster.plan
        if path and 0 not in sources:
            path = path.with_name(f"{path.stem}.{roster.hosts[min(sources)]}{path.suffix}")
        with contextlib.ExitStack() as opened:
            files = {}
            for rank, source in sources.items():
                with contextlib.suppress(OSError):  # a process in another container is left out
                    files[rank] = opened.enter_context(open(source.path, "rb")).fileno()
            search_path = [__file__.rsplit("/", 3)[0], *filter(None, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, " ".join(map(str, files.values())), *search_path],
                stdin=subprocess.PIPE,  # its output stays the job's, so launchers wait for it
                pass_fds=list(files.values()),
                start_new_session=True,  # a launcher kills the rank's whole process group
            )
        readable = [(rank, file, *sources[rank][1:]) for rank, file in files.items()]
        about = roster.hosts, roster.plan.roles, output.hosts, output.clocks, output.prints_table
        assert self._process.stdin
        with self._process.stdin as pipe:
            pipe.write(json.dumps([str(path or ""), time.time(), readable, *about]).encode())

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()


def publish(plan: str) -> None:
    name, started, readable, host_names, roles, hosts, clocks, prints_table = json.loads(plan)
    path, records = Path(name) if name else None, {}
    if path and path.exists() and path.stat().st_mtime > started:  # the job has written it all
        return
    for rank, descriptor, *details in readable:
        with open(descriptor, "rb") as file:
            records[rank] = recorder.read_file(file.read(), *details)
    roster, clocks = Roster(host_names, Plan(roles)), [Clock(*each) for each in clocks]
    remark = f"the job was killed. This is what host {host_names[min(records)]} had recorded."
    Output(roster, hosts, clocks, path, prints_table).publish(records, remark)
