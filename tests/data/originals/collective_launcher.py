"""``CollectiveLauncher`` with the arguments of Paddle's launcher."""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from paddle.distributed.fleet.elastic.collective import CollectiveLauncher
from paddle.distributed.fleet.launch import _parse_args
from report import case

CHILD = """
import json, os, sys, time
print(json.dumps({k: v for k, v in os.environ.items() if k.startswith(("PADDLE", "FLAGS_sel"))}))
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
if (status := int(sys.argv[2 + int(os.environ["PADDLE_RANK_IN_NODE"])])) < 0:
    time.sleep(600)
sys.exit(status)
"""


def launched(statuses, *options):
    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "child.py").write_text(CHILD)
    sys.argv[1:] = [
        "--backend",
        "gloo",
        "--nproc_per_node",
        "2",
        "--log_dir",
        str(folder),
        *options,
    ]
    sys.argv += [str(folder / "child.py"), str(folder / "go"), *statuses.split()]
    launcher = CollectiveLauncher(args=_parse_args())
    results = [list(launcher.procs)]
    launcher.launch()
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        results.append(launcher.watch())
        logs = [folder / f"workerlog.{at}" for at in range(2)]
        while not all(log.read_text().endswith("\n") for log in logs):
            time.sleep(0.01)
        (folder / "go").touch()
        while (status := launcher.watch()) is None:
            time.sleep(0.01)
        launcher.watch()
    results += [status, [[p.rank, p.local_rank, p.cmd[1], p.proc.poll()] for p in launcher.procs]]
    launcher.stop()
    results += [[p.proc.poll() for p in launcher.procs], shown.getvalue() == logs[0].read_text()]
    variables = json.loads(logs[1].read_text())
    results.append(os.path.exists(variables.pop("PADDLE_GLOO_FS_PATH")))
    return [*results, variables, (folder / "endpoints.log").read_text()]


case("success", lambda: launched("0 0"), FLAGS_START_PORT="7300", PADDLE_MASTER="passed:1")
case("failure", lambda: launched("-1 3"), FLAGS_START_PORT="7300")
case("no script", lambda: CollectiveLauncher(object()).procs)
