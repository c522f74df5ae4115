"""Where a sweep ran: what a reader needs in order to judge or repeat it."""

import contextlib
import datetime
import platform
from collections import Counter
from pathlib import Path
from typing import Any

import mpi4py
import numpy as np
import psutil

from rolemaker import __version__
from rolemaker._util import compiled
from rolemaker._util.wording import counted, listed
from rolemaker.collectives.group import Group, context_of
from rolemaker.makers.base import RoleMakerBase
from rolemaker.mpi import library


def describe(job: RoleMakerBase, group: Group) -> dict[str, Any]:
    """The machine, the libraries and the ranks' placement. Every member must call this."""
    group.comm.Barrier()  # in a job of one process, this is what starts MPI
    context = context_of(group)
    host = (context.places[job.rank].host, context.roster.hosts[job.rank], context.cores)
    hosts = Counter(group.all_gather(host))
    return {
        "rolemaker": __version__,
        "library": library.name(),
        "group": f"{group.name}: {group.size} of {job.plan.summary()}",
        "transport": group.transport,
        "placement": listed(
            f"{counted('rank', count)} on {name} ({counted('core', cores)})"
            for (_, name, cores), count in hosts.items()
        ),
        "oversubscribed": any(count > cores for (_, _, cores), count in hosts.items()),
        "compiled_core": bool(group.all_reduce(compiled.core is not None, "all")),
        "cpu": listed(dict.fromkeys(group.all_gather(_cpu_model()))),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.platform(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "mpi4py": mpi4py.__version__,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    }


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
