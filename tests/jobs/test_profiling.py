"""Statistics, stragglers and the trace, from real jobs."""

import gc
import json
import re
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest
from support import LAUNCH, by_hand, execute, execute_all, mpirun, need, succeeded, write_script

import rolemaker
from rolemaker import ps
from rolemaker.ps.engine import Engine
from rolemaker.testing import run

ROLEMAKER = [sys.executable, "-m", "rolemaker"]


def read(path):
    """Each process's calls by its name, and the summary."""
    trace = json.loads(path.read_text())
    events = trace["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    calls = {name: [] for name in names.values()}
    for event in events:
        if event["ph"] == "X":
            calls[names[event["pid"]]].append(event)
    for own in calls.values():
        assert_nested(own)
    return calls, trace["otherData"]["summary"]


def assert_nested(events):
    """Viewers drop an event that only partly overlaps another on its thread."""
    open_until = {}
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        start, stack = round(event["ts"] * 1000), open_until.setdefault(event["tid"], [])
        stack[:] = [stop for stop in stack if stop > start]
        stack.append(start + round(event["dur"] * 1000))
        assert start >= 0 and stack[-1] == min(stack) >= start, event


def named(events, name):
    return [event for event in events if event["name"] == name]


def stragglers(text):
    return re.findall(r"^straggler: (\w+ \d+)", text, re.MULTILINE)


def every_kind_of_call(job):
    group, x = job.workers, np.ones(250, np.float32)
    other = 1 - group.rank
    for _ in range(3):  # the first is prepared, and the rest take the warm path
        group.barrier()
        group.all_reduce(x, out=x)
        group.all_reduce(x, name="gradient")
        group.all_reduce_many({"a": x, "b": x[:25]})
        group.reduce(1.5)
        group.broadcast(x if group.rank == 0 else None)
        group.scatter([b"a" * 100_000, b"b" * 100_000])
        group.iall_gather(x).wait()
        group.sendrecv(x, other, other)
        group.send(x, other)
        group.recv(other)
        sending = group.isend(np.zeros(1 << 17, np.uint8), other)
        rolemaker.wait_any([group.irecv(other)])
        sending.wait()
    with job.span("rest"):
        time.sleep(0.4 * group.rank)
        group.scan(x)
    return job.stats()


@pytest.mark.parametrize("extension", ["", "1"], ids=["compiled", "numpy"])
def test_statistics_count_every_call_and_separate_waiting(path, extension):
    early, late = run(every_kind_of_call, 2, env=path | {"ROLEMAKER_NO_EXTENSION": extension})
    each_time = {
        **dict.fromkeys(("all_reduce", "all_reduce(name='gradient')", "broadcast"), 1000),
        **dict.fromkeys(("iall_gather", "send", "recv"), 1000),
        **dict.fromkeys(("isend", "irecv"), 1 << 17),
        "barrier": 0,
        "all_reduce_many": 1100,
        "reduce": 8,
        "sendrecv": 2000,
    }
    for stats in (early, late):
        counted = {call: (its["count"], its["bytes"]) for call, its in stats["workers"].items()}
        assert counted.items() >= {(call, (3, 3 * size)) for call, size in each_time.items()}
        assert all(0 <= its["waited"] <= its["time"] for its in stats["workers"].values())
    assert early["workers"]["scatter"]["bytes"] == pytest.approx(600_000, rel=0.01)
    assert late["workers"]["scatter"]["bytes"] == pytest.approx(300_000, rel=0.01)
    assert early["span"]["rest"]["waited"] >= early["workers"]["scan"]["waited"] > 0.2
    assert late["span"]["rest"]["time"] - late["span"]["rest"]["waited"] >= 0.4


def relay(job):
    """Worker 3 holds up worker 2, which is then the last to come to a group without worker 3."""
    rest = job.workers.split(job.rank < 3 or None, name="rest")
    for _ in range(4):
        with job.span("step"):
            with job.span("load"):
                time.sleep(0.4 if job.rank == 3 else 0.01)
            if job.rank == 3:
                job.workers.send("batch", 2)
            else:
                job.rank == 2 and job.workers.recv(3)
                rest.barrier()


def test_the_late_process_is_blamed_and_not_those_it_held_up(path, tmp_path, capfd):
    file = tmp_path / "new folder" / "trace.json"
    run(relay, 4, env=path | {"ROLEMAKER_STATS": "1", "ROLEMAKER_TRACE": str(file)})
    printed, (calls, summary) = capfd.readouterr().err, read(file)
    assert stragglers(printed) == stragglers(summary) == ["worker 3"]
    assert "Most of the difference is in span 'load'" in summary
    assert re.search(r"rest\.barrier +3 ", printed)  # 4 calls on 3 of the 4 workers
    assert Counter(event["name"] for event in calls["worker 3"]) == {
        **dict.fromkeys(("step", "load", "send"), 4),
        "split": 1,
    }
    assert {e["args"]["waited_for"] for e in named(calls["worker 0"], "barrier")} == {"worker 2"}
    assert {e["args"]["waited_for"] for e in named(calls["worker 2"], "recv")} == {"worker 3"}


def test_a_parameter_server_is_traced_on_both_sides(tmp_path):
    def train(job):
        tables = {"w": ps.Dense(250)}
        if job.is_server():
            gc.disable()
            ps.serve(job, tables)
            return [each for each in gc.get_objects() if isinstance(each, Engine)]
        with ps.connect(job) as client:
            for _ in range(4):
                time.sleep(0.3 if job.role_rank == 1 else 0.01)
                client.push_pull("w", np.ones(250, np.float32), step=True)
            client.ipull("w").wait()
        return job.stats()["ps"]

    file = tmp_path / "trace.json"
    kept, worker, *_ = run(train, 4, "server:1,worker:*", env={"ROLEMAKER_TRACE": str(file)})
    calls, summary = read(file)
    assert not kept  # the tables are freed as serve returns
    assert stragglers(summary) == ["worker 1"]
    assert (worker["push_pull"]["count"], worker["push_pull"]["bytes"]) == (4, 8000)
    assert worker["ipull"]["bytes"] + worker["wait"]["bytes"] == 1000
    assert worker["push_pull"]["waited"] > 0.6
    served = [event for event in calls["server 0"] if event["args"].get("peer") == "worker 0"]
    ops = Counter(op for event in served for op in event["name"].split("+"))
    assert ops == {"hello": 1, "push": 4, "step": 4, "pull": 5, "close": 1}
    assert sum(event["args"]["bytes"] for event in served) == 9000


def test_the_trace_keeps_the_latest_events_and_says_what_it_dropped(tmp_path):
    name = 'a "name", \\ $x$ \n µ'

    def many(job):
        for _ in range(1000):
            job.workers.barrier()
        for step in range(9000):
            with job.span(f"step {step}"):
                pass
        with job.span(name):
            job.workers.barrier()

    def few(job):
        with job.span(name):
            job.workers.barrier(name=name)

    file = tmp_path / "trace.json"
    run(many, 2, env={"ROLEMAKER_TRACE": str(file), "ROLEMAKER_TRACE_EVENTS": "100"})
    calls, summary = read(file)
    assert [len(each) for each in calls.values()] == [100, 100]
    assert calls["worker 0"][-1]["name"] == "barrier"
    assert "dropped the 19,804 oldest events of workers 0, 1" in summary
    assert re.search(r"workers\.barrier +1,001 ", summary) and "(other names)" in summary
    run(few, 2, env={"ROLEMAKER_TRACE": str(file)})
    assert [e["name"] for e in read(file)[0]["worker 1"]] == [name, f"barrier(name={name!r})"]
    pytest.importorskip("matplotlib")
    shown = succeeded(execute([*ROLEMAKER, "trace", file, "--plot", tmp_path / "trace.png"]))
    assert shown == read(file)[1] + "\n"
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")


ENDING = """
    import signal
    job = rolemaker.init(trace=sys.argv[1], timeout=2 if "STOP" in sys.argv[2] else None)
    for _ in range(5):
        job.workers.barrier()
    with job.span("last"):
        if job.rank == 1:
            time.sleep(0.2)
            exec(sys.argv[2])
        job.workers.barrier()
"""


@pytest.mark.parametrize(
    "failure", ["1 / 0", "job.abort('no')", "os.kill(os.getpid(), signal.SIGKILL)"]
)
@pytest.mark.parametrize("launcher", ["mpirun", "launch"])
def test_the_trace_is_written_when_the_job_fails(tmp_path, failure, launcher):
    arguments = write_script(tmp_path, ENDING), tmp_path / "trace.json", failure
    is_ours = launcher == "launch"
    outcome = execute([*LAUNCH, "-n", 3, *arguments]) if is_ours else mpirun(3, *arguments)
    assert outcome.status and len(re.findall(r"(?m)^(?!  \|).*trace is in", outcome.stderr)) == 1, (
        outcome.stderr
    )
    calls, _ = read(tmp_path / "trace.json")
    assert [len(named(each, "barrier")) >= 5 for each in calls.values()] == [True] * 3
    if "SIGKILL" not in failure:
        assert [e["name"] for e in calls["worker 2"][-2:]] == ["last", "barrier"]
        assert calls["worker 2"][-1]["args"] == {"unfinished": True}
    assert sorted(each.name for each in tmp_path.iterdir()) == ["job.py", "trace.json"]


def test_a_stopped_process_is_missing_from_the_trace_and_named(tmp_path):
    file, stop = tmp_path / "trace.json", "os.kill(os.getpid(), signal.SIGSTOP)"
    outcome = mpirun(3, write_script(tmp_path, ENDING), file, stop)
    calls, summary = read(file)
    assert outcome.stderr.count("Traceback") == 1
    assert list(calls) == ["worker 0", "worker 2"] and "No record came from worker 1" in summary


def test_a_job_that_continues_keeps_the_records_of_failed_workers(tmp_path):
    script = write_script(
        tmp_path,
        """
        job = rolemaker.init(trace=sys.argv[1])
        job.workers.barrier()
        assert job.rank > 1
        job.workers.shrink().all_reduce(1)
        """,
    )
    succeeded(execute([*LAUNCH, "-n", 4, "--on-failure", "continue", script, tmp_path / "t.json"]))
    calls, _ = read(tmp_path / "t.json")
    assert [len(named(each, "all_reduce")) for each in calls.values()] == [0, 0, 1, 1]


def test_clocks_are_aligned_and_one_process_can_ask_for_all(mpich, hosts, tmp_path):
    shifted = ["unshare", "--time", "--monotonic", "1000"]
    need(execute([*shifted, "true"]).status == 0, "time namespaces")
    script = write_script(
        tmp_path,
        """
        job = rolemaker.init()
        for _ in range(20):
            time.sleep(0.03 * job.rank)
            job.workers.barrier()
        """,
    )
    first, second = by_hand(2, f"{hosts.address(0)}:29777", **hosts.tcp_only)
    file = tmp_path / "trace.json"
    commands = [
        ([*hosts.on(0), sys.executable, script], first | {"ROLEMAKER_TRACE": file}),
        ([*hosts.on(1), *shifted, sys.executable, script], second),
    ]
    list(map(succeeded, execute_all(commands)))
    calls, summary = read(file)
    error = int(re.search(r"aligned to within (\d+) µs", summary)[1]) + 1
    assert len(calls["worker 0"]) == 20 and error < 30_000
    for early, late in zip(*calls.values(), strict=True):
        assert late["ts"] - error <= early["ts"] + early["dur"]
        assert early["ts"] - error <= late["ts"] + late["dur"]
    assert stragglers(summary) == ["worker 1"]


def test_workers_exit_with_a_profile_though_a_server_never_ends(mpich, tmp_path):
    script = write_script(
        tmp_path,
        """
        job = rolemaker.init("server:1,worker:1")
        job.world.barrier()
        while job.is_server() and not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        """,
    )
    file = tmp_path / "trace.json"
    commands = [([sys.executable, script, file], env) for env in by_hand(2, ROLEMAKER_TRACE=file)]
    list(map(succeeded, execute_all(commands)))
    assert list(read(file)[0]) == ["server 0", "worker 0"]


def test_a_process_alone_writes_a_trace_for_each_role_maker(tmp_path):
    script = write_script(
        tmp_path,
        """
        for name in ("first", "second"):
            with rolemaker.init(trace=sys.argv[1]) as job, job.span(name):
                if os.fork() == 0:
                    with job.span("child"):
                        sys.exit()
                os.wait()
        """,
    )
    succeeded(execute([sys.executable, script, tmp_path / "t.json"]))
    for name, file in (("first", "t.json"), ("second", "t.2.json")):
        assert [event["name"] for event in read(tmp_path / file)[0]["worker 0"]] == [name]


def test_closed_role_makers_are_written_and_freed_though_stderr_is_closed(tmp_path):
    script = write_script(
        tmp_path,
        """
        import threading
        for _ in range(12):
            with rolemaker.init(trace=sys.argv[1]) as job:
                job.barrier()
            time.sleep(0.1)
        sys.stderr.close()
        assert threading.active_count() < 20
        """,
    )
    succeeded(mpirun(2, script, tmp_path / "t.json"))
    assert len(list(tmp_path.glob("t*.json"))) == 12


def test_a_listening_thread_hides_no_straggler(capfd):
    def listen_and_work(job):
        listener = threading.Thread(target=job.world.recv, args=(1 - job.rank,))
        listener.start()
        for _ in range(3):
            time.sleep(0.3 * job.rank)
            job.workers.barrier()
        job.world.send("stop", 1 - job.rank)
        listener.join()

    run(listen_and_work, 2, env={"ROLEMAKER_STATS": "1"})
    assert stragglers(capfd.readouterr().err) == ["worker 1"]


def test_bad_settings_and_files_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").write_text('{"traceEvents": [')
    for trace in (tmp_path, tmp_path / "file" / "trace.json", 3):
        with pytest.raises(rolemaker.ConfigError, match="name of a file"):
            rolemaker.init(trace=trace)
    with rolemaker.init() as job, pytest.raises(rolemaker.ConfigError, match="Give a string"):
        job.span(3)
    for name in ("ROLEMAKER_STATS", "ROLEMAKER_TRACE_EVENTS"):
        with monkeypatch.context() as patch, pytest.raises(rolemaker.ConfigError, match=name):
            patch.setenv(name, "-1")
            rolemaker.init()
    for name, reason in (("file", "not a whole trace"), ("absent", "cannot be read")):
        outcome = execute([*ROLEMAKER, "trace", tmp_path / name])
        assert outcome.status == 2 and reason in outcome.stderr


def test_reports_show_where_the_processes_diverged():
    def diverge(job):
        errors = []
        for step in range(4 if job.rank == 1 else 3):
            with job.span("batch"):
                step < 3 and job.workers.all_reduce(step)
        for make in (
            lambda: job.workers.all_reduce(np.zeros(job.rank)),
            lambda: job.workers.recv(1 - job.rank),
            lambda: job.workers.recv(1 - job.rank, timeout=0),
            lambda: time.sleep(2.5) if job.rank else job.world.barrier(timeout=0.1),
        ):
            try:
                make()
            except rolemaker.RoleMakerError as error:
                errors.append(str(error))
        return errors

    mismatch, deadlock, message, timeout = run(diverge, 2)[0]
    assert re.search(r"worker 0  .*#3, span 'batch' #3\n  worker 1  .*'batch' #3-4$", mismatch)
    assert re.search(r"worker 1  .* span 'batch' #3-4, workers.all_reduce #4$", deadlock)
    assert message.endswith("span 'batch' #3, workers.all_reduce #4, workers.recv #1")
    assert re.search(r"worker 1  .*recv #1-2\n.* one that waits: .*recv #1-2$", timeout)


def test_the_log_shows_the_role_once(tmp_path):
    script = write_script(
        tmp_path,
        """
        import logging
        job = rolemaker.init()
        job.log.info("loss %.1f", 0.5)
        job.log.debug("hidden")
        logging.basicConfig(format="%(levelname)s %(message)s")
        rolemaker.init().log.warning("100% done")
        """,
    )
    outcome = execute([sys.executable, script])
    assert outcome.stderr == "worker 0: loss 0.5\nWARNING worker 0: 100% done\n"
