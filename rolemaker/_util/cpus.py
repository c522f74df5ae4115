"""How many processes can compute at once: the lesser of CPU affinity and the cgroup's quota."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rolemaker._util import cgroups


class Allowance(NamedTuple):
    """The cores that one process may run on, and its CPU quota."""

    cores: frozenset[int] = frozenset()
    quota: float = math.inf  # in cores
    cgroup: int = 0  # the inode of the cgroup that sets the quota; its processes share that quota

    @classmethod
    def own(cls) -> "Allowance":
        is_linux = hasattr(os, "sched_getaffinity")
        cores = os.sched_getaffinity(0) if is_linux else range(os.cpu_count() or 1)
        return cls(frozenset(cores), *min(quotas(), default=(math.inf, 0)))


def count(allowances: Collection[Allowance] = ()) -> int:
    """How many cores some processes of one host can use together; by default, this one alone."""
    allowances = allowances or [Allowance.own()]
    cores = len(frozenset().union(*(each.cores for each in allowances)))
    quota = sum({each.cgroup: each.quota for each in allowances}.values())
    return max(1, math.ceil(min(cores, quota)))


def quotas(proc: str = "/proc/self") -> Iterator[tuple[float, int]]:
    """Each quota of this process's cgroup and of those above it, with that cgroup's inode."""
    with contextlib.suppress(OSError, ValueError):
        for folder in cgroups.folders("cpu", proc):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2 and v1
                with contextlib.suppress(OSError):
                    texts = (cgroups.read(f"{folder}/{name}") for name in names)
                    limit, period = " ".join(texts).split()
                    if limit.isdigit():  # no quota is "max" or "-1"
                        yield int(limit) / int(period), os.stat(folder).st_ino
