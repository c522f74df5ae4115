"""The trace file, in Chrome's Trace Event Format: a track for each process, an event for each call.

``otherData.summary`` holds the table, which also covers the events that were dropped.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rolemaker.errors import ConfigError
from rolemaker.profiling import clocks
from rolemaker.profiling.call_log import Array
from rolemaker.profiling.record import Category, Kind, Record
from rolemaker.profiling.summary import summary
from rolemaker.roles.roster import Roster
from rolemaker.settings import TRACE_EVENTS

_LAST_ROUNDS = 16  # of each kind of collective, from which the drift is judged
_NOBODY = -1
_COLLECTIVES = Category.COLLECTIVE, Category.BACKGROUND


class _Matched(NamedTuple):
    """Calls of one kind that every member has an event for. The rows are members."""

    ranks: list[int]
    positions: list[Array]  # in each member's events


def write(
    path: Path,
    records: Mapping[int, Record],
    roster: Roster,
    hosts: Sequence[int],
    measured: Sequence[clocks.Clock],
) -> None:
    """Replaces the file in one step, since the job may be killed meanwhile."""
    matches = list(_matches(records))
    times = clocks.with_drift(measured, list(_last_rounds(records, matches)), hosts)
    origin = min(times[rank].aligned(np.array(each.began)) for rank, each in records.items())

    def microseconds(rank: int, moments: Array) -> Array:
        rounded: Array = np.round((times[rank].aligned(moments) - origin) * 1e6, 3)
        return rounded

    began = {rank: microseconds(rank, each.events["began"]) for rank, each in records.items()}
    ended = {rank: microseconds(rank, each.events["ended"]) for rank, each in records.items()}
    awaited = _awaited(records, matches, began, ended)
    names = [json.dumps(roster.roles([rank])) for rank in range(len(hosts))]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with draft.open("w") as file:
            file.write('{"traceEvents": [\n')
            threads = iter(range(len(hosts) + 1, 2**31))
            for rank, record in sorted(records.items()):
                track = _Track(rank, record, threads)
                file.writelines(track.calls(began[rank], ended[rank], awaited[rank], names))
                for group, call, since, thread in record.unfinished:
                    start, stop = microseconds(rank, np.array([since, record.taken])).tolist()
                    file.write(track.unfinished(group, call, start, stop, thread))
                file.write(",\n".join(map(json.dumps, track.metadata(roster))))
                file.write(",\n" if rank != max(records) else "\n")
            notes = "\n".join([summary(records, roster), *_notes(records, roster, measured)])
            file.write(f'], "otherData": {json.dumps({"summary": notes})}}}\n')
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[list[dict[str, Any]], str]:
    """A trace's events and its summary."""
    try:
        trace = json.loads(path.read_bytes())
        return list(trace["traceEvents"]), str(trace["otherData"]["summary"])
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigError(
            f"{path} is not a whole trace of rolemaker's. To make one, run the job with "
            "ROLEMAKER_TRACE=file.json."
        ) from None


def _notes(
    records: Mapping[int, Record], roster: Roster, measured: Sequence[clocks.Clock]
) -> Iterator[str]:
    if dropped := {rank: each.dropped for rank, each in records.items() if each.dropped}:
        yield (
            f"The trace dropped the {sum(dropped.values()):,} oldest events of "
            f"{roster.roles(dropped)}; the table counts them. To keep more, raise "
            f"{TRACE_EVENTS}."
        )
    if error := max(clock.error for clock in measured):
        yield f"At the start, the hosts' clocks are aligned to within {error * 1e6:.0f} µs."


def _fixed_args(kind: Kind) -> str:
    if kind.category == Category.BACKGROUND:
        return '"background":true,'
    return f'"peer":{json.dumps(kind.peer_name)},' if kind.peer_name else ""


