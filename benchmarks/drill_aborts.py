"""Runs one job of drill_job.py or drill_endings.py, and judges it."""

import collections
import random
import re
import tempfile
import time
from pathlib import Path

import drill_starts
from drill_endings import ENDINGS, OF_THE_LAUNCHER
from drill_job import RANKS, TIMEOUT

HERE = Path(__file__).parent
LIMIT = 25  # seconds; a job that outlives this has hung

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
    "a hook swaps stderr": (r"{who} failed, so the job ends:\nTraceback.*Error: injected", 5),
    "exit in with": (r"{who} called sys\.exit\(7\), so the job ends", 5),
    "os._exit(0)": (r"PeerError: .*  {who} +exited without leaving the job", 10),
    "deadlock, idle pool": (r"StallError: deadlock.*\n  {who} +waits in workers.barrier", 10),
    "leaves with a task": (r"StallError: deadlock.*{who}[^\n]*ended", 10),
    "wrapped PeerError": (r"the job failed, since {who} exited with status 5", 5),
    "collective at exit": (r"(at exit 20\n.*){{4}}", None),
    "close in except": (r"PeerError: .*\n  {who} +closed the role maker", 5),
    "holds the GIL": (r"(pulled \[-3\.\].*){{3}}", None),
    "half a line": (r"since {who} was killed by SIGKILL. Running out of memory.*loading\.\.\.", 5),
}


def run_once(library, fault, seed, path):
    culprit = random.Random(seed).randrange(RANKS)
    job = [HERE / "drill_endings.py"] if fault in ENDINGS else [HERE / "drill_job.py", library]
    start = drill_starts.launch if fault in OF_THE_LAUNCHER else drill_starts.mpirun
    with (
        tempfile.TemporaryDirectory() as folder,
        start(RANKS, [*job, fault, culprit, seed, folder], path) as (commands, _),
    ):
        outcomes, leftovers = drill_starts.run_all(commands, LIMIT)
        ended = time.time()
        notes = collections.defaultdict(list)
        for file in Path(folder).iterdir():
            notes[file.suffix[1:]].append(file.read_text())
    files = drill_starts.remove_files_left(notes["maps"])
    pattern, allowed = EXPECTED[fault]
    who = rf"(worker {culprit} \(rank {culprit}, host \S+\)|rank {culprit} \(host \S+\))"
    output = "".join(each.stderr for each in outcomes) + "".join(each.stdout for each in outcomes)
    seen = min(map(float, filter(None, notes["error"])), default=ended)
    delay = seen - float(notes["fault"][0]) if notes["fault"] else 0.0
    result = {
        "hang": any(each.status is None for each in outcomes),
        "wrong": bool(notes["wrong"]),
        "leftover": bool(leftovers or files),
        "unnamed": not re.search(pattern.format(who=who), output, re.DOTALL),
        "status": any((each.status == 0) != (allowed is None) for each in outcomes),
        "late": allowed is not None and delay > allowed,
    }
    if library == "rolemaker" and any(result.values()):
        print(f"seed {seed}, {fault} on rank {culprit}, {path}: {result}\n{output}", flush=True)
    return result, None if allowed is None else delay
