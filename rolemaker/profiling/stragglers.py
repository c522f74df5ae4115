"""Finding the processes that kept the others waiting.

A straggler spent longer outside communication than its peers, and someone waited for it. A process
that is only held up by another spends its extra time waiting, so it passes no blame on to itself.
Each process's own totals are enough for this, so no clocks are compared.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rolemaker.profiling.record import Category, Record
from rolemaker.roles.plan import Role

# A delay below any of these is within the noise of an even job.
LEAST_SHARE_OF_WORK = 0.1  # of the peers' own time
LEAST_SHARE_OF_RUN = 0.05
LEAST_SECONDS = 0.02


class Straggler(NamedTuple):
    rank: int
    delay: float
    own_time: float
    usual_time: float  # the median of its peers
    cause: str  # the span that explains most of the difference, if one does


def find(records: Mapping[int, Record], roles: Sequence[str]) -> list[Straggler]:
    """The worst first."""
    own_times = {rank: record.own_time for rank, record in records.items()}
    elapsed = max(each.elapsed for each in records.values())
    found = []
    for rank, own_time in own_times.items():
        peers = _peers(rank, list(records), roles)
        usual = statistics.median(own_times[peer] for peer in peers) if peers else own_time
        least = max(LEAST_SECONDS, LEAST_SHARE_OF_RUN * elapsed, LEAST_SHARE_OF_WORK * usual)
        if own_time - usual < least:
            continue
        waits = (_waited(records[other], rank) - _waited(records[rank], other) for other in records)
        if (delay := min(own_time - usual, max(waits))) >= least:
            cause = _cause(records[rank], [records[peer] for peer in peers], own_time - usual)
            found.append(Straggler(rank, delay, own_time, usual, cause))
    return sorted(found, key=lambda each: -each.delay)


def _peers(rank: int, ranks: Sequence[int], roles: Sequence[str]) -> list[int]:
    """The others of its role. The only one of a role is compared with all but the servers."""
    others = [other for other in ranks if other != rank]
    alike = [other for other in others if roles[other] == roles[rank]]
    if alike or roles[rank] == Role.SERVER:
        return alike
    return [other for other in others if roles[other] != Role.SERVER]


def _waited(record: Record, rank: int) -> float:
    """The seconds for which a process waited in calls that ``rank`` could have held up."""
    waits = zip(record.kinds, record.totals["waited"].tolist(), strict=True)
    return float(sum(seconds for kind, seconds in waits if rank in kind.peers))


def _cause(record: Record, peers: Sequence[Record], excess: float) -> str:
    """The innermost span, which is the shortest, of those that hold most of the excess."""
    own, others = _work(record), list(map(_work, peers))
    causes = [
        label
        for label, seconds in own.items()
        if seconds - statistics.median(each.get(label, 0.0) for each in others) > excess / 2
    ]
    return min(causes, key=own.__getitem__, default="")


def _work(record: Record) -> dict[str, float]:
    by_label: dict[str, float] = {}
    for kind, total in zip(record.kinds, record.totals, strict=True):
        if kind.category == Category.WORK:
            by_label[kind.label] = by_label.get(kind.label, 0.0) + total["time"] - total["waited"]
    return by_label
