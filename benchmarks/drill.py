"""Injects faults at random ranks and moments, and checks how each job ends.

python benchmarks/drill.py [--runs 330] [--seed 0] [--tcp] [--faults lost caught ...]

Bare mpi4py runs the first eleven faults beside it. --tcp (as root) adds jobs across network
namespaces, and the loss of whole nodes.
"""

import argparse
import collections
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import drill_aborts
import drill_job
import drill_losses
import drill_starts
import drill_survivors
from drill_endings import OF_THE_LAUNCHER


def paths_for(fault, has_tcp):
    if fault in drill_losses.OF_NODES:
        paths = [] if drill_starts.IS_OPEN_MPI else ["tcp", "tcp plain"]
    elif fault.startswith("lost"):
        paths = drill_starts.PATHS
    elif fault in OF_THE_LAUNCHER:
        paths = [] if drill_starts.IS_OPEN_MPI else ["shm", "plain", "tcp"]
    else:
        paths = ["shm", "plain", "tcp", *["cliques"] * (not drill_starts.IS_OPEN_MPI)]
    return [path for path in paths if has_tcp or not path.startswith("tcp")]


def run_once(library, fault, seed, path):
    """What went wrong, by kind, and the seconds to the error or to the recovery."""
    if fault in drill_survivors.JOBS:
        return drill_losses.run_once(fault, seed, path)
    return drill_aborts.run_once(library, fault, seed, path)


def cases_for(library, paths, runs, seed):
    """The faults take turns, and each takes its paths in turn."""
    for at in range(runs if paths else 0):
        turn, index = divmod(at, len(paths))
        fault, its_paths = list(paths.items())[index]
        yield library, fault, seed + at, its_paths[turn % len(its_paths)]


def verdict_on_bare(result):
    kinds = {"wrong": "wrong value", "hang": "hangs", "status": "unnoticed"}
    return next((verdict for kind, verdict in kinds.items() if result[kind]), "ends")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=330)
    parser.add_argument("--bare-runs", type=int, default=3, help="for each fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; delays then mean less")
    parser.add_argument("--tcp", action="store_true")
    parser.add_argument("--faults", nargs="+", default=[""], help="only those that begin so")
    options = parser.parse_args()
    paths = {
        fault: its_paths
        for fault in (*drill_aborts.EXPECTED, *drill_survivors.JOBS)
        if fault.startswith(tuple(options.faults)) and (its_paths := paths_for(fault, options.tcp))
    }
    compared = {fault: paths[fault] for fault in drill_job.FAULTS if fault in paths}
    cases = [
        *cases_for("rolemaker", paths, options.runs, options.seed),
        *cases_for("mpi4py", compared, options.bare_runs * len(compared), options.seed),
    ]
    results = collections.defaultdict(list)
    with ThreadPoolExecutor(options.jobs) as pool:
        for case, result in zip(cases, pool.map(lambda case: run_once(*case), cases), strict=True):
            results[case[:2]].append(result)

    print("| fault | runs | went wrong | seconds: median, worst | bare mpi4py |")
    print("|---|---|---|---|---|")
    failures = 0
    for fault in paths:
        ours, bare = results["rolemaker", fault], results["mpi4py", fault]
        failures += (bad := sum(any(result.values()) for result, _ in ours))
        delays = [delay for _, delay in ours if delay is not None]
        shown = f"{statistics.median(delays):.2f}, {max(delays):.2f}" if delays else ""
        verdicts = collections.Counter(verdict_on_bare(result) for result, _ in bare)
        summary = ", ".join(f"{verdict} {n}/{len(bare)}" for verdict, n in verdicts.items())
        print(f"| {fault} | {len(ours)} | {bad} | {shown} | {summary} |")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
