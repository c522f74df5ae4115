"""serve(save_on_stop=): a job that is told to stop loses no finished step."""

import re
import sys
import textwrap

import numpy as np
import pytest
from support import (
    LAUNCH,
    by_hand,
    environment,
    eventually,
    execute,
    mpirun,
    succeeded,
    write_script,
)

from rolemaker import ps
from rolemaker.mpi import launcher
from rolemaker.testing.processes import ProcessSet

# Worker i adds 100,000**i, so a value shows how many pushes of each it holds.
TRAINING = """
import numpy as np
from rolemaker import ps

job, folder = rolemaker.init("server:2,worker:*"), os.path.dirname(__file__) + "/saved"
tables = {{"w": ps.Dense(100_000, dtype=float), "rows": ps.Sparse(1, init=0, dtype=float)}}
pids = job.world.all_gather(os.getpid())
if job.is_server():
    restore = folder if os.path.exists(folder) else None
    ps.serve(job, tables, restore=restore, save_on_stop=folder, **{mode})
else:
    value = 100_000 ** job.role_rank
    pushes = {{"w": np.full(100_000, value), "rows": (np.full((9, 1), value), np.arange(9))}}
    with ps.connect(job, tables) as client:
        print("from step", client.steps)
        while client.steps < {steps}:
            {fault}
            client.push_pull(pushes, step=True)
            print(f"worker {{job.role_rank}} has done {{client.steps}};")
"""
FAULTS = ["1 / 0", "os.kill(os.getpid(), 9)"]


def training(folder, mode=None, steps=99_999, fault=""):
    return write_script(folder, TRAINING.format(mode=mode or {}, steps=steps, fault=fault))


def saved_pushes(folder):
    """The checkpoint's step, and each worker's count, which must be the same in all of it."""
    saved = ps.load(folder / "saved")
    (value,) = np.unique([*saved.tables["w"].values, *saved.tables["rows"].values.ravel()])
    return saved.step, list(divmod(int(value), 100_000))[::-1]


def done(output):
    return [max(map(int, re.findall(rf"worker {at} has done (\d+);", output))) for at in range(2)]


@pytest.mark.parametrize(
    ("how", "mode"),
    [
        ("launch", {}),
        ("launch", {"staleness": 2}),
        ("launch", {"staleness": None}),
        ("launch", {"quorum": 2}),
        ("mpirun", {}),
        ("one server", {}),
    ],
    ids=str,
)
def test_sigterm_saves_every_finished_step(request, tmp_path, how, mode):
    script = training(tmp_path, mode)
    commands = [([*LAUNCH, "-n", 4, script], {})]
    if how != "launch":
        request.getfixturevalue("mpich")  # Open MPI's mpirun leaves no time
    if how == "mpirun":
        commands = [([launcher.find_mpirun(), "-n", 4, sys.executable, script], {})]
    elif how == "one server":
        commands = [([sys.executable, script], env) for env in by_hand(4)]
    with ProcessSet() as crew:
        started = [crew.start(list(map(str, each)), environment(env)) for each, env in commands]

        def output(timeout):
            return "".join(each.outcome(timeout).stdout for each in started)

        eventually(lambda: output(0).count("has done 20;") == 2)
        started[0].process.terminate()
        finished = done(output(60))
        eventually(lambda: not crew.alive())
    step, pushes = saved_pushes(tmp_path)
    assert step == min(pushes)
    assert all(count <= saved for count, saved in zip(finished, pushes, strict=True))
    assert "staleness" in mode or pushes == [step, step]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_restart_goes_on_from_the_last_finished_step(mpich, tmp_path, fault):
    fault = f"if (job.rank, job.restart_count, client.steps) == (3, 0, 7): {fault}"
    script = training(tmp_path, steps=10, fault=fault)
    output = succeeded(execute([*LAUNCH, "-n", 4, "--max-restarts", 1, script]))
    assert re.findall(r"from step (\d+)", output) == ["0", "0", "7", "7"]
    assert saved_pushes(tmp_path) == (7, [7, 7])


@pytest.mark.parametrize("fault", FAULTS)
def test_servers_that_have_lost_every_worker_save(tmp_path, fault):
    script = training(tmp_path, fault=f"if client.steps == 5: {fault}")
    assert execute([*LAUNCH, "-n", 4, "--on-failure", "continue", script]).status in (1, 137)
    assert saved_pushes(tmp_path) == (5, [5, 5])


def test_sigterm_to_one_server_under_mpirun_saves_on_all(tmp_path):
    fault = "if client.steps == 5: job.workers.barrier(); os.kill(pids[1], 15); time.sleep(600)"
    assert mpirun(4, training(tmp_path, fault=fault)).status
    assert saved_pushes(tmp_path) == (5, [5, 5])


def test_training_goes_on_after_a_handler_that_returns(tmp_path):
    script = training(tmp_path, steps=8, fault="if client.steps == 5: stop_and_await_the_save()")
    prelude = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: print("handled"))

    def stop_and_await_the_save():
        job.workers.barrier()
        if job.is_first_worker():
            os.kill(pids[1], 15)
        while not os.path.exists(folder + "/manifest.json"):
            time.sleep(0.01)
    """
    script.write_text(textwrap.dedent(prelude) + script.read_text())
    output = succeeded(mpirun(4, script))
    assert (output.count("handled"), done(output)) == (2, [8, 8])
    assert saved_pushes(tmp_path) == (5, [5, 5])


def test_untrained_tables_are_not_saved(tmp_path):
    script = training(tmp_path, fault="1 / 0")
    assert execute([*LAUNCH, "-n", 4, "--on-failure", "continue", script]).status == 1
    assert not (tmp_path / "saved").exists()


def test_a_job_that_ends_by_itself_saves_nothing(tmp_path):
    succeeded(mpirun(4, training(tmp_path, steps=3)))
    assert not (tmp_path / "saved").exists()


def test_a_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    source = """
    from rolemaker import ps
    job = rolemaker.init("server:1,worker:*")
    ps.serve(job, {}, save_on_stop=__file__ + "/saved") if job.is_server() else ps.connect(job)
    """
    outcome = mpirun(2, write_script(tmp_path, source))
    assert outcome.status == 1
    assert "job.py is no folder that can be written to" in outcome.stderr