class _Track:
    """One process's lines of the file. Viewers reserve the id 0, so a pid is the rank plus 1."""

    def __init__(self, rank: int, record: Record, spare_ids: Iterator[int]) -> None:
        self._rank, self._pid, self._record = rank, rank + 1, record
        threads = {*record.events["thread"].tolist(), *(each.thread for each in record.unfinished)}
        self._tids = {thread: next(spare_ids) for thread in threads - {record.main_thread}}
        self._tids[record.main_thread] = self._pid

    def calls(
        self, began: Array, ended: Array, awaited: Array, names: Sequence[str]
    ) -> Iterator[str]:
        """Formatted by hand, which is four times as fast as ``json.dumps`` for each event."""
        events, tids = self._record.events, self._tids
        heads = [self._head(kind.group, kind.call) for kind in self._record.kinds]
        details = list(map(_fixed_args, self._record.kinds))
        tails = [f',"waited_for":{name}' for name in names] + [""]  # the last is for _NOBODY
        order = np.lexsort((-ended, began))  # a span comes before the calls within it
        columns = (
            *(events[name].astype(int) for name in ("kind", "thread", "bytes")),
            *(began, ended - began, events["waited"] * 1e6, awaited),
        )
        for kind, thread, nbytes, start, length, waited, peer in zip(
            *(column[order].tolist() for column in columns), strict=True
        ):
            yield (
                f'{heads[kind]},"tid":{tids[thread]},"ts":{start:.3f},"dur":{length:.3f},'
                f'"args":{{{details[kind]}"bytes":{nbytes},"waited_us":{waited:.1f}'
                f"{tails[peer]}}}}},\n"
            )

    def unfinished(self, group: str, call: str, start: float, stop: float, thread: int) -> str:
        return (
            f'{self._head(group, call)},"tid":{self._tids[thread]},"ts":{start:.3f},'
            f'"dur":{stop - start:.3f},"args":{{"unfinished":true}}}},\n'
        )

    def _head(self, group: str, call: str) -> str:
        return f'{{"name":{json.dumps(call)},"cat":{json.dumps(group)},"ph":"X","pid":{self._pid}'

    def metadata(self, roster: Roster) -> Iterator[dict[str, Any]]:
        def event(name: str, tid: int, **args: object) -> dict[str, Any]:
            return {"name": name, "ph": "M", "pid": self._pid, "tid": tid, "args": args}

        about = {"host": roster.hosts[self._rank], "dropped_events": self._record.dropped}
        named = event("process_name", self._pid, **about)
        named["args"]["name"] = roster.roles([self._rank])
        yield named
        yield event("process_sort_index", self._pid, sort_index=self._rank)
        for at, tid in enumerate(sorted(self._tids.values())):
            yield event("thread_name", tid) | {"args": {"name": f"thread {at}" if at else "main"}}


# Matching the members' events for one collective


def _matches(records: Mapping[int, Record]) -> Iterator[_Matched]:
    """Members make the same collectives in the same order, so equal ordinals are one call."""
    by_kind: dict[Kind, dict[int, Array]] = {}
    for rank, record in records.items():
        order = np.argsort(record.events["kind"], kind="stable")
        indexes, starts = np.unique(record.events["kind"][order], return_index=True)
        for index, positions in zip(indexes, np.split(order, starts[1:]), strict=False):
            if (kind := record.kinds[int(index)]).category in _COLLECTIVES:
                by_kind.setdefault(kind, {})[rank] = positions
    for kind, by_rank in by_kind.items():
        if len(by_rank) == len(kind.peers) > 1 and not _is_mixed(kind, by_rank, records):
            firsts = {r: int(records[r].events["ordinal"][at[0]]) for r, at in by_rank.items()}
            first = max(firsts.values())
            count = max(0, min(firsts[r] + len(at) for r, at in by_rank.items()) - first)
            common = [at[first - firsts[r] :][:count] for r, at in by_rank.items()]
            yield _Matched(list(by_rank), common)


def _is_mixed(kind: Kind, ranks: Iterable[int], records: Mapping[int, Record]) -> bool:
    """Whether the counts differ by more than a call under way, as when one member makes a blocking
    call where the others make a non-blocking one."""
    counts = [records[r].totals["count"][records[r].kinds.index(kind)] for r in ranks]
    return bool(max(counts) - min(counts) > 1)


def _last_rounds(
    records: Mapping[int, Record], matches: Sequence[_Matched]
) -> Iterator[clocks.Round]:
    """Of the kind that ended last. Its very last call is left out, since that may have failed."""
    usable = [each for each in matches if len(each.positions[0]) > 1 and each.ranks[0] == 0]
    if usable:
        ranks, positions = max(usable, key=lambda each: each.positions[0][-2])
        columns = [
            records[rank].events[at[-_LAST_ROUNDS - 1 : -1]][["began", "ended"]].tolist()
            for rank, at in zip(ranks, positions, strict=True)
        ]
        yield from (dict(zip(ranks, row, strict=True)) for row in zip(*columns, strict=True))


def _awaited(
    records: Mapping[int, Record],
    matches: Sequence[_Matched],
    began: Mapping[int, Array],
    ended: Mapping[int, Array],
) -> dict[int, Array]:
    """For each event that waited: a message's peer, or the last member to enter a collective."""
    awaited = {}
    for rank, record in records.items():
        peers = [each.peers[0] if len(each.peers) == 1 else _NOBODY for each in record.kinds]
        awaited[rank] = np.array(peers, int)[record.events["kind"].astype(int)]
    for ranks, positions in matches:
        entries = np.array([began[rank][at] for rank, at in zip(ranks, positions, strict=True)])
        last, entered = np.array(ranks)[entries.argmax(0)], entries.max(0)
        for rank, at in zip(ranks, positions, strict=True):
            is_same_call = entered <= ended[rank][at]  # not so after a call that failed
            awaited[rank][at] = np.where(is_same_call & (last != rank), last, _NOBODY)
    for rank, record in records.items():
        awaited[rank][record.events["waited"] == 0] = _NOBODY
    return awaited
