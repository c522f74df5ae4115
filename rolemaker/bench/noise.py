"""Telling whether something else disturbed a sweep."""

import time
from collections.abc import Sequence

import psutil

from rolemaker._util.cpus import Allowance
from rolemaker.bench.sweep import Row
from rolemaker.collectives.group import Group, context_of

_MOST_LOAD = 0.1
_MOST_SPREAD = 0.2
_LEAST_SECONDS = 1.0  # the kernel counts CPU time in ticks, too coarse for a shorter span


class LoadMeter:
    """Measures how much other processes use the group's cores, starting when it is made."""

    def __init__(self, group: Group) -> None:
        self._group = group
        group.barrier()
        self._began, self._own, self._busy = time.monotonic(), time.process_time(), _busy_seconds()

    def read(self) -> float:
        """The share of the cores that other processes took, on the host where it was largest. Every
        member must call this."""
        group, allowed = self._group, Allowance.own().cores
        group.barrier()
        seconds, own = time.monotonic() - self._began, time.process_time() - self._own
        now = _busy_seconds()
        busy = {core: now[core] - self._busy[core] for core in allowed & {*now} & {*self._busy}}
        host = context_of(group).places[group.members[group.rank]].host
        members, shares = group.all_gather((host, own, busy)), [0.0]
        for host in {host for host, _, _ in members}:
            local = [(own, busy) for where, own, busy in members if where == host]
            cores = {core: used for _, busy in local for core, used in busy.items()}
            others = sum(cores.values()) - sum(own for own, _ in local)
            shares.append(others / max(1, len(cores)) / max(seconds, _LEAST_SECONDS))
        return max(shares)


def _busy_seconds() -> dict[int, float]:
    """Each core's busy time, including time that a hypervisor gave to other machines."""
    kinds = ("user", "nice", "system", "steal")
    cores = enumerate(psutil.cpu_times(percpu=True))
    return {core: sum(getattr(times, kind, 0.0) for kind in kinds) for core, times in cores}


def warning(rows: Sequence[Row], load: float) -> str | None:
    """Why the rows should not be trusted, if there is a reason."""
    reasons = []
    if load > _MOST_LOAD:
        reasons.append(f"other processes took {load:.0%} of the cores")
    unsteady = sum(row["spread"] > _MOST_SPREAD for row in rows)
    if unsteady > len(rows) / 4:
        reasons.append(
            f"batches differ by over {_MOST_SPREAD:.0%} in {unsteady} of {len(rows)} rows"
        )
    return ", and ".join(reasons) or None
