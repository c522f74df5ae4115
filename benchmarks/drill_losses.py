"""Runs one job of drill_survivors.py, and judges it."""

import collections
import json
import random
import re
import tempfile
import time
from pathlib import Path

import drill_starts
import psutil

JOB = Path(__file__).with_name("drill_survivors.py")
LIMIT = 40  # seconds; a job that outlives this has hung
OF_NODES = ("lost: node", "lost: cut off")


def victims_of(fault, seed):
    """The job's size, and the ranks that the fault strikes."""
    choice = random.Random(seed)
    if fault in OF_NODES:
        return 5, choice.choice([[2], [3, 4]])
    if fault in ("lost: several", "lost: in shrink"):
        victims = choice.sample(range(5), choice.choice([2, 3]) if "several" in fault else 2)
        if "shrink" in fault and choice.random() < 0.7:  # the one that leads the agreement
            victims[1] = int(victims[0] == 0)
        return 5, victims
    if fault in ("lost: ps worker", "caught: push"):
        return 5, [choice.randrange(2, 5)]
    return 4, [choice.randrange(fault == "lost: sender", 4)]


def read_notes(folder):
    notes = collections.defaultdict(dict)
    for path in Path(folder).glob("[0-9].*"):
        if path.suffix != ".draft":
            notes[path.suffix[1:]][int(path.stem)] = json.loads(path.read_text())
    return notes


def await_notes(folder, kind, count):
    deadline = time.monotonic() + LIMIT
    while len(read_notes(folder)[kind]) < count and time.monotonic() < deadline:
        time.sleep(0.02)


def strike_node(fault, seed, victims, started, hosts, folder):
    node = 1 if victims == [2] else 2
    await_notes(folder, "running", 5)
    time.sleep(random.Random(seed).uniform(0, 0.2))
    Path(folder, f"{victims[0]}.fault").write_text(str(time.time()))
    if fault == "lost: node":
        root = psutil.Process(started[node].process.pid)
        for process in [root, *root.children(recursive=True)]:
            process.kill()
    else:
        hosts.cut_off(node)
        await_notes(folder, "recovered", 5 - len(victims))
        hosts.reconnect(node)
    return node


def run_once(fault, seed, path):
    ranks, victims = victims_of(fault, seed)
    is_loss, struck = fault.startswith("lost"), victims if path == "by hand" else []
    start = drill_starts.for_survivors if is_loss else drill_starts.mpirun
    with (
        tempfile.TemporaryDirectory() as folder,
        start(ranks, [JOB, fault, victims, seed, folder], path) as (commands, hosts),
    ):

        def strike(started):
            struck.append(strike_node(fault, seed, victims, started, hosts, folder))

        meanwhile = strike if fault in OF_NODES else None
        outcomes, leftovers = drill_starts.run_all(commands, LIMIT, meanwhile)
        notes = read_notes(folder)
    files = drill_starts.remove_files_left(notes["maps"].values())
    others = [outcome for at, outcome in enumerate(outcomes) if at not in struck]
    output = "".join(outcome.stderr for outcome in outcomes)
    heard = output if path == "by hand" else "".join(outcome.stderr for outcome in others)
    logged = re.findall(r"rolemaker: lost worker \d+ \(rank (\d+), host \S+\), which \w", heard)
    # Where rank 0 logs the losses, it may die after printing one, which the next then repeats.
    if (drill_starts.IS_OPEN_MPI or path == "by hand") and 0 in victims and len(victims) > 1:
        logged = set(logged)
    servers = 2 * (fault in ("lost: ps worker", "caught: push"))
    results = list(notes["result"].values())
    # Open MPI gives the job the status of a process that calls os._exit.
    statuses = (0, 3) if drill_starts.IS_OPEN_MPI and fault == "lost: os._exit" else (0,)
    result = {
        "hang": any(outcome.status is None for outcome in outcomes),
        "wrong": bool(notes["wrong"])
        or results != results[:1] * (ranks - servers - is_loss * len(victims)),
        "leftover": bool(leftovers or files),
        "unnamed": sorted(map(int, logged)) != sorted(victims) * is_loss or "MPI_ERR" in output,
        "status": any(outcome.status not in statuses for outcome in others) or not notes["fault"],
    }
    if any(result.values()):
        seen = {kind: notes[kind] for kind in ("wrong", "result")}
        print(f"seed {seed}, {fault} {victims} on {path}: {result} {seen}\n{output}", flush=True)
    if not (notes["recovered"] and notes["fault"]):
        return result, None
    return result, max(notes["recovered"].values()) - max(notes["fault"].values())
