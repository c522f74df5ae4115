"""Kills savers and a reader that share one checkpoint folder, and restores after each kill.

python benchmarks/checkpoint_drill.py [--rounds 200] [--seed 0]

Two jobs with servers and one lone process save without pause, and a third job restores without
pause. Each round kills a random process of one of them, at a random moment, and starts it afresh.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import rolemaker
from rolemaker import ps
from rolemaker.mpi import launcher
from rolemaker.testing.processes import ProcessSet, Started

IDS = np.arange(2000) * 7919
TABLES = {"dense": ps.Dense(100_000, dtype=np.int64), "sparse": ps.Sparse(4, dtype=np.int64)}
JOBS = [("save", 3), ("save", 3), ("save", 1), ("restore", 3)]  # what each does, and its size
OWN_FILES = {"notes.txt": b"mine", "part-1.npy": b"mine too", "manifest.json.draft": b"and this"}
# The checkpoint, and for each job what it uses and what it left when it was last killed.
MOST_SAVES_ON_DISK = 1 + 2 * len(JOBS)


def save(client: ps.Client, folder: str, stamp: int) -> None:
    """Every value in the checkpoint is ``stamp`` times its step."""
    client.push({"dense": np.full(100_000, stamp), "sparse": (np.full((len(IDS), 4), stamp), IDS)})
    client.step()
    client.save(folder)


def check_whole(client: ps.Client) -> None:
    pulled = client.pull({"dense": None, "sparse": IDS})
    values = np.unique(np.concatenate([each.ravel() for each in pulled.values()]))
    if len(values) != 1 or values[0] <= 0 or values[0] % client.steps:
        raise AssertionError(f"a mixed checkpoint: {values} at step {client.steps}")


def work(task: str, folder: str, stamp: int) -> None:
    """One of the jobs. It prints its processes' ids, and then a line for each save or restore."""
    with rolemaker.init("server:2,worker:*") as job:
        pids = job.all_gather(os.getpid())
        if job.is_worker():
            print(*pids, flush=True)
        while True:
            if job.is_server():
                ps.serve(job, TABLES, restore=folder if task == "restore" else None)
                continue
            with ps.connect(job, TABLES) as client:
                for _ in itertools.count() if task == "save" else [0]:
                    save(client, folder, stamp) if task == "save" else check_whole(client)
                    print("done", flush=True)  # a whole line, or Open MPI holds it back


def saves_on_disk(folder: str) -> int:
    return len(set(re.findall(r"-([0-9a-f]{12})\b", " ".join(os.listdir(folder)))))


class Drill:
    def __init__(self, crew: ProcessSet, folder: str, seed: int) -> None:
        self._crew, self._folder, self._random = crew, folder, random.Random(seed)
        self._stamps = itertools.count(1_000_003, 2)
        self._running = [self._start(*job) for job in JOBS]
        self.done = {"save": 0, "restore": 0}

    def _start(self, task: str, size: int) -> Started:
        mpirun = [launcher.find_mpirun(), "-n", str(size)] if size > 1 else []
        job = [sys.executable, __file__, "--work", task, self._folder, str(next(self._stamps))]
        return self._crew.start([*mpirun, *job], launcher.environment(os.environ))

    def kill_one(self) -> None:
        at = self._random.randrange(len(JOBS))
        pids = self._await_progress(self._running[at])
        time.sleep(self._random.uniform(0, 0.05))
        for each in self._running:
            self._check_is_running(each)
        psutil.Process(self._random.choice(pids)).kill()
        outcome = self._running[at].outcome(60)
        if outcome.status is None or "ConfigError" in outcome.stderr or "mixed" in outcome.stderr:
            raise AssertionError(f"a killed job ended badly: {outcome}")
        self.done[JOBS[at][0]] += outcome.stdout.count("done\n")
        self._running[at] = self._start(*JOBS[at])

    def _await_progress(self, job: Started) -> list[int]:
        deadline = time.monotonic() + 120
        while not (found := re.match(r"([\d ]+)\ndone", job.outcome(0).stdout)):
            self._check_is_running(job)
            if time.monotonic() > deadline:
                raise AssertionError("a job made no progress")
            time.sleep(0.02)
        return list(map(int, found[1].split()))

    def _check_is_running(self, job: Started) -> None:
        if job.process.poll() is not None:
            raise AssertionError(f"a job failed by itself:\n{job.outcome(0).stderr}")


def main(rounds: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder, rolemaker.init() as alone:
        for name, content in OWN_FILES.items():
            Path(folder, name).write_bytes(content)
        with ps.connect(alone, TABLES) as client:
            save(client, folder, 1)
        most = 0
        with ProcessSet() as crew:
            drill = Drill(crew, folder, seed)
            for _ in range(rounds):
                drill.kill_one()
                with contextlib.closing(ps.connect(alone, TABLES, restore=folder)) as client:
                    check_whole(client)
                most = max(most, saves_on_disk(folder))
        with ps.connect(alone, TABLES) as client:
            save(client, folder, 1)
        left = saves_on_disk(folder) - 1
        is_intact = all(Path(folder, n).read_bytes() == each for n, each in OWN_FILES.items())
    print(
        f"{rounds} kills, each followed by a whole checkpoint; meanwhile {drill.done['save']} "
        f"saves and {drill.done['restore']} restores, none of which failed. Files of at most "
        f"{most} saves were on disk at once, and {left} leftovers outlasted the next save."
    )
    if most > MOST_SAVES_ON_DISK or left or not is_intact:
        sys.exit("Leftovers grew, or the user's own files changed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options.work[0], options.work[1], int(options.work[2]))
    else:
        main(options.rounds, options.seed)
