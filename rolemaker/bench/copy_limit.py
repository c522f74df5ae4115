"""The copy limit: the time to write a call's results at the best rate that the cores can copy.

Timing a copy of the call's own size would be no limit. A copy's speed depends on its alignment
and on what is in the cache, and a reduction in place moves less memory than a copy does. So the
rate is the best of several alignments, on blocks that stay in a core's first cache.
"""

import itertools
import timeit

import numpy as np

from rolemaker._util.cpus import Allowance
from rolemaker.collectives.group import Group, context_of

SHOWN_FROM = 64 << 10  # bytes; smaller calls are bound by latency
_PAGE = 4096
_BLOCKS = (8 << 10, 12 << 10, 16 << 10, 32 << 10)
_OFFSETS = (0, 64, 2048)  # of the target within a page; the source starts at a page boundary


def best_rate(group: Group) -> float:
    """Bytes per second that the group's cores can copy together. Every member must call this."""
    host = context_of(group).places[group.members[group.rank]].host
    members = group.all_gather((host, Allowance.own().cores, _rate_of_one_core()))
    cores = 0
    for host in {host for host, _, _ in members}:
        # Count cores by affinity alone, since a short burst may exceed the cgroup's quota.
        local = [allowed for where, allowed, _ in members if where == host]
        cores += min(len(local), len(frozenset().union(*local)))
    return cores * max(rate for _, _, rate in members)


def _rate_of_one_core() -> float:
    memory = np.ones(2 * (max(_BLOCKS) + _PAGE), np.uint8)
    view = memory[-memory.ctypes.data % _PAGE :].data

    def seconds(block: int, offset: int) -> float:
        names = {"source": view[:block], "target": view[block + offset :][:block]}
        # Many trials, each so short that some are not interrupted.
        return min(timeit.repeat("target[:] = source", number=50, repeat=20, globals=names)) / 50

    overhead, rates = seconds(1, 0), []  # the overhead is Python's, which a long copy would not pay
    for block, offset in itertools.product(_BLOCKS, _OFFSETS):
        took = seconds(block, offset)
        rates.append(block / max(took - overhead, took / 4))
    return max(rates)
