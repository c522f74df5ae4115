"""Injects faults at random ranks and moments, and checks how each job ends.

python benchmarks/drill.py [--runs 220] [--seed 0] [--tcp]

Bare mpi4py runs the same faults beside it. --tcp (as root) adds jobs across network namespaces.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from drill_job import FAULTS, RANKS, TIMEOUT

from rolemaker.mpi import launcher
from rolemaker.testing.processes import run_to_end

HERE = Path(__file__).parent
LIMIT = 18  # seconds; a job that outlives this has hung

# What the output must hold, where {who} is the culprit. Then the seconds allowed from the fault
# to the first error (or, where no rank sees one, to the end of the job).
EXPECTED = {
    "raise": (r"{who} failed, so the job ends:.*RuntimeError: injected", 5),
    "exit": (r"{who} called sys\.exit\(7\), so the job ends", 5),
    "return": (r"PeerError: .*\n  {who} +ended\n", 2),
    "mismatch": (r"MismatchError: .*\n  {who} ", 2),
    "sleep": (
        r"StallError: .*waiting for\n  {who} +last seen at drill_job.py:\d+\nEvery",
        TIMEOUT + 1,
    ),
    "sigstop": (r"StallError: .*waiting for\n  {who} +no answer[^\n]*\nEvery", TIMEOUT + 1),
    "deadlock": (r"StallError: deadlock.*\n  {who} +waits in workers.barrier at drill_job", 10),
    "slow": (r"has waited \d+ s for\n  {who} +last seen", None),
    "sigint": (r"{who} failed, so the job ends:.*KeyboardInterrupt", 5),
    "sigkill": (r"", 5),
    "pytest": (r"AssertionError: injected", 10),
}


def run_once(library, fault, seed, env):
    culprit = random.Random(seed).randrange(RANKS)
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, HERE / "drill_job.py", library, fault, culprit, seed, folder]
        command = [launcher.find_mpirun(env), "-n", RANKS, *job]
        outcome = run_to_end(list(map(str, command)), env, LIMIT)
        ended = time.time()
        notes = collections.defaultdict(list)
        for path in Path(folder).iterdir():
            notes[path.suffix[1:]].append(path.read_text())
    files = set(filter(os.path.exists, re.findall(r"/dev/shm/\S+", "".join(notes["maps"]))))
    for file in files:
        os.unlink(file)
    pattern, allowed = EXPECTED[fault]
    who = rf"worker {culprit} \(rank {culprit}, host \S+\)"
    seen = min(map(float, filter(None, notes["error"])), default=ended)
    delay = seen - float(notes["fault"][0]) if notes["fault"] else 0.0
    result = {
        "hang": outcome.status is None,
        "wrong": bool(notes["wrong"]),
        "leftover": bool(outcome.leftovers or files),
        "unnamed": not re.search(
            pattern.format(who=who), outcome.stderr + outcome.stdout, re.DOTALL
        ),
        "status": outcome.status is not None and (outcome.status == 0) != (fault == "slow"),
        "late": allowed is not None and delay > allowed,
    }
    if library == "rolemaker" and any(result.values()):
        print(f"seed {seed}, {fault} on rank {culprit}: {result}\n{outcome.stderr}", flush=True)
    return result, delay


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=220)
    parser.add_argument("--bare-runs", type=int, default=3, help="for each fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; delays then mean less")
    parser.add_argument("--tcp", action="store_true")
    options = parser.parse_args()
    paths = [{}, {"ROLEMAKER_TRANSPORT": "mpi"}, {"MPIR_CVAR_NUM_CLIQUES": "2"}]
    with contextlib.ExitStack() as stack:
        if options.tcp:
            sys.path.append(str(HERE.parent / "tests"))
            import namespaces

            hosts = stack.enter_context(namespaces.make_hosts(2))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            paths.append(hosts.mpirun_env(folder, launcher.find_mpirun()))
        base = launcher.environment(os.environ)
        cases = [
            (library, FAULTS[at % len(FAULTS)], options.seed + at, base | paths[at % len(paths)])
            for library, runs in (
                ("rolemaker", options.runs),
                ("mpi4py", options.bare_runs * len(FAULTS)),
            )
            for at in range(runs)
        ]
        with ThreadPoolExecutor(options.jobs) as pool:
            results = list(pool.map(lambda case: run_once(*case), cases))

    print("| fault | runs | went wrong | seconds to the error: median, worst | bare mpi4py |")
    print("|---|---|---|---|---|")
    failures = 0
    for fault in FAULTS:
        ours, bare = (
            [
                result
                for case, result in zip(cases, results, strict=True)
                if case[:2] == (library, fault)
            ]
            for library in ("rolemaker", "mpi4py")
        )
        bad = sum(any(result.values()) for result, _ in ours)
        failures += bad
        delays = [delay for _, delay in ours]
        shown = (
            f"{statistics.median(delays):.2f}, {max(delays):.2f}"
            if EXPECTED[fault][1]
            else "no error"
        )
        verdicts = collections.Counter(
            "wrong value"
            if r["wrong"]
            else "hangs"
            if r["hang"]
            else "unnoticed"
            if r["status"]
            else "ends"
            for r, _ in bare
        )
        summary = ", ".join(f"{verdict} {n}/{len(bare)}" for verdict, n in verdicts.items())
        print(f"| {fault} | {len(ours)} | {bad} | {shown} | {summary} |")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
