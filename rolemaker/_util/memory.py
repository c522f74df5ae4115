"""How much more memory this process can claim without being killed for it."""

import contextlib
from collections.abc import Iterator

from rolemaker._util import cgroups

# For cgroups of version 2 and 1: the files that hold the limit and the usage, and the two entries
# of memory.stat that count file cache, which the kernel can reclaim.
_VERSIONS = [
    ("memory.max", "memory.current", "inactive_file", "active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "total_active_file"),
]


def available() -> int:
    import psutil

    return min([psutil.virtual_memory().available, *headrooms()])


def headrooms(proc: str = "/proc/self") -> Iterator[int]:
    """What is left under each limit of this process's cgroup, and of those above it."""
    with contextlib.suppress(OSError, ValueError):
        for folder in cgroups.folders("memory", proc):
            for limit, use, *caches in _VERSIONS:
                with contextlib.suppress(OSError, ValueError):  # no limit is "max"
                    most, used = (int(cgroups.read(f"{folder}/{name}")) for name in (limit, use))
                    stat = dict(map(str.split, cgroups.read(f"{folder}/memory.stat").splitlines()))
                    yield max(0, most - used + sum(int(stat.get(name, 0)) for name in caches))
