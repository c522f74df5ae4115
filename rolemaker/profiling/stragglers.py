"""Finding the processes that kept the others waiting.

A straggler spent longer outside communication than its peers, and someone waited for it. A process
that is only held up by another spends its extra time waiting, so it passes no blame on to itself.
Each process's own totals are enough for this, so no clocks are compared.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rolemaker.profiling.record import SPANS, Category, Record
from rolemaker.roles.plan import Role

# An excess below any of these is within the noise of an even job.
LEAST_SHARE_OF_WORK = 0.1  # of the peers' own time
LEAST_SHARE_OF_RUN = 0.03
LEAST_SHARE_OF_QUEUEING = 0.33  # of the peers' waits for a core, which fall unevenly
LEAST_SECONDS = 0.02
_LEAST_SLOWDOWN, _LEAST_REPEATS = 2.0, 5  # of a span that is reported by itself


class Straggler(NamedTuple):
    rank: int
    delay: float  # for which it kept others waiting
    own_time: float
    usual_time: float  # the median of its peers
    is_cpu_time: bool  # those two are processor time, since the clock showed too little
    cause: str  # the span that explains most of the difference, if one does


class SlowSpan(NamedTuple):
    rank: int
    label: str
    seconds: float  # of work, each time
    usual_seconds: float


def find(records: Mapping[int, Record], roles: Sequence[str]) -> list[Straggler]:
    """The worst first."""
    least = _least_excess(records)
    by_clock = {rank: record.own_time for rank, record in records.items()}
    # Processes that share a core slow each other down, which hides half of a difference or more.
    by_cpu = {rank: record.own_cpu for rank, record in records.items() if record.own_cpu}
    found: dict[int, Straggler] = {}
    for times in (by_cpu, by_clock):
        for rank, own in times.items():
            peers = _peers(rank, list(times), roles)
            usual = statistics.median(times[peer] for peer in peers) if peers else own
            noise = max(least, LEAST_SHARE_OF_WORK * usual)
            if times is by_clock and peers:
                queued = statistics.median(_queued(records[peer], len(records)) for peer in peers)
                noise = max(noise, LEAST_SHARE_OF_QUEUEING * queued)
            if own - usual < noise:
                continue
            record = records[rank]
            waited = max(_waited(its, rank) - _waited(record, at) for at, its in records.items())
            if waited >= (own - usual) / 4:
                cause = _cause(record, [records[peer] for peer in peers], own - usual)
                delay = min(own - usual, waited)
                found[rank] = Straggler(rank, delay, own, usual, times is by_cpu, cause)
    worst = max((each.delay for each in found.values()), default=0.0)
    notable = [each for each in found.values() if each.delay >= worst / 4]
    return sorted(notable, key=lambda each: -each.delay)


def slow_spans(records: Mapping[int, Record], roles: Sequence[str]) -> Iterator[SlowSpan]:
    """For a slow process that keeps nobody waiting, as when it takes fewer of a farm's tasks."""
    least = _least_excess(records)
    by_span: dict[tuple[str, str], dict[int, tuple[float, float]]] = {}
    for rank, record in records.items():
        for kind, (count, _, time, waited) in zip(
            record.kinds, record.totals.tolist(), strict=True
        ):
            if kind.group == SPANS and count >= _LEAST_REPEATS:
                by_span.setdefault((kind.label, roles[rank]), {})[rank] = (
                    count,
                    (time - waited) / count,
                )
    for (label, _), by_rank in by_span.items():
        rank, (count, mean) = max(by_rank.items(), key=lambda item: item[1][1])
        usual = statistics.median([its for at, (_, its) in by_rank.items() if at != rank] or [mean])
        if mean >= _LEAST_SLOWDOWN * usual and (mean - usual) * count >= least:
            yield SlowSpan(rank, label, mean, usual)


def _least_excess(records: Mapping[int, Record]) -> float:
    return max(LEAST_SECONDS, LEAST_SHARE_OF_RUN * max(each.elapsed for each in records.values()))


def _peers(rank: int, ranks: Sequence[int], roles: Sequence[str]) -> list[int]:
    """The others of its role. The only one of a role is compared with all but the servers."""
    others = [other for other in ranks if other != rank]
    alike = [other for other in others if roles[other] == roles[rank]]
    if alike or roles[rank] == Role.SERVER:
        return alike
    return [other for other in others if roles[other] != Role.SERVER]


def _queued(record: Record, count: int) -> float:
    """At most so much of its own time went on waiting for a core that ``count`` processes share."""
    return min(record.queued, count * record.own_cpu)


def _waited(record: Record, rank: int) -> float:
    """The seconds for which a process waited in calls that ``rank`` could have held up."""
    waits = zip(record.kinds, record.totals["waited"].tolist(), strict=True)
    return float(
        sum(seconds for kind, seconds in waits if kind.holds_up_caller and rank in kind.peers)
    )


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
